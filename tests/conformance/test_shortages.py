"""A worker that runs out of descriptors, ports or memory says so, and blames no backend."""

import socket
import ssl
import sys

import pytest

from stickylb.ipc import counters
from stickylb.ipc.messages import OpenRelay, RelayOpened, ServeRelay
from stickylb.settings import Limits, Listener, Route, Timeouts
from stickylb.shortages import RESOURCES
from tests.harness.namespaces import network
from tests.harness.scarcity import descriptors_below, no_port_free_to, set_in_own_network, unbound
from tests.harness.stage import GET, OK, PLAIN, NotApplied, Stage, post, request
from tests.harness.wire import Wire, eventually
from tests.harness.workers import Worker, cap_memory

__all__ = ["network"]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
OVERLOADED = 503, "the balancer is overloaded"
TCP = Listener("127.0.0.1", 0, tcp="default")


@pytest.fixture
def stage(last_stage):
    return last_stage


@pytest.fixture
def apart(network, engine):
    """A stage in a network of its own."""
    stage = Stage(Worker(engine))
    yield stage
    stage.worker.close()
    stage.clear()


def shortages(stage):
    """Read with no snapshot, which a worker that is short could not take."""
    counts = stage.worker.rows()[counters.BALANCER][counters.SHORTAGES :]
    return {name: count for name, count in zip(RESOURCES, counts, strict=False) if count}


def assert_nobody_is_blamed(stage):
    assert (stage.errors(), stage.reported, stage.count(counters.FAILOVERS)) == ({}, [], 0)


def accepted(stage, count=1):
    clients = [stage.connect() for _ in range(count)]
    eventually(lambda: stage.gauges()[2] >= count)
    return clients


def no_descriptor_free(stage):
    return descriptors_below(stage.worker.process.pid)


@pytest.mark.parametrize("send_proxy", [False, True])
def test_without_a_port_requests_connections_and_relays_are_refused(network, apart, send_proxy):
    a, b = apart.origin(), apart.origin()
    apart.start((a, {"send_proxy": send_proxy}), b, listeners=[PLAIN, TCP])
    ours, theirs = socket.socketpair()
    with no_port_free_to(a.port), theirs:
        assert apart.keep(unbound(apart.ports[0])).send(GET).refusal() == OVERLOADED
        assert apart.keep(unbound(apart.ports[1])).ended() == b""
        apart.worker.send(ServeRelay("default", "A"), [theirs.fileno()])
        theirs.close()
        assert apart.keep(Wire(ours)).ended() == b""
    eventually(lambda: shortages(apart) == {"ports": 3})
    assert_nobody_is_blamed(apart)
    assert not b.was_dialled()
    (line,) = apart.logged("out of ports")
    assert line["reason"] == f"no local port is free to reach {a.address}"


def test_idle_connections_give_up_their_ports_but_not_those_to_other_backends(network, apart):
    a, b = apart.origin(), apart.origin()
    routes = Route("same", path="/same"), Route("other", path="/other")
    apart.start(pools={"default": [a], "same": [a], "other": [b]}, routes=routes)
    other = request(line=b"GET /other HTTP/1.1")
    with no_port_free_to(a.port) as taken:
        taken.pop().reset()
        while a.was_dialled():
            pass
        client = apart.keep(unbound(apart.ports[0])).send(request(line=b"GET /same HTTP/1.1"))
        idle = a.asked().send(OK)
        client.expect(OK).send(other)
        kept = b.asked().send(OK)
        client.expect(OK).send(post(0))
        idle.expect_reset()
        a.asked().send(OK)
        client.expect(OK).send(other)
        kept.head()
    assert shortages(apart) == {"ports": 1}


def test_an_address_that_this_host_cannot_send_to_is_no_shortage(network, apart):
    set_in_own_network("ipv6/conf/lo/disable_ipv6", "1")
    b = apart.origin()
    apart.start((b, {"address": "[::1]:9"}), b).connect().send(GET)
    b.asked()
    assert (shortages(apart), apart.errors(), apart.reported) == ({}, {"connect": 1}, ["A"])
    (line,) = apart.logged("cannot connect to a backend")
    assert line["reason"] == "cannot assign requested address"


def test_a_unix_socket_whose_queue_is_full_is_no_shortage(stage, tmp_path):
    a, b = stage.origin(path=tmp_path / "a"), stage.origin()
    a.socket.listen(0)
    stage.keep(Wire(socket.socket(socket.AF_UNIX))).socket.connect(str(tmp_path / "a"))
    stage.start(a, b).connect().send(GET)
    b.asked()
    assert (shortages(stage), stage.errors()) == ({}, {"connect": 1})


def test_a_client_that_finds_no_descriptor_is_counted_and_idle_connections_make_room(stage):
    client, backend = stage.start().ask()
    backend.send(OK)
    client.expect(OK)
    with no_descriptor_free(stage):
        stage.connect()
        eventually(lambda: shortages(stage).keys() == {"descriptors"})
        assert backend.ended() == b""
    assert stage.logged("out of descriptors")[0]["reason"] == "too many open files"
    assert stage.logged("cannot accept connections")


def test_a_snapshot_that_finds_no_descriptor_is_counted(stage):
    stage.start().settle()
    with no_descriptor_free(stage), pytest.raises(NotApplied):
        stage.change()
    assert shortages(stage) == {"descriptors": 1}
    assert stage.logged("out of descriptors")


@pytest.mark.parametrize("where", ["worker", "control"])
def test_a_relay_that_finds_no_descriptor_does_not_fail_over(stage, where):
    a, b = stage.origin(), stage.origin()
    (client,) = accepted(stage.start((a, {"relayed": True}), b, has_peers=True))
    client.send(GET)
    ticket = stage.told(OpenRelay).ticket
    if where == "control":
        stage.worker.send(RelayOpened(ticket, shortage=True))
        assert (client.refusal(), shortages(stage)) == (OVERLOADED, {})
    else:
        with no_descriptor_free(stage), socket.socket() as sock:
            stage.worker.send(RelayOpened(ticket), [sock.fileno()])
            assert (client.refusal(), *shortages(stage)) == (OVERLOADED, "descriptors")
    assert_nobody_is_blamed(stage)


def test_a_peers_relay_that_finds_no_descriptor_is_counted(stage):
    stage.start().settle()
    with no_descriptor_free(stage), socket.socket() as sock:
        stage.worker.send(ServeRelay("default", "A"), [sock.fileno()])
        eventually(lambda: shortages(stage) == {"descriptors": 1})


def test_the_systems_authorities_are_not_lost_for_want_of_a_descriptor(
    engine, authority, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", authority.file)
    files, context = authority.issue("localhost"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(files.cert, files.key)
    stage = Stage(Worker(engine))
    try:
        origin = stage.origin(tls=context)
        first, second = accepted(stage.start((origin, {"server_name": "localhost"})), 2)
        with no_descriptor_free(stage):
            assert first.send(GET).refusal() == OVERLOADED
        second.send(GET)
        origin.asked()
    finally:
        stage.worker.close()
        stage.clear()


def test_a_request_that_finds_no_memory_to_dial_with_gets_503(stage):
    """Each request holds its head, and perhaps a buffer for TLS, as no connection is ever made."""
    origin = stage.unresponsive()
    secure = origin, {"address": f"https://{origin.address}"}
    first, *clients = accepted(stage.start(secure, timeouts=Timeouts(connect=60)), 200)
    first.send(GET)
    eventually(lambda: stage.gauges()[0] == 1)
    stage.settle()
    cap_memory(stage.worker.process.pid, 1 << 20)

    def requests_and_shortages():
        rows = stage.worker.rows().values()
        return sum(row[counters.IN_FLIGHT] for row in rows), shortages(stage)

    for client in clients:
        before = requests_and_shortages()
        client.send(request(b"A: " + b"a" * 8000))
        eventually(lambda before=before: requests_and_shortages() != before)
        if shortages(stage):
            break
    assert client.refusal() == OVERLOADED


def test_a_worker_says_what_it_lacks_for_a_new_client(stage):
    stage.start(limits=Limits(connections=1)).settle()
    with no_descriptor_free(stage):
        eventually(lambda: stage.worker.lack() == counters.Lack.DESCRIPTORS)
    eventually(lambda: stage.worker.lack() == counters.Lack.NOTHING)
    (client,) = accepted(stage)
    eventually(lambda: stage.worker.lack() == counters.Lack.ROOM)
    client.close()
    eventually(lambda: stage.worker.lack() == counters.Lack.NOTHING)

"""TCP listeners: raw bytes to a pool."""

import socket
import ssl
import time
from contextlib import suppress
from ipaddress import ip_address

import pytest

from stickylb.ipc import counters
from stickylb.settings import Limits, Listener, Sticky, Timeouts
from tests.harness.proxy_headers import SIGNATURE, v1
from tests.harness.stage import GET, OK, PLAIN
from tests.harness.wire import eventually

TCP = Listener("127.0.0.1", 0, tcp="default")


def joined(stage, origin=None):
    client, backend = stage.connect().send(b"up"), (origin or stage.backend).accept()
    backend.expect(b"up").send(b"down")
    return client.expect(b"down"), backend


def header(source, destination):
    ips = b"".join(ip_address(ip).packed for ip, _ in (source, destination))
    body = ips + source[1].to_bytes(2) + destination[1].to_bytes(2)
    return SIGNATURE + bytes([0x21, 0x11 if len(ips) == 8 else 0x21, 0, len(body)]) + body


def test_bytes_cross_unread_and_the_connection_is_counted(stage):
    client, backend = joined(stage.start(listeners=[TCP]))
    client.send(GET + bytes(range(256)))
    backend.expect(GET + bytes(range(256)))
    assert (stage.gauges(), stage.codes("A")) == ((0, 1, 1), {counters.TCP: 1})
    (line,) = stage.logged("connection")
    assert line.items() >= {"client": "127.0.0.1", "pool": "default", "backend": "A"}.items()


def test_a_backend_may_speak_first(stage):
    client = stage.start(listeners=[TCP]).connect()
    stage.backend.accept().send(b"220 ready\r\n")
    client.expect(b"220 ready\r\n")


@pytest.mark.parametrize("first", [0, 1], ids=["client", "backend"])
def test_a_half_close_crosses_and_a_slow_reader_holds_the_writer_back(stage, first):
    ends = joined(stage.start(listeners=[TCP]))
    one, other = ends[first], ends[1 - first]
    one.send(b"bye").half_close()
    assert other.rest() == b"bye"
    sent = other.flood()
    assert sent < 64 << 20
    other.close()
    assert len(one.rest()) == sent


@pytest.mark.parametrize("said", [b"", b"question"])
def test_a_half_close_before_the_backend_is_reached_crosses(stage, said):
    stage.start(listeners=[TCP])
    with stage.frozen():
        client = stage.connect().send(said)
        client.half_close()
    backend = stage.backend.accept()
    assert backend.rest() == said
    backend.send(b"answer").close()
    assert client.rest() == b"answer"


@pytest.mark.parametrize("secure", [False, True])
def test_a_message_from_a_client_that_leaves_at_once_arrives(stage, authority, secure):
    origin = stage.origin()
    listener = Listener("127.0.0.1", 0, (authority.issue("localhost"),) * secure, tcp="default")
    stage.start(stage.unresponsive(), origin, listeners=[listener], timeouts=Timeouts(connect=0.5))
    client = stage.connect().secure(authority.client()) if secure else stage.connect()
    client.send(b"a.metric 1\n").half_close()
    assert origin.accept().ended() == b"a.metric 1\n"


def test_a_backend_that_says_its_piece_and_closes_is_heard(stage):
    client = stage.start(listeners=[TCP]).connect()
    backend = stage.backend.accept()
    with stage.frozen():
        backend.send(b"-ERR max number of clients reached\r\n").close()
    assert client.rest() == b"-ERR max number of clients reached\r\n"


def test_a_connection_fails_over_with_all_that_it_has_sent(stage):
    c = stage.origin()
    stage.start(stage.origin(listening=False), stage.origin(listening=False), c, listeners=[TCP])
    joined(stage, c)
    assert (stage.reported, stage.count(counters.FAILOVERS)) == (["A", "B"], 2)


def test_a_client_cannot_fill_memory_while_its_backend_is_dialled(stage):
    stage.start(stage.unresponsive(), listeners=[TCP], timeouts=Timeouts(connect=1))
    client = stage.connect()
    try:
        assert client.flood() < 64 << 20
    except ConnectionError:  # on a slow machine the dialling has ended first
        assert stage.errors() == {"connect": 1}


@pytest.mark.parametrize("empty", [False, True])
def test_without_a_backend_the_connection_is_closed_and_the_log_says_why(stage, empty):
    stage.start(pools={"default": [stage.origin(listening=False)] * (not empty)}, listeners=[TCP])
    assert stage.connect().ended() == b""
    reason = "there is no backend" if empty else "no backend could be reached"
    assert [line["reason"] for line in stage.logged("connection")] == [reason]
    assert stage.codes("") == {503 if empty else 502: 1}


def test_verdicts_and_drains_turn_newcomers_away_and_only_force_closes(stage):
    a, b = stage.origin(), stage.origin()
    client, backend = joined(stage.start(a, b, listeners=[TCP]), a)
    for status in {"state": "down"}, {"draining": True}:
        joined(stage.change((a, status), b), b)
        client.send(b"still here")
        backend.expect(b"still here")
    stage.change((a, {"draining": True, "evicted": True}), b)
    client.expect_reset()
    backend.expect_reset()


@pytest.mark.parametrize("first", [0, 1], ids=["client", "backend"])
def test_a_reset_crosses_behind_what_was_sent(stage, first):
    ends = joined(stage.start(listeners=[TCP]))
    one, other = ends[first], ends[1 - first]
    stage.feed(one, [b"half of it"])
    one.reset()
    other.expect(b"half of it").expect_reset()


def test_a_workers_death_looks_like_no_clean_end(last_stage):
    ends = joined(last_stage.start(listeners=[TCP]))
    last_stage.worker.process.kill()
    for end in ends:
        end.expect_reset()


def test_a_connection_that_is_reset_before_it_is_accepted_dials_nobody(stage):
    with stage.start(listeners=[TCP]).frozen():
        stage.connect().reset()
    assert stage.logged("connection") == []
    assert not stage.backend.was_dialled()


def test_all_that_a_tls_client_sent_reaches_a_backend_that_answers_each_part(stage, authority):
    listener = Listener("127.0.0.1", 0, (authority.issue("localhost"),), tcp="default")
    origin = stage.origin()
    origin.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
    client = stage.start(origin, listeners=[listener]).connect().secure(authority.client())
    backend = origin.accept()
    client.send(bytes(60_000)).socket.setblocking(False)
    with suppress(ssl.SSLWantReadError):
        client.socket.unwrap()  # which sends close_notify
    eventually(lambda: stage.codes("A") and not stage.count(counters.TUNNELS))
    for _ in range(60):
        stage.feed(backend.expect(bytes(1000)), [b"+OK"])
    assert backend.rest() == b""


def test_with_no_key_connections_are_spread_by_load(stage):
    a, b = stage.origin(), stage.origin()
    stage.start(a, b, listeners=[TCP], sticky=Sticky("none").placing("least_requests"))
    for _ in range(6):
        stage.connect()
    eventually(lambda: [stage.count(counters.TUNNELS, name) for name in "AB"] == [3, 3])


def test_one_pool_may_take_http_by_cookie_and_tcp_by_address(stage):
    a, b = stage.origin(), stage.origin()
    stage.start(a, b, listeners=[TCP, PLAIN], sticky=Sticky("cookie"))
    for _ in range(10):
        joined(stage, a)


def test_connections_past_the_limit_are_closed(stage):
    joined(stage.start(listeners=[TCP], limits=Limits(connections=1)))
    assert stage.connect().ended() == b""
    assert stage.count(counters.REFUSED) == 1


def test_an_idle_connection_is_closed(stage):
    stage.start(listeners=[TCP], timeouts=Timeouts(tunnel=0.1))
    assert stage.connect().ended() == stage.backend.accept().ended() == b""


def test_a_half_closed_client_has_the_whole_timeout_for_its_answer(stage):
    client, backend = joined(stage.start(listeners=[TCP], timeouts=Timeouts(idle=0.05)))
    client.half_close()
    time.sleep(0.5)
    backend.send(b"late").close()
    assert client.rest() == b"late"


def test_tls_that_we_do_not_end_crosses(stage, authority):
    client = stage.start(listeners=[TCP]).connect()
    client.socket = authority.client().wrap_socket(
        client.socket, server_hostname="app.test", do_handshake_on_connect=False
    )
    client.socket.setblocking(False)
    with pytest.raises(ssl.SSLWantReadError):
        client.socket.do_handshake()
    assert b"app.test" in stage.backend.accept().through(b"app.test")


def test_tls_that_we_end_offers_no_http(stage, authority):
    listener = Listener("127.0.0.1", 0, (authority.issue("localhost"),), tcp="default")
    context = authority.client()
    context.set_alpn_protocols(["http/1.1", "mqtt"])
    client = stage.start(listeners=[listener]).connect().secure(context).send(b"up")
    stage.backend.accept().expect(b"up").send(b"down").close()
    assert client.socket.selected_alpn_protocol() is None
    assert client.ended() == b"down"


def test_send_proxy_gives_both_ends_but_not_for_http(stage):
    origin = stage.origin()
    stage.start((origin, {"send_proxy": True}), listeners=[TCP, PLAIN])
    client = stage.connect(source="127.0.0.9").send(b"up")
    origin.accept().expect(header(client.socket.getsockname(), client.socket.getpeername()) + b"up")
    stage.connect(1).send(GET)
    origin.accept().expect(b"GET /").send(OK)


@pytest.mark.parametrize("ip", ["203.0.113.7", "2001:db8::1"])
def test_send_proxy_passes_on_what_a_proxy_in_front_said(stage, ip):
    origin, listener = stage.origin(), Listener("127.0.0.1", 0, proxy_protocol=True, tcp="default")
    stage.start(
        (origin, {"send_proxy": True}), listeners=[listener], trusted_proxies=("127.0.0.1/32",)
    )
    stage.connect().send(v1(ip) + b"up")
    origin.accept().expect(header((ip, 65535), (ip, 80)) + b"up")


def test_send_proxy_comes_ahead_of_tls_to_the_backend(stage, authority):
    origin = stage.origin()
    fields = {"address": f"https://{origin.address}", "ca": authority.file, "send_proxy": True}
    client = stage.start((origin, fields), listeners=[TCP]).connect().send(b"up")
    backend, expected = (
        origin.accept(),
        header(client.socket.getsockname(), client.socket.getpeername()),
    )
    assert backend.socket.recv(len(expected)) == expected
    backend.socket = authority.server("127.0.0.1").wrap_socket(backend.socket, server_side=True)
    backend.expect(b"up").send(b"down")
    client.expect(b"down")


def test_send_proxy_to_a_unix_socket(stage, tmp_path_factory):
    origin = stage.origin(path=tmp_path_factory.mktemp("u") / "s")
    client = stage.start((origin, {"send_proxy": True}), listeners=[TCP]).connect().send(b"up")
    origin.accept().expect(header(client.socket.getsockname(), client.socket.getpeername()) + b"up")

"""What a worker asks of control, and does when control asks: holds, relays, snapshots, stopping."""

import fcntl
import os
import resource
import signal
import socket
import sys
import time

import pytest

from stickylb.holds.hold import RETURNED, Hold
from stickylb.holds.visits import Seen
from stickylb.ipc import counters, messages
from stickylb.routing.layout import learned_key, text_key
from stickylb.routing.router import token
from stickylb.settings import Listener, Route, Sticky, Timeouts
from tests.harness.proxy_headers import LOCAL, SIGNATURE, v1
from tests.harness.stage import (
    GET,
    OK,
    PLAIN,
    SWITCHED,
    UPGRADE,
    NotApplied,
    closing,
    forwarded,
    post,
    request,
)
from tests.harness.wire import Wire, eventually

TCP = Listener("127.0.0.1", 0, tcp="default")
ADDRESS_KEY = text_key("127.0.0.1", "stickylb").session
LEARNING = Sticky("header:session", hold=600, learn=True).placing("ip")
ISSUING = OK.replace(b"OK", b"OK\r\nSession: s3cret")
CONFIRMED = b"\x01"


def hold(stage, key, backend):
    stage.tables["default"].add(
        Hold(key, token("default", backend), time.monotonic() + 750, 0, 0, RETURNED)
    )


@pytest.mark.parametrize(("listener", "seen"), [(PLAIN, Seen.REQUEST), (TCP, Seen.TUNNEL)])
def test_a_first_visit_is_reported(stage, listener, seen):
    stage.start(listeners=[listener], sticky=Sticky(hold=600)).ask()[1].send(OK)
    assert stage.told(messages.Visits).visits[0] == (ADDRESS_KEY, token("default", "A"), seen)


@pytest.mark.parametrize("listener", [PLAIN, TCP], ids=["HTTP", "TCP"])
def test_a_hold_beats_the_ring_until_its_backend_is_released(stage, listener):
    a, b = stage.origin(), stage.origin()
    stage.start(a, (b, {"draining": True}), listeners=[listener], sticky=Sticky(hold=600))
    hold(stage, ADDRESS_KEY, "B")
    stage.connect().send(GET)
    b.asked()
    stage.change(a, (b, {"state": "down", "released": True})).connect().send(GET)
    stage.worker.send(messages.Waited(stage.told(messages.CatchUp).ticket, True))
    a.asked()


def test_a_response_that_issues_a_key_asks_for_its_hold_to_be_confirmed(stage):
    client, backend = stage.start(sticky=LEARNING).ask()
    backend.send(ISSUING)
    issued = learned_key("s3cret"), token("default", "A"), Seen.ISSUED
    assert stage.told(messages.Visits).visits == [issued]
    stage.worker.send(messages.Waited(stage.told(messages.Confirm).ticket, by_all=False))
    client.expect(ISSUING)
    assert stage.count(counters.UNCONFIRMED) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs F_SETSIG")
def test_control_is_told_of_a_key_before_the_client_even_when_it_is_overdue(stage):
    client, backend = stage.start(sticky=LEARNING).ask()
    backend.send(ISSUING)
    client.expect(ISSUING).send(GET)  # which came once control's answer was overdue
    backend.head()
    stage.told(messages.Visits)

    # The kernel stops the worker in the very call that gives the client its response.
    flags, pid = fcntl.fcntl(client.socket, fcntl.F_GETFL), stage.worker.process.pid
    fcntl.fcntl(client.socket, fcntl.F_SETOWN, pid)
    fcntl.fcntl(client.socket, fcntl.F_SETSIG, signal.SIGSTOP)
    fcntl.fcntl(client.socket, fcntl.F_SETFL, flags | os.O_ASYNC)
    try:
        backend.send(second := ISSUING.replace(b"s3cret", b"second"))
        client.expect(second)
        issued = learned_key("second"), token("default", "A"), Seen.ISSUED
        assert stage.told(messages.Visits).visits == [issued]
    finally:
        fcntl.fcntl(client.socket, fcntl.F_SETFL, flags)
        os.kill(pid, signal.SIGCONT)


def test_a_key_that_is_unknown_waits_for_the_peers_holds(stage):
    a, b = stage.origin(), stage.origin()
    stage.start(a, b, sticky=LEARNING).connect().send(request(b"Session: s3cret"))
    asked = stage.told(messages.CatchUp)
    hold(stage, learned_key("s3cret"), "B")
    stage.worker.send(messages.Waited(asked.ticket, True))
    b.asked()


def test_our_cookie_is_set_and_followed(stage):
    a, b = stage.origin(), stage.origin()
    client = stage.start(a, b, sticky=Sticky("cookie").placing("ip")).connect().send(GET)
    a.asked().send(OK)
    assert b"\r\nSet-Cookie: stickylb_default=%016x; " % token("default", "A") in client.head()
    stage.connect().send(request(b"Cookie: stickylb_default=%016x" % token("default", "B")))
    b.asked()


def test_our_second_cookie_leaves_the_head_and_not_the_body(stage):
    cookie = b"Cookie: stickylb_default_2=1"
    body = b"a\r\n%b\r\nz" % cookie
    stage.start(sticky=Sticky("cookie")).connect().send(post(len(body), cookie) + body)
    stage.backend.accept().expect(forwarded(post(len(body))) + body)


def test_a_response_that_has_waited_is_still_read_no_faster_than_its_client_reads(stage):
    stage.start(sticky=LEARNING).limit_send_buffers(4096)
    _, backend = stage.ask()
    hints = b"HTTP/1.1 103 Early Hints\r\n%b\r\n" % (b"Link: %b\r\n" % (b"a" * 30000) * 2)
    with stage.frozen():
        backend.send(hints * 2 + b"HTTP/1.1 200 OK\r\nSession: s3cret\r\n\r\n")
    stage.worker.send(messages.Waited(stage.told(messages.Confirm).ticket, True))
    assert backend.flood() < 64 << 20


def test_a_front_proxys_health_check_gets_no_hold(stage):
    listener = Listener("127.0.0.1", 0, proxy_protocol=True, tcp="default")
    stage.start(listeners=[listener], trusted_proxies=("127.0.0.1/32",), sticky=Sticky(hold=600))
    for header in LOCAL, v1("203.0.113.7"):
        stage.ask(header + GET)
    (key, *_), *_ = stage.told(messages.Visits).visits
    assert key == text_key("203.0.113.7", "stickylb").session


def test_an_open_tunnel_takes_a_new_timeout(stage):
    client, backend = stage.start().ask(UPGRADE)
    backend.send(SWITCHED)
    client.expect(SWITCHED)
    stage.change(timeouts=Timeouts(tunnel=0.1))
    assert client.send(b"a").ended() == b""


def relay_for(stage):
    """Answer the worker's next request for a relay, and return the peer's end of it."""
    asked, (ours, theirs) = stage.told(messages.OpenRelay), socket.socketpair()
    with theirs:
        stage.worker.send(messages.RelayOpened(asked.ticket), [theirs.fileno()])
    return stage.keep(Wire(ours))


@pytest.mark.parametrize("known", [False, True], ids=["after a refusal", "when told to"])
def test_a_request_goes_through_a_relay(stage, known):
    stage.start((stage.origin(listening=False), {"relayed": known}), has_peers=True)
    client = stage.connect().send(GET)
    relay_for(stage).send(CONFIRMED).expect(forwarded(GET)).send(OK)
    client.expect(OK)
    assert (stage.count(counters.RELAYS), stage.reported) == (1, [] if known else ["A"])


def test_a_tcp_connection_goes_through_a_relay_with_its_proxy_header(stage):
    stage.start((stage.origin(), {"relayed": True, "send_proxy": True}), listeners=[TCP])
    client = stage.connect().send(b"up")
    peer = relay_for(stage).send(CONFIRMED + b"banner").expect(SIGNATURE)
    client.expect(b"banner").half_close()
    assert peer.rest()[16:] == b"up"


def test_a_backend_that_goes_down_while_it_is_dialled_is_not_tried_through_a_peer(stage):
    a, b = stage.unresponsive(), stage.origin()
    stage.start(a, b, has_peers=True, timeouts=Timeouts(connect=2)).connect().send(GET)
    eventually(lambda: stage.gauges()[0] == 1)
    stage.change((a, {"state": "down"}), b)
    b.asked()
    assert not [each for each in stage.worker.messages if isinstance(each, messages.OpenRelay)]


def test_a_relay_that_no_peer_takes_is_a_failure_to_connect(stage):
    b = stage.origin()
    stage.start((stage.origin(), {"relayed": True}), b).connect().send(GET)
    stage.worker.send(messages.RelayOpened(stage.told(messages.OpenRelay).ticket))
    b.asked()


def past_a_relay(stage, origin, head, response):
    """No peer takes the relay, and so `origin` serves."""
    client = stage.connect().send(head)
    stage.worker.send(messages.RelayOpened(stage.told(messages.OpenRelay).ticket))
    origin.asked().send(response)
    client.head()


@pytest.mark.parametrize(
    ("listener", "head", "response", "seen"),
    [
        (PLAIN, GET, OK, Seen.REQUEST),
        (PLAIN, UPGRADE, SWITCHED, Seen.TUNNEL),
        (TCP, GET, OK, Seen.TUNNEL),
    ],
    ids=["HTTP", "WebSocket", "TCP"],
)
def test_a_newcomer_that_no_peer_relays_is_held_where_it_is_served(
    stage, listener, head, response, seen
):
    a, b = (stage.origin(), {"relayed": True}), stage.origin()
    stage.start(a, b, listeners=[listener], sticky=Sticky(hold=600))
    past_a_relay(stage, b, head, response)
    assert stage.told(messages.Visits).visits[0] == (ADDRESS_KEY, token("default", "B"), seen)


@pytest.mark.parametrize("by", ["ip", "cookie"])
def test_a_released_session_that_no_peer_relays_moves_to_where_it_is_served(stage, by):
    a, b = (stage.origin(), {"relayed": True}), stage.origin()
    c = stage.origin(), {"state": "down", "released": True}
    stage.start(a, b, c, sticky=Sticky(by, hold=600))
    hold(stage, ADDRESS_KEY, "C")
    cookie = b"Cookie: stickylb_default=%016x"
    client = stage.connect().send(request(cookie % token("default", "C")))
    stage.worker.send(messages.Waited(stage.told(messages.CatchUp).ticket, True))
    stage.worker.send(messages.RelayOpened(stage.told(messages.OpenRelay).ticket))
    b.asked().send(OK)
    if by == "cookie":
        assert cookie % token("default", "B") in client.head()
    else:
        moved = ADDRESS_KEY, token("default", "B"), Seen.REQUEST
        assert stage.told(messages.Visits).visits[0] == moved


def test_a_held_session_that_no_peer_relays_is_not_moved_even_by_a_tunnel(stage):
    a, b = (stage.origin(), {"relayed": True}), stage.origin()
    stage.start(a, b, sticky=Sticky(hold=600))
    hold(stage, ADDRESS_KEY, "A")
    past_a_relay(stage, b, UPGRADE, SWITCHED)
    # Visits are told in order, so one for the tunnel would come before this newcomer's.
    stage.connect(source="127.0.0.2").send(GET)
    peer = relay_for(stage).send(CONFIRMED)
    peer.head()
    peer.send(OK)
    (key, *_), *_ = stage.told(messages.Visits).visits
    assert key == text_key("127.0.0.2", "stickylb").session


@pytest.mark.parametrize("name", ["A", "B", "nobody"])
def test_a_peers_relay_is_confirmed_only_once_the_backend_is_reached(stage, name):
    a, (ours, theirs) = stage.origin(), socket.socketpair()
    stage.start((a, {"send_proxy": True}), stage.origin(listening=False))
    with theirs:
        stage.worker.send(messages.ServeRelay("default", name), [theirs.fileno()])
    peer = stage.keep(Wire(ours))
    if name != "A":
        assert peer.ended() == b""
        return
    peer.expect(CONFIRMED).send(b"up").half_close()
    backend = a.accept()
    assert backend.rest() == b"up"
    backend.send(b"down").close()
    assert peer.rest() == b"down"


@pytest.mark.parametrize("is_back", [True, False])
def test_a_relay_is_tried_briefly_on_a_path_that_seems_broken(stage, is_back):
    origin, (ours, theirs) = (
        stage.origin() if is_back else stage.unresponsive(),
        socket.socketpair(),
    )
    stage.start((origin, {"relayed": True}), timeouts=Timeouts(connect=600))
    with theirs:
        stage.worker.send(messages.ServeRelay("default", "A"), [theirs.fileno()])
    peer = stage.keep(Wire(ours))
    assert peer.read(1) == (CONFIRMED if is_back else b"")


def test_a_backend_that_moves_loses_its_idle_connections_and_keeps_its_counts(stage):
    client, backend = stage.start().ask()
    backend.send(OK)
    client.expect(OK)
    stage.change(moved := stage.origin())
    assert backend.ended() == b""
    client.send(GET)
    moved.asked().send(OK)
    client.expect(OK)
    assert stage.codes("A") == {200: 2}


def test_a_request_outlives_its_pool(stage):
    client, backend = stage.start().ask()
    stage.change(pools={"other": [stage.origin()]})
    assert backend.send(OK).ended() == b""
    assert client.expect(OK).send(GET).refusal()[0] == 404


def test_a_snapshot_may_bring_any_number_of_descriptors(stage):
    origin, names = stage.origin(), [f"p{number}" for number in range(260)]
    routes = tuple(Route(name, path=f"/{name}") for name in names)
    stage.start(pools={name: [origin] for name in names}, routes=routes, sticky=Sticky(hold=600))
    stage.connect().send(request(line=b"GET /p259 HTTP/1.1"))
    origin.asked().send(OK)
    assert stage.told(messages.Visits).pool == "p259"


def test_a_stop_finishes_what_is_in_flight_and_takes_nothing_new(last_stage):
    stage = last_stage.start()
    (client, backend), (tunnelled, far) = stage.ask(), stage.ask(UPGRADE)
    far.send(SWITCHED)
    tunnelled.expect(SWITCHED)
    stage.worker.send(messages.Stop(False))
    stage.settle()
    backend.send(OK)
    assert client.rest() == closing(OK)
    tunnelled.send(b"still open")
    far.expect(b"still open")
    for wire in client, tunnelled, far:
        wire.close()
    assert stage.worker.process.wait(30) == 0


def test_a_stop_cuts_what_outlasts_its_time(last_stage):
    client, _ = last_stage.start(timeouts=Timeouts(shutdown=0.1)).ask()
    last_stage.worker.send(messages.Stop(False))
    client.expect_reset()
    assert last_stage.worker.process.wait(30) == 0


def test_the_pulse_rises(stage):
    before = stage.start().worker.pulse()
    assert eventually(lambda: stage.worker.pulse() > before)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_snapshot_that_finds_no_descriptor_changes_nothing_and_can_come_again(last_stage):
    stage, moved = last_stage.start(), last_stage.origin()
    client, backend = stage.ask()
    # Soon after a client comes, a worker that finds no descriptor closes its idle connections.
    stage.worker.beats(2)
    pid = stage.worker.process.pid
    _, hard = limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, hard))
    with pytest.raises(NotApplied):
        stage.change(moved)
    backend.send(OK)
    client.expect(OK).send(GET)
    backend.expect(forwarded(GET)).send(OK)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    stage.settle()
    client.expect(OK).send(GET)
    moved.asked()


def test_a_session_that_is_being_placed_counts_for_the_backend_that_it_fails_over_to(stage):
    origins = stage.origin(listening=False), stage.origin()
    sticky = LEARNING.placing("least_sessions")
    # The first request is counted for the backend that listens, so the second tries the other.
    stage.start(*origins, sticky=sticky)
    for _ in range(2):
        stage.connect().send(GET)
        origins[1].asked()
    assert stage.count(counters.FAILOVERS)
    assert [stage.count(counters.PLACED, name) for name in "AB"] == [0, 2]

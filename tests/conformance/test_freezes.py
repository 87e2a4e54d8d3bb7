"""A backend that control calls frozen loses its requests and tunnels, unless it is heard from."""

import socket

import pytest

from stickylb.ipc import counters
from stickylb.ipc.messages import ServeRelay
from stickylb.routing.router import token
from stickylb.settings import Listener, Sticky
from tests.harness.stage import CHUNKED, GET, OK, PLAIN, SWITCHED, UPGRADE, forwarded, post, request
from tests.harness.wire import Wire, eventually

DOWN = {"state": "down", "released": True}
FROZEN = {**DOWN, "frozen": True}
BRIEF = Sticky(grace=0)  # so that a second of silence is enough
TCP = Listener("127.0.0.1", 0, tcp="default")
TIMED_OUT = 504, "the backend did not answer in time"
EVENT = b"1\r\na\r\n"


@pytest.fixture
def a(stage):
    return stage.origin()


@pytest.fixture
def b(stage, a):
    b = stage.origin()
    stage.start(a, b, listeners=[PLAIN, TCP], sticky=BRIEF)
    return b


def send(stage, origin, data, listener=0):
    return stage.connect(listener).send(data), origin.asked()


def websocket(stage, origin):
    client, backend = send(stage, origin, UPGRADE)
    backend.send(SWITCHED)
    return client.expect(SWITCHED), backend


def outlast_the_silence(stage, step=lambda: None):
    """By the worker's own pulse, of ten beats a second. `step` is called at each."""
    for _ in range(20):
        step()
        stage.worker.beats(1)


@pytest.mark.parametrize(("head", "body"), [(GET, b""), (post(2, method=b"PUT"), b"up")])
def test_an_unanswered_request_is_replayed_at_the_next_backend(stage, a, b, head, body):
    client, stuck = send(stage, a, head + body)
    stage.change((a, FROZEN), b)
    b.accept().expect(forwarded(head) + body).send(OK)
    client.expect(OK)
    stuck.expect_reset()
    assert (stage.errors(), stage.count(counters.FAILOVERS)) == ({"timeout": 1}, 1)
    assert stage.logged("a backend failed a request")[0]["reason"] == "it is frozen"


def test_a_request_on_a_kept_connection_is_not_sent_to_the_same_backend_again(stage, a, b):
    client, kept = send(stage, a, GET)
    kept.send(OK)
    client.expect(OK).send(GET)
    kept.head()
    stage.change((a, FROZEN), b)
    b.asked().send(OK)
    client.expect(OK)
    assert not a.was_dialled()


def test_a_replayed_request_takes_its_session_along(stage, a, b):
    sticky = Sticky("cookie", hold=600, grace=0)
    stage.change(sticky=sticky)
    client, _ = send(stage, a, request(b"Cookie: stickylb_default=%016x" % token("default", "A")))
    stage.change((a, FROZEN), b)
    b.asked().send(OK)
    assert b"\r\nSet-Cookie: stickylb_default=%016x; " % token("default", "B") in client.head()


@pytest.mark.parametrize(
    ("data", "answered"),
    [
        pytest.param(post(2) + b"up", b"", id="a POST"),
        pytest.param(post(70000, method=b"PUT") + bytes(70000), b"", id="a large body"),
        pytest.param(GET, OK[:12], id="half a head"),
    ],
)
def test_a_request_that_cannot_be_replayed_gets_504(stage, a, b, data, answered):
    client, stuck = send(stage, a, data)
    stage.feed(stuck, [answered])
    stage.change((a, FROZEN), b)
    assert client.refusal() == TIMED_OUT
    assert not b.was_dialled()


def test_a_stream_that_has_begun_looks_cut(stage, a, b):
    client, stuck = send(stage, a, GET)
    stuck.send(CHUNKED + EVENT)
    client.expect(CHUNKED + EVENT)
    stage.change((a, FROZEN), b)
    assert (client.rest(), b.was_dialled()) == (b"", False)


def test_tunnels_tcp_connections_and_a_peers_relays_are_closed(stage, a, b):
    (upgraded, _), (raw, _) = websocket(stage, a), send(stage, a, GET, listener=1)
    ours, theirs = socket.socketpair()
    with theirs:
        stage.worker.send(ServeRelay("default", "A"), [theirs.fileno()])
    peer = stage.keep(Wire(ours)).expect(b"\x01")
    raw.flood()  # which the backend will never take, and nothing may wait for
    stage.change((a, FROZEN), b)
    assert (upgraded.rest(), peer.ended()) == (b"", b"")
    raw.expect_reset()
    eventually(lambda: stage.gauges() == (0, 0, 0))
    assert stage.logged("closing the tunnels of a frozen backend")[0]["backend"] == "A"


def test_a_client_that_keeps_talking_does_not_keep_its_tunnel(stage, a, b):
    client, _ = websocket(stage, a)
    stage.change((a, FROZEN), b)

    def is_closed():
        try:
            client.send(b"ping")
        except ConnectionError:
            return True
        return False

    assert eventually(is_closed)


def test_other_backends_keep_theirs_and_so_does_one_that_is_only_down(stage, a, b):
    c = stage.origin()
    (client, backend), (tunnelled, far) = send(stage, a, GET), websocket(stage, a)
    stage.change((a, DOWN), b, c)
    stuck, _ = send(stage, b, post(0))
    stage.change((a, DOWN), (b, FROZEN), c)
    assert stuck.refusal() == TIMED_OUT
    outlast_the_silence(stage)
    backend.send(OK)
    far.send(b"still open")
    client.expect(OK)
    tunnelled.expect(b"still open")


@pytest.mark.parametrize("how", ["a stream", "a tunnel", "whole responses"])
def test_a_busy_backend_keeps_everything_for_as_long_as_it_sends_anything(stage, a, b, how):
    waiting, _ = send(stage, a, post(0))
    websocket(stage, a)
    if how == "whole responses":
        pinned = request(b"Cookie: stickylb_default=%016x" % token("default", "A"))
        stage.change(sticky=Sticky("cookie", grace=0))
        asked = [send(stage, a, pinned) for _ in range(21)]
        steps = ((backend, OK, client) for client, backend in asked)
    else:
        client, backend = websocket(stage, a) if how == "a tunnel" else send(stage, a, GET)
        if how == "a stream":
            backend.send(CHUNKED)
            client.expect(CHUNKED)
        steps = iter([(backend, EVENT, client)] * 21)

    def speak():
        backend, data, client = next(steps)
        backend.send(data)
        client.expect(data)

    speak()
    stage.change((a, FROZEN), b)
    outlast_the_silence(stage, speak)
    assert (stage.errors(), stage.gauges()[1]) == ({}, 1 + (how == "a tunnel"))
    assert waiting.refusal() == TIMED_OUT


def test_an_upload_that_the_backend_still_takes_goes_on(stage, a, b):
    piece = bytes(70000)
    client, backend = send(stage, a, post(21 * len(piece)) + piece)
    backend.expect(piece)
    stage.change((a, FROZEN), b)
    outlast_the_silence(stage, lambda: client.send(piece) and backend.expect(piece))
    backend.send(OK)
    client.expect(OK)


@pytest.mark.parametrize("tunnel", [False, True], ids=["a response", "a tunnel"])
def test_a_slow_client_gets_all_that_the_backend_had_sent(stage, a, b, tunnel):
    stage.limit_send_buffers(4096)
    client, backend = websocket(stage, a) if tunnel else send(stage, a, GET)
    if not tunnel:
        backend.send(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000000\r\n\r\n")
        client.head()
    sent = stage.fill(backend)
    stage.change((a, FROZEN), b)
    outlast_the_silence(stage)
    assert len(client.rest()) == sent


def test_what_came_while_the_worker_itself_was_stalled_is_heard_first(stage, a, b):
    client, backend = send(stage, a, GET)
    backend.send(CHUNKED)
    client.expect(CHUNKED)
    stage.change((a, FROZEN), b)
    with stage.frozen():
        client.socket.settimeout(1.5)
        backend.send(EVENT)
        with pytest.raises(TimeoutError):
            client.read(1)
    client.socket.settimeout(None)
    backend.send(b"0\r\n\r\n")
    assert client.chunked() == (b"a", b"")

"""WebSockets and other upgrades, and those that come to nothing."""

import pytest

from stickylb.settings import Listener, Timeouts
from tests.harness.stage import FORWARDED, GET, OK, SWITCHED, UPGRADE, forwarded, post, request
from tests.harness.wire import eventually


def tunnel(stage):
    client, backend = stage.ask(UPGRADE)
    backend.send(SWITCHED)
    return client.expect(SWITCHED), backend


def test_the_handshake_and_early_bytes_cross(stage):
    key, accept = b"Sec-WebSocket-Key: a2V5\r\n", b"Sec-WebSocket-Accept: eA==\r\n"
    start, upgrade = b"GET /ws HTTP/1.1\r\nHost: h\r\n", b"Upgrade: WebSocket\r\n"
    client = stage.start().connect()
    client.send(start + b"Connection: keep-alive, Upgrade\r\n" + upgrade + key + b"\r\nearly")
    backend = stage.backend.accept()
    backend.expect(start + key + FORWARDED + b"Connection: Upgrade\r\nUpgrade: WebSocket\r\n\r\n")
    backend.send(SWITCHED[:-2] + accept + b"\r\nhello")
    client.expect(SWITCHED.replace(b"Connection", accept + b"Connection") + b"hello")
    client.send(b"\x00\xff")
    backend.expect(b"early\x00\xff")
    assert stage.gauges() == (0, 1, 1)


def test_more_early_bytes_than_are_buffered_cross(stage):
    client, backend = stage.start().ask(UPGRADE)
    sent = client.flood()
    assert sent < 64 << 20
    assert len(backend.send(SWITCHED).read(sent)) == sent


@pytest.mark.parametrize("first", [0, 1], ids=["client", "backend"])
def test_a_half_close_crosses_and_the_other_way_stays_open(stage, first):
    ends = tunnel(stage.start())
    one, other = ends[first], ends[1 - first]
    one.send(b"bye").half_close()
    assert other.rest() == b"bye"
    sent = other.flood()
    assert sent < 64 << 20
    other.close()
    assert len(one.rest()) == sent
    eventually(lambda: stage.gauges() == (0, 0, 0))


@pytest.mark.parametrize("first", [0, 1], ids=["client", "backend"])
def test_a_reset_ends_the_other_side(stage, first):
    ends = tunnel(stage.start())
    ends[first].reset()
    assert ends[1 - first].ended() == b""
    eventually(lambda: stage.gauges() == (0, 0, 0))


@pytest.mark.parametrize("first", [0, 1], ids=["client", "backend"])
def test_a_reset_is_noticed_at_a_write_though_the_other_side_reads_nothing(stage, first):
    ends = tunnel(stage.start())
    ends[first].flood()
    ends[first].reset()
    ends[1 - first].send(b"ping")
    eventually(lambda: stage.gauges()[1] == 0)


def test_a_client_that_is_behind_as_the_tunnel_opens_holds_the_backend_back(stage):
    stage.start().limit_send_buffers(4096)
    client, backend = stage.ask(UPGRADE)
    hints = b"HTTP/1.1 103 Early Hints\r\n%b\r\n" % (b"Link: %b\r\n" % (b"a" * 30000) * 2)
    with stage.frozen():  # more than the kernel will take for the client comes in one read
        backend.send(hints * 2 + SWITCHED)
    assert backend.flood() < 64 << 20
    client.through(SWITCHED)


def test_an_idle_tunnel_is_closed(stage):
    client, backend = tunnel(stage.start(timeouts=Timeouts(tunnel=0.1)))
    assert client.ended() == backend.ended() == b""


@pytest.mark.parametrize("order", [1, -1], ids=["leaves first", "leaves second"])
def test_a_tls_client_that_leaves_as_the_tunnel_opens_leaves_nothing(stage, authority, order):
    stage.start(listeners=[Listener("127.0.0.1", 0, (authority.issue("localhost"),))])
    client = stage.connect().secure(authority.client()).send(UPGRADE)
    backend = stage.backend.asked()
    with stage.frozen():
        for step in [client.reset, lambda: backend.send(SWITCHED)][::order]:
            step()
    eventually(lambda: stage.gauges() == (0, 0, 0))


def test_a_backend_that_resets_as_it_switches_leaves_nothing(stage):
    client, backend = stage.start().ask(UPGRADE)
    with stage.frozen():
        backend.send(SWITCHED).reset()
    client.ended()
    client.close()
    eventually(lambda: stage.gauges() == (0, 0, 0))


def test_what_follows_a_declined_upgrade_is_a_request_like_any_other(stage):
    client, backend = stage.start().ask(UPGRADE + request(b"X-Real-IP: 203.0.113.7"))
    assert backend.send(OK).ended() == b""
    stage.backend.accept().expect(forwarded(GET)).send(OK)
    client.expect(OK * 2)


@pytest.mark.parametrize("body", [b"", b"abc"])
def test_an_offer_of_h2c_is_dropped(stage, body):
    offer = b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: AAMAAABk"
    client = stage.start().connect()
    stage.feed(client, [post(len(body), *offer), body])
    backend = stage.backend.accept().expect(forwarded(post(len(body))) + body).send(OK)
    client.expect(OK).send(GET)
    backend.expect(forwarded(GET))


def test_h2c_cannot_ride_on_another_offer(stage):
    client = stage.start().connect().send(UPGRADE.replace(b"websocket", b"H2C, SPDY/3.1"))
    backend = stage.backend.accept()
    assert backend.head().endswith(b"\r\nUpgrade: SPDY/3.1\r\n\r\n")
    backend.send(SWITCHED.replace(b"websocket", b"h2c"))
    assert client.refusal()[0] == 502


@pytest.mark.parametrize("protocol", [b"SPDY/3.1", b"tcp", b"DERP, other/2"])
def test_any_other_upgrade_is_tunnelled(stage, protocol):
    switched = SWITCHED.replace(b"websocket", protocol.partition(b",")[0])
    client = stage.start().connect().send(UPGRADE.replace(b"websocket", protocol))
    backend = stage.backend.accept()
    assert backend.head().endswith(b"\r\nConnection: Upgrade\r\nUpgrade: %b\r\n\r\n" % protocol)
    backend.send(switched + b"down")
    client.expect(switched + b"down").send(b"up")
    backend.expect(b"up")


@pytest.mark.parametrize("early", [False, True], ids=["after the body", "before its end"])
@pytest.mark.parametrize(
    ("length", "start", "end"),
    [(4, b"ab", b"cd"), (None, b"2\r\nab\r\n", b"2\r\ncd\r\n0\r\n\r\n")],
    ids=["with a length", "chunked"],
)
def test_an_upgrade_may_have_a_body(stage, length, start, end, early):
    client, backend = stage.start().ask(
        post(length, b"Connection: Upgrade", b"Upgrade: tcp") + start
    )
    switched = SWITCHED.replace(b"websocket", b"tcp") + b"down"
    stage.feed(backend.expect(start), [switched[:-1], switched[-1:]] * early)
    client.send(end + b"up")
    backend.expect(end).send(switched * (not early))
    client.expect(switched).half_close()
    assert backend.rest() == b"up"

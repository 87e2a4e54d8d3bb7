"""WebSockets, and upgrades that come to nothing."""

import socket

import pytest

from stickylb.settings import Listener, Timeouts
from tests.harness.stage import FORWARDED, GET, OK, SWITCHED, UPGRADE, closing, forwarded, post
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
    backend.expect(start + key + FORWARDED + b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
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


def test_a_client_that_is_behind_as_the_tunnel_opens_holds_the_backend_back(stage):
    client, backend = stage.start().ask(UPGRADE)
    (served,) = stage.proxy.clients
    served.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    hints = b"HTTP/1.1 103 Early Hints\r\nLink: %b\r\n\r\n" % (b"a" * 30000)
    while not stage.call(served.transport.get_write_buffer_size):
        stage.feed(backend, [hints])
    stage.call(
        lambda: (served.transport.set_write_buffer_limits(30001), backend.send(hints + SWITCHED))
    )
    assert backend.flood() < 64 << 20
    client.through(SWITCHED)


def test_an_idle_tunnel_is_closed(stage):
    client, backend = tunnel(stage.start(timeouts=Timeouts(tunnel=0.1)))
    assert client.ended() == backend.ended() == b""


@pytest.mark.parametrize("turns", range(4))
def test_a_tls_client_that_leaves_as_the_tunnel_opens_leaves_nothing(stage, authority, turns):
    stage.start(listeners=[Listener("127.0.0.1", 0, (authority.issue("localhost"),))])
    client = stage.connect().secure(authority.client()).send(UPGRADE)
    backend = stage.backend.asked()

    def answer_after(left):
        stage.proxy.loop.call_soon(answer_after, left - 1) if left else backend.send(SWITCHED)

    stage.call(lambda: (client.reset(), answer_after(turns)))
    eventually(lambda: stage.gauges() == (0, 0, 0))


def test_a_backend_that_resets_as_it_switches_leaves_nothing(stage):
    client, backend = stage.start().ask(UPGRADE)
    stage.call(lambda: backend.send(SWITCHED).reset())
    client.ended()
    client.close()
    eventually(lambda: stage.gauges() == (0, 0, 0))


def test_a_declined_websocket_gets_the_answer_and_nothing_behind_it_crosses(stage):
    client, backend = stage.start().ask(UPGRADE + GET)
    backend.send(OK)
    assert client.rest() == closing(OK)
    assert backend.ended() == b""


@pytest.mark.parametrize("body", [b"", b"abc"])
def test_an_offer_of_h2c_is_dropped(stage, body):
    offer = b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: AAMAAABk"
    client = stage.start().connect()
    stage.feed(client, [post(len(body), *offer), body])
    stage.backend.accept().expect(forwarded(post(len(body))) + body).send(OK)
    assert client.rest() == closing(OK)

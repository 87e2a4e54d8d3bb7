"""Each timeout ends its own kind of wait. The others are far off, so none can stand in for it."""

import select
import socket
import time

import pytest

from stickylb.settings import Timeouts
from tests.harness.stage import CHUNKED, GET, OK, SWITCHED, UPGRADE, post
from tests.harness.wire import eventually

FAR = dict.fromkeys(("request_head", "response", "idle", "tunnel"), 600)


def only(**timeouts):
    return Timeouts(**FAR | timeouts)


@pytest.mark.parametrize("reused", [False, True])
def test_a_head_that_drips_in_is_a_408(stage, reused):
    client = stage.start(timeouts=only(request_head=0.2)).connect()
    if reused:
        client.send(GET)
        stage.backend.asked().send(OK)
        client.expect(OK)
    client.send(b"GET /")
    eventually(lambda: select.select([client.send(b"a").socket], [], [], 0.02)[0])
    assert client.refusal() == (408, "the request's head did not arrive in time")


@pytest.mark.parametrize("used", [False, True])
def test_an_idle_connection_is_closed_in_silence(stage, used):
    client = stage.start(timeouts=only(idle=1 if used else 0.1)).connect()
    if used:
        client.send(GET)
        stage.backend.asked().send(OK)
    assert client.rest() == OK * used


def test_the_time_for_a_head_does_not_run_between_requests(stage):
    client, backend = stage.start(timeouts=only(request_head=0.01)).ask()
    backend.send(OK)
    client.expect(OK)
    time.sleep(0.3)
    client.send(GET)
    assert backend.head().startswith(b"GET / ")


def test_a_request_body_that_stalls_is_a_408_and_not_the_backends_fault(stage):
    client, backend = stage.start(timeouts=only(idle=1)).ask(post(9) + b"a")
    assert client.refusal() == (408, "the request's body stalled")
    assert backend.ended() == b"a"
    assert stage.errors() == {}


def test_a_backend_that_never_says_continue_is_a_504(stage):
    client, _ = stage.start(timeouts=only(response=0.1)).ask(post(9, b"Expect: 100-continue"))
    assert client.refusal()[0] == 504


def test_a_backend_that_stops_taking_an_upload_is_a_504(stage):
    client, _ = stage.start(timeouts=only(response=0.2)).ask(post(1 << 30))
    client.send(bytes(64 << 20))
    assert client.refusal()[0] == 504


def test_a_response_body_that_stalls_is_cut(stage):
    client, backend = stage.start(timeouts=only(response=1)).ask()
    backend.send(OK[:-1])
    assert client.ended() == OK[:-1]
    assert stage.errors() == {"timeout": 1}


def test_a_client_that_stops_reading_is_reset_and_not_the_backends_fault(stage):
    client, backend = stage.start(timeouts=only(idle=1)).ask()
    backend.send(b"HTTP/1.1 200 OK\r\n\r\n")
    with pytest.raises(ConnectionError):
        backend.send(bytes(64 << 20))
    client.expect_reset()
    assert stage.errors() == {}


def test_progress_keeps_a_stream_and_a_tunnel_open_past_their_timeouts(stage):
    stage.start(timeouts=only(response=1, tunnel=1))
    (reader, writer), (speaker, listener) = stage.ask(), stage.ask(UPGRADE)
    writer.send(CHUNKED)
    listener.send(SWITCHED)
    reader.expect(CHUNKED)
    speaker.expect(SWITCHED)
    end = time.monotonic() + 1.5
    while time.monotonic() < end:
        writer.send(b"1\r\na\r\n")
        speaker.send(b"a")
        reader.expect(b"1\r\na\r\n")
        listener.expect(b"a")
        time.sleep(0.05)
    assert stage.gauges() == (1, 1, 2)


def test_the_longest_timeouts_that_a_file_may_give_work(stage):
    longest = dict.fromkeys((*FAR, "connect"), 30 * 86400)
    client, backend = stage.start(timeouts=Timeouts(**longest)).ask()
    backend.send(OK)
    client.expect(OK)


def test_a_backend_with_a_full_window_has_not_vanished(stage):
    """It acknowledges that it has no room, which a host that is gone would not."""
    origin = stage.origin()
    origin.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    stage.start(origin, timeouts=only(connect=0.25))
    client, backend = stage.ask(post(60_000) + bytes(60_000))
    time.sleep(2)
    backend.expect(bytes(60_000)).send(OK)
    client.expect(OK)

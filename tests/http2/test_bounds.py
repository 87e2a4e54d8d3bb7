"""Streams, header lists, frames that do no work, and time are all bounded."""

import pytest
from h2.errors import ErrorCodes
from h2.settings import SettingCodes

from stickylb.settings import Limits, Timeouts
from tests.harness.http2 import Type, connect, fields, frame, is_served
from tests.harness.stage import CHUNKED, GET, OK
from tests.harness.wire import eventually

MOST_STREAMS = 128
ALLOWANCE = 1000
MOST_EMPTY_DATA = 100
IDLE_FRAMES = {  # for a connection whose stream 1 is an open upload, and stream 3 is closed
    "PING": frame(Type.PING, bytes(8)),
    "SETTINGS": frame(Type.SETTINGS),
    "PRIORITY": frame(Type.PRIORITY, bytes(5), stream=1),
    "RST_STREAM": frame(Type.RST_STREAM, ErrorCodes.CANCEL.to_bytes(4), stream=3),
    "empty DATA": frame(Type.DATA, stream=1),
    "unknown": frame(0x7F, b"?"),
}
each_idle_frame = pytest.mark.parametrize("idle_frame", IDLE_FRAMES.values(), ids=IDLE_FRAMES)


def ready_for_idle_frames(stage):
    client = connect(stage.start())
    client.post().send(b"x")
    stage.backend.asked()
    assert is_served(stage, client)
    return client


# Streams.


def test_a_stream_past_the_most_at_once_is_refused_and_may_come_later(stage):
    client = connect(stage.start())
    assert client.settings[SettingCodes.MAX_CONCURRENT_STREAMS] == MOST_STREAMS
    backends = [client.get() and stage.backend.asked() for _ in range(MOST_STREAMS)]
    assert client.get().until_reset() == ErrorCodes.REFUSED_STREAM
    backends[0].send(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
    assert client.streams[1].response() == (204, b"")
    assert is_served(stage, client)


def test_each_stream_but_a_connections_first_counts_as_a_connection(stage):
    client = connect(stage.start(limits=Limits(connections=3)))
    backends = [client.get() and stage.backend.asked() for _ in range(3)]
    head = client.get().head()
    assert (head.status, head.one("retry-after")) == (503, "1")
    assert stage.connect().send(b"GET / HTTP/1.1\r\nHost: h\r\n\r\n").refusal()[0] == 503
    assert stage.refusals() == {"connections": 2}
    backends[0].send(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
    assert client.streams[1].response() == (204, b"")
    stage.settle()
    assert is_served(stage, client)


def test_streams_count_against_their_clients_connections_and_each_connection_offers_half(stage):
    stage.start(limits=Limits(client_connections=4))
    clients = [connect(stage, source="127.23.0.1") for _ in range(3)]
    assert clients[0].settings[SettingCodes.MAX_CONCURRENT_STREAMS] == 2
    for client in *clients, clients[0]:
        client.get()
        stage.backend.asked()
    assert clients[1].get().head().status == 429


def test_the_end_of_a_refused_stream_makes_no_room_for_its_client(stage):
    stage.start(limits=Limits(client_connections=6))
    client = connect(stage, source="127.23.0.2", initial_window_size=0)
    other, *_ = [connect(stage, source="127.23.0.2") for _ in range(5)]
    client.get()
    stage.backend.asked()
    refused = client.get()  # it stays open, as its body cannot be sent
    assert refused.head().status == 429
    other.wire.reset()
    eventually(lambda: stage.gauges()[2] == 5)
    client.get()
    stage.backend.asked()
    refused.reset()
    stage.settle()
    assert stage.connect(source="127.23.0.2").send(GET).refusal()[0] == 429


# Header lists.


def test_a_header_list_past_the_limit_gets_431_and_the_connection_goes_on(stage):
    client = connect(stage.start(limits=Limits(head=4096)))
    headers = [(f"x-{number}", "v" * 1000) for number in range(5)]
    assert client.get("/", *headers).head().status == 431
    assert not stage.backend.was_dialled()
    assert is_served(stage, client)


def test_a_header_list_within_the_limit_may_take_several_frames(stage):
    headers = [(f"x-{number}", "v" * 10_000) for number in range(5)]
    connect(stage.start()).get("/", *headers)
    assert stage.backend.accept().head().count(b"v" * 10_000) == 5


def test_a_header_list_is_measured_after_it_is_decompressed(stage):
    client = connect(stage.start())
    stream = client.get("/", *[("x", "v" * 3000)] * 100)  # about 3 KB on the wire
    client.wait(lambda: stream.is_over or client.goaways)
    assert client.goaways or stream.head().status == 431
    assert not stage.backend.was_dialled()


@pytest.mark.parametrize("piece", [b"", b"\x00\x01x\x7e" + b"v" * 126], ids=["empty", "full"])
def test_a_header_block_cannot_go_on_for_ever(stage, piece):
    client = connect(stage.start(timeouts=Timeouts(request_head=600, idle=600)))
    begun = frame(Type.HEADERS, b"\x82", stream=1)
    client.send_anyway(begun + frame(Type.CONTINUATION, piece, stream=1) * 5000)
    assert client.until_closed().code != ErrorCodes.NO_ERROR


# Frames that do no work.


@each_idle_frame
def test_a_flood_of_frames_that_do_no_work_ends_the_connection(stage, idle_frame):
    client = ready_for_idle_frames(stage)
    client.send_anyway(idle_frame * 3 * ALLOWANCE)
    assert client.until_closed().code == ErrorCodes.ENHANCE_YOUR_CALM
    assert is_served(stage, connect(stage))


@each_idle_frame
def test_such_frames_within_the_allowance_do_no_harm(stage, idle_frame):
    client = ready_for_idle_frames(stage)
    most = MOST_EMPTY_DATA if idle_frame == IDLE_FRAMES["empty DATA"] else ALLOWANCE
    client.wire.send(idle_frame * (most - 20))
    assert not client.ping().goaways
    assert is_served(stage, client)


def test_a_download_earns_more_allowance(stage):
    """gRPC clients measure the line with a PING for each piece that they get."""
    client = connect(stage.start())
    stream, backend = client.get(), stage.backend.asked().send(CHUNKED)
    for _ in range(2 * ALLOWANCE):
        backend.send(b"1\r\nx\r\n")
        assert stream.read(1) == b"x"
        client.ping()
    assert not client.goaways


def test_an_upload_earns_more_allowance(stage):
    client = connect(stage.start())
    stream, backend = client.post(), stage.backend.asked()
    for _ in range(2 * ALLOWANCE):
        stream.send(b"x")
        backend.expect(b"1\r\nx\r\n")
        client.ping()
    assert not client.goaways


def test_time_earns_more_allowance(stage):
    client = connect(stage.start())
    client.wire.send(IDLE_FRAMES["unknown"] * (ALLOWANCE - 10))
    client.ping()
    stage.worker.beats(7)
    client.wire.send(IDLE_FRAMES["unknown"] * 50)
    assert not client.ping().goaways


def opened_and_reset(client, count):
    frames, cancel = b"", ErrorCodes.CANCEL.to_bytes(4)
    for _ in range(count):
        number = client.new_stream().id
        frames += client.header_frames(number, fields(), end=True)
        frames += frame(Type.RST_STREAM, cancel, number)
    return frames


def test_opening_and_resetting_streams_without_end_ends_the_connection(stage):
    client = connect(stage.start(maintenance=True))
    client.send_anyway(opened_and_reset(client, 5 * ALLOWANCE))
    assert client.until_closed().code == ErrorCodes.ENHANCE_YOUR_CALM


def test_a_browser_may_cancel_a_whole_page_of_requests_at_once(stage):
    client = connect(stage.start(maintenance=True))
    client.wire.send(opened_and_reset(client, 100))
    assert client.get().head().status == 503
    assert not client.goaways


# Time.


@pytest.mark.parametrize("has_asked", [False, True])
def test_a_connection_with_no_streams_is_closed_with_a_goaway(stage, has_asked):
    client = connect(stage.start(timeouts=Timeouts(idle=0.5), maintenance=True))
    if has_asked:
        client.get().response()
    assert client.until_closed().code == ErrorCodes.NO_ERROR


def test_an_idle_connection_is_closed_even_if_its_client_answers_nothing(stage):
    client = connect(stage.start(timeouts=Timeouts(idle=0.2)))
    client.answers_pings = False
    assert client.until_closed().code == ErrorCodes.NO_ERROR


def test_a_header_block_that_never_ends_does_not_keep_a_connection(stage):
    client = connect(stage.start(timeouts=Timeouts(request_head=0.3, idle=0.3)))
    client.wire.send(frame(Type.HEADERS, b"\x82", stream=1))
    client.until_closed()
    assert not stage.backend.was_dialled()


def test_a_connection_whose_stream_waits_for_a_backend_is_not_idle(stage):
    client = connect(stage.start(timeouts=Timeouts(idle=0.5)))
    stream, backend = client.get(), stage.backend.asked()
    stage.worker.beats(8)
    assert not client.ping().goaways
    backend.send(OK)
    assert stream.response() == (200, b"ok")


def test_a_stream_that_gets_no_window_is_reset_and_no_other(stage):
    client = connect(stage.start(timeouts=Timeouts(idle=0.5)), initial_window_size=2)
    waiting, its_backend = client.get(), stage.backend.asked()
    stalled, backend = client.get(), stage.backend.asked().send(CHUNKED + b"5\r\n12345\r\n")
    assert stalled.until_reset() != ErrorCodes.NO_ERROR
    assert backend.ended() == b""
    its_backend.send(OK)
    assert waiting.response() == (200, b"ok")


def test_a_whole_response_that_gets_no_window_is_reset_too(stage):
    stream = connect(stage.start(timeouts=Timeouts(idle=0.5)), initial_window_size=0).get()
    stage.backend.asked().send(OK)
    client = stream.connection
    client.wait(lambda: stream.is_over or client.is_closed)
    assert not stream.has_ended


def test_a_client_that_reads_nothing_is_cut_off(stage):
    connect(stage.start(timeouts=Timeouts(idle=0.5))).get()
    backend = stage.backend.asked().send(b"HTTP/1.1 200 OK\r\n\r\n")
    with pytest.raises(ConnectionError):
        backend.send(bytes(64 << 20))
    eventually(lambda: stage.gauges() == (0, 0, 0))


def test_an_upload_that_stalls_gets_408(stage):
    stream = connect(stage.start(timeouts=Timeouts(idle=0.5))).post().send(b"part")
    assert stream.head().status == 408


def test_a_silent_backend_gives_504_or_a_reset(stage):
    client = connect(stage.start(timeouts=Timeouts(response=0.5)))
    begun = client.get()
    stage.backend.asked().send(CHUNKED)
    assert client.get().head().status == 504
    assert (begun.head().status, begun.until_reset()) == (200, ErrorCodes.INTERNAL_ERROR)

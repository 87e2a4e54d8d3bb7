"""Each side is read no faster than the other takes it, and a stalled stream stalls no other."""

from concurrent.futures import ThreadPoolExecutor

from h2.settings import SettingCodes

from stickylb.settings import Timeouts
from tests.harness.http2 import (
    Server,
    Type,
    connect,
    fill,
    frame,
    is_served,
    start_with_http2_backend,
)
from tests.harness.stage import OK

WINDOW = 256 << 10
SOCKET_BUFFERS = 32 << 20  # more than the kernel holds for a connection on loopback
ENDLESS = b"HTTP/1.1 200 OK\r\n\r\n"


def test_the_connections_window_covers_those_of_all_its_streams(stage):
    client = connect(stage.start()).ping().ping()
    assert client.settings[SettingCodes.INITIAL_WINDOW_SIZE] == WINDOW
    assert client.window >= client.settings[SettingCodes.MAX_CONCURRENT_STREAMS] * WINDOW


def test_a_response_is_sent_only_as_far_as_its_window(stage):
    client = connect(stage.start(), initial_window_size=3)
    stream = client.get()
    stage.backend.asked().send(b"HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\n12345678")
    assert (stream.head().status, stream.read(3)) == (200, b"123")
    client.ping()
    assert not stream.data
    assert stream.grant(5).rest() == b"45678"


def test_a_download_with_no_window_stops_its_backend_and_no_other_stream(stage):
    client = connect(stage.start(), initial_window_size=1000)
    stalled = client.get()
    backend = stage.backend.asked().send(ENDLESS)
    sent = backend.flood(2 * SOCKET_BUFFERS)
    assert sent < SOCKET_BUFFERS
    assert is_served(stage, client)
    backend.close()
    assert stalled.grant(sent).response() == (200, bytes(sent))


def test_a_client_that_gives_window_but_does_not_read_stops_its_backend(stage):
    connect(stage.start()).get()
    assert stage.backend.asked().send(ENDLESS).flood(2 * SOCKET_BUFFERS) < SOCKET_BUFFERS


def test_a_slow_reader_is_kept_though_the_socket_has_no_room_for_longer_than_idle(stage):
    """Linux reports room only once a third of the send buffer is free."""
    stream = connect(stage.start(timeouts=Timeouts(idle=3))).get()
    backend = stage.backend.asked().send(ENDLESS)
    sent = backend.flood(2 * SOCKET_BUFFERS)
    backend.close()
    stream.connection.wire.read_slowly(1_000_000, seconds=5)
    assert len(stream.rest()) == sent


def test_an_upload_that_its_backend_does_not_read_stops_its_client_and_no_other_stream(stage):
    client = connect(stage.start())
    stalled = client.post()
    backend = stage.backend.asked()
    sent = fill(stage, stalled)
    assert WINDOW <= sent < SOCKET_BUFFERS
    with ThreadPoolExecutor() as threads:
        other = client.post()
        body = threads.submit(stage.backend.asked().chunked)
        other.send(bytes(4 * WINDOW), end=True)
        assert body.result() == (bytes(4 * WINDOW), b"")
    stalled.send(end=True)
    assert backend.chunked() == (bytes(sent), b"")


def test_the_window_of_uploads_that_were_refused_comes_back(stage):
    client = connect(stage.start(maintenance=True))
    for _ in range(160):  # more than the connection's window in all
        assert client.post().send(bytes(WINDOW), end=True).head().status == 503


def test_a_stalled_download_stalls_no_other_on_the_same_backend_connection(stage):
    client = connect(start_with_http2_backend(stage), initial_window_size=0)
    stalled = [client.get() for _ in range(3)]
    server = Server(stage.backend)
    answers = [server.asked().respond(body=b"", end=False) for _ in stalled]
    sizes = [fill(stage, answer) for answer in answers]
    assert max(sizes) <= 8 * WINDOW
    other = connect(stage).get()
    server.asked().respond(body=bytes(2 * WINDOW))
    assert other.response() == (200, bytes(2 * WINDOW))
    for answer in answers:
        answer.send(end=True)
    received = [len(stream.grant(8 * WINDOW).rest()) for stream in stalled]
    assert sorted(received) == sorted(sizes)


def test_stalled_downloads_of_tiny_messages_harm_no_other_on_the_same_backend_connection(stage):
    """A frame costs more to keep than its data, which is all that a window counts."""
    client = connect(start_with_http2_backend(stage), initial_window_size=0)
    other = connect(stage).get()
    server = Server(stage.backend)
    its_answer = server.asked()
    for _ in range(6):
        stalled = client.get()
        answer = server.asked().respond(end=False)
        stalled.head()
        server.send_anyway(frame(Type.DATA, bytes(10), answer.id) * (answer.window // 10))
        assert not server.ping().goaways
    its_answer.respond()
    assert other.response() == (200, b"ok")


def test_a_grpc_upload_with_no_window_at_its_backend_stops_its_client_and_no_other_call(stage):
    client, grpc = connect(start_with_http2_backend(stage)), ("content-type", "application/grpc")
    stalled = client.post("/", grpc)
    server = Server(stage.backend, initial_window_size=0)
    upload = server.asked()
    sent = fill(stage, stalled)
    assert sent <= 8 * WINDOW
    client.post("/", grpc).send(b"other", end=True)
    assert server.asked().grant(5).rest() == b"other"
    stalled.send(end=True)
    assert upload.grant(sent).rest() == bytes(sent)


def test_an_http_1_upload_is_read_no_faster_than_its_backend_gives_window(stage):
    client = start_with_http2_backend(stage).connect()
    client.send(b"POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 999999999\r\n\r\n")
    upload = Server(stage.backend, initial_window_size=0).asked()
    assert client.flood(2 * SOCKET_BUFFERS) < SOCKET_BUFFERS
    upload.respond()
    assert client.head()[:12] == OK[:12]

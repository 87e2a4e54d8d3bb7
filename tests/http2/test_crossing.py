"""What crosses between an HTTP/2 client and an HTTP/1 backend."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from h2.errors import ErrorCodes

from tests.harness.http2 import END_STREAM, Type, connect, frame, is_served
from tests.harness.stage import CHUNKED, OK, values
from tests.harness.wire import eventually

UNTIL_CLOSE = b"HTTP/1.1 200 OK\r\n\r\n"


def ask(stage, **pseudo):
    """A stream on a new connection, and the backend's connection once the head has crossed."""
    return connect(stage.start()).get(**pseudo), stage.backend.asked()


def statuses(stage):
    return [line["status"] for line in stage.logged("request")]


# Requests.


def test_the_authority_becomes_the_first_header_and_the_rest_keep_their_values(stage):
    headers = ("b", "1"), ("a", b"\xff Two"), ("b", "3"), ("empty", "")
    connect(stage.start()).get("/x?y", *headers, authority="App.test:8443")
    head = stage.backend.accept().head()
    assert head.lower().startswith(b"get /x?y http/1.1\r\nhost: app.test:8443\r\n")
    assert values(head, b"Host") == values(head, b"X-Forwarded-Host") == [b"App.test:8443"]
    assert b"\r\na: \xff Two\r\n" in head
    assert (values(head, b"b"), values(head, b"empty")) == ([b"1", b"3"], [b""])
    assert values(head, b"Transfer-Encoding") == values(head, b"Content-Length") == []


@pytest.mark.parametrize(
    "target",
    [b"/a%2Fb//../c;d", b"/?", b"//", b"/%zz", "/é?é".encode(), b"/[a]|^?{b}|^`\\[]", b"/{a}"],
)
def test_a_target_crosses_unchanged(stage, target):
    client = connect(stage.start())
    client.get(target)
    assert not client.ping().streams[1].is_over
    assert stage.backend.accept().head().startswith(b"GET %b HTTP/1.1\r\n" % target)


def test_options_may_ask_about_the_whole_server(stage):
    connect(stage.start()).get("*", method="OPTIONS")
    assert stage.backend.accept().head().startswith(b"OPTIONS * HTTP/1.1\r\n")


@pytest.mark.parametrize("authority", ["h", None], ids=["beside the authority", "alone"])
def test_a_host_header_crosses_once(stage, authority):
    connect(stage.start()).get("/", ("host", "h"), authority=authority)
    assert values(stage.backend.accept().head(), b"Host") == [b"h"]


def test_cookie_crumbs_are_joined(stage):
    connect(stage.start()).get("/", ("cookie", "a=1"), ("x", "y"), ("cookie", "b=2; c=3"))
    assert values(stage.backend.accept().head(), b"Cookie") == [b"a=1; b=2; c=3"]


def test_claims_about_the_client_are_not_believed(stage):
    claims = ("x-forwarded-for", "203.0.113.7"), ("x-real-ip", "203.0.113.7"), ("proxy", "p")
    connect(stage.start()).get("/", *claims, ("te", "trailers"))
    head = stage.backend.accept().head()
    assert values(head, b"X-Forwarded-For") == [b"127.0.0.1"]
    assert values(head, b"(?:X-Real-IP|Proxy|TE)") == []


def test_a_body_with_a_length_keeps_it(stage):
    connect(stage.start()).post("/", ("content-length", "5")).send(b"he").send(b"llo", end=True)
    backend = stage.backend.accept()
    head = backend.head()
    assert (values(head, b"Content-Length"), values(head, b"Transfer-Encoding")) == ([b"5"], [])
    backend.expect(b"hello")


@pytest.mark.parametrize("method", ["POST", "GET"])
def test_a_body_without_a_length_is_chunked_as_it_comes(stage, method):
    stream = connect(stage.start()).post(method=method).send(b"first")
    backend = stage.backend.accept()
    assert values(backend.head(), b"Transfer-Encoding") == [b"chunked"]
    backend.expect(b"5\r\nfirst\r\n")
    stream.send(b"").send(b"second").send(end=True)
    assert backend.chunked() == (b"second", b"")


def test_a_post_that_ends_with_its_head_has_no_body(stage):
    stream = connect(stage.start()).get(method="POST")
    backend = stage.backend.accept()
    head = backend.head()
    assert values(head, b"Transfer-Encoding") == []
    assert values(head, b"Content-Length") in ([], [b"0"])
    backend.send(OK)
    assert stream.response() == (200, b"ok")


def test_padding_is_no_part_of_a_body(stage):
    client = connect(stage.start())
    stream, padded = client.post("/", ("content-length", "2")), 0x8
    client.wire.send(frame(Type.DATA, b"\x03hi\0\0\0", stream.id, padded | END_STREAM))
    stage.backend.asked().expect(b"hi").send(OK)
    assert stream.response() == (200, b"ok")


def test_a_requests_trailers_are_dropped(stage):
    stream = connect(stage.start()).post("/", ("trailer", "x-sum")).send(b"body")
    stream.send_headers([("x-sum", "1")], end=True)
    backend = stage.backend.accept()
    assert values(backend.head(), b"Trailer") == []
    assert backend.chunked() == (b"body", b"")


def test_large_bodies_cross_byte_for_byte(stage):
    body = random.Random(1).randbytes(3 << 20)
    stream = connect(stage.start()).post()

    def echo():
        backend = stage.backend.asked()
        received, _ = backend.chunked()
        backend.send(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(received), received))

    with ThreadPoolExecutor() as threads:
        threads.submit(echo)
        assert stream.send(body, end=True).response() == (200, body)


# Responses.


def test_a_response_loses_its_hop_by_hop_headers_and_gains_none(stage):
    stream, backend = ask(stage)
    backend.send(
        b"HTTP/1.1 201 Made\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2\r\nX-Odd:  \xff \r\n"
        b"Connection: keep-alive, X-Hop\r\nX-Hop: 1\r\nKeep-Alive: timeout=5\r\nUpgrade: h2\r\n"
        b"Proxy-Connection: close\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n"
    )
    kept = ("set-cookie", "a=1"), ("set-cookie", "b=2"), ("x-odd", "\xff")
    assert (stream.head(), stream.rest()) == ([(":status", "201"), *kept], b"ok")


def test_a_length_that_is_given_twice_crosses_once(stage):
    stream, backend = ask(stage)
    backend.send(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nContent-Length: 2\r\n\r\nok")
    assert (stream.head().all("content-length"), stream.rest()) == (["2"], b"ok")


def test_a_response_that_a_close_ends_ends_its_stream_and_not_the_connection(stage):
    stream, backend = ask(stage)
    backend.send(UNTIL_CLOSE + b"all").close()
    assert stream.response() == (200, b"all")
    assert is_served(stage, stream.connection)


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 304)])
def test_a_response_that_can_have_no_body_keeps_its_length(stage, method, status):
    stream, backend = ask(stage, method=method)
    backend.send(b"HTTP/1.1 %d X\r\nContent-Length: 7\r\n\r\n" % status)
    head = stream.head()
    assert (head.status, head.one("content-length"), stream.rest()) == (status, "7", b"")


def test_the_head_and_each_event_cross_as_they_come(stage):
    stream, backend = ask(stage)
    backend.send(CHUNKED)
    assert stream.head().status == 200
    for event in b"one", b"two":
        backend.send(b"3\r\n%b\r\n" % event)
        assert stream.read(3) == event


def test_a_responses_trailers_cross(stage):
    stream, backend = ask(stage)
    backend.send(CHUNKED + b"2\r\nok\r\n0\r\nX-Sum: 1\r\nX-Sum: 2\r\n\r\n")
    assert stream.response() == (200, b"ok")
    assert stream.head() == [("x-sum", "1"), ("x-sum", "2")]


def test_trailers_that_http_2_forbids_are_left_out(stage):
    stream, backend = ask(stage)
    backend.send(CHUNKED + b"2\r\nok\r\n0\r\nConnection: close\r\nX-Sum: 1\r\nTE: x\r\n\r\n")
    assert (stream.response(), stream.head()) == ((200, b"ok"), [("x-sum", "1")])


def test_informational_responses_cross(stage):
    stream = connect(stage.start()).post("/", ("expect", "100-continue"), ("content-length", "2"))
    backend = stage.backend.asked().send(b"HTTP/1.1 100 Continue\r\n\r\n")
    assert stream.head() == [(":status", "100")]
    stream.send(b"hi", end=True)
    backend.expect(b"hi").send(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + OK)
    assert stream.head() == [(":status", "103"), ("link", "</a>")]
    assert stream.response() == (200, b"ok")


def test_a_switch_of_protocols_that_nobody_asked_for_is_a_bad_gateway(stage):
    stream, backend = ask(stage)
    backend.send(b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: x\r\n\r\n")
    assert stream.head().status == 502


def test_an_answer_before_the_upload_ends_arrives_whole_and_stops_the_upload(stage):
    stream = connect(stage.start()).post().send(b"part")
    stage.backend.asked().send(OK.replace(b"200", b"413")).half_close()
    assert stream.response() == (413, b"ok")
    assert stream.until_reset() == ErrorCodes.NO_ERROR  # RFC 9113 8.1
    assert is_served(stage, stream.connection)


def test_streams_are_answered_in_any_order_and_backend_connections_are_kept(stage):
    slow, slow_backend = ask(stage)
    client = slow.connection
    quick = client.get()
    backend = stage.backend.asked().send(OK)
    assert quick.response() == (200, b"ok")
    again = client.get()
    backend.head()
    backend.send(OK)
    slow_backend.send(OK)
    assert again.response() == slow.response() == (200, b"ok")


# Cuts.


@pytest.mark.parametrize(
    ("begun", "end"),
    [
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\npart", "close"),
        (CHUNKED + b"4\r\npart\r\n", "close"),
        (UNTIL_CLOSE + b"part", "reset"),
    ],
    ids=["length", "chunked", "until a close"],
)
def test_a_cut_response_resets_its_stream_and_no_other(stage, begun, end):
    stream, backend = ask(stage)
    backend.send(begun)
    assert (stream.head().status, stream.read(4)) == (200, b"part")
    getattr(backend, end)()
    assert (stream.until_reset(), stream.has_ended) == (ErrorCodes.INTERNAL_ERROR, False)
    assert is_served(stage, stream.connection)


def test_a_reset_before_the_response_frees_the_backend_and_counts_as_499(stage):
    stream, backend = ask(stage)
    stream.reset()
    assert backend.ended() == b""
    assert eventually(lambda: statuses(stage)) == [499]
    assert is_served(stage, stream.connection)


def test_a_reset_in_a_quiet_response_frees_the_backend_and_keeps_its_status(stage):
    stream, backend = ask(stage)
    backend.send(CHUNKED)
    stream.head()
    stream.reset()
    assert backend.ended() == b""
    assert eventually(lambda: statuses(stage)) == [200]


@pytest.mark.parametrize("code", [ErrorCodes.CANCEL, ErrorCodes.NO_ERROR], ids=lambda c: c.name)
def test_an_upload_that_is_reset_never_looks_whole(stage, code):
    stream = connect(stage.start()).post().send(b"part")
    backend = stage.backend.asked().expect(b"4\r\npart\r\n")
    stream.reset(code)
    assert backend.ended() == b""


def test_a_client_that_hangs_up_frees_the_backend_of_every_stream(stage):
    client = connect(stage.start())
    backends = [client.get() and stage.backend.asked() for _ in range(3)]
    client.wire.close()
    assert [backend.ended() for backend in backends] == [b""] * 3
    eventually(lambda: statuses(stage) == [499] * 3)

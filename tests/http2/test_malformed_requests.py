"""Nothing that HTTP/2 can express reaches a backend as ambiguous HTTP/1."""

from contextlib import suppress

import pytest

from tests.harness.http2 import END_STREAM, Type, connect, fields, frame, is_served
from tests.harness.stage import OK

SMUGGLED = b"GET /smuggled HTTP/1.1\r\nHost: h\r\n\r\n"
METHODS = ["", "get", "G T", "GET / HTTP/1.1\r\nX:", "GET\t", "G\0", "GÉT", None]
PATHS = [
    "",
    "x",
    "?x",
    "http://h/",
    "/a b",
    "/ HTTP/1.1\r\nX: ",
    "/\t",
    "/\n",
    "/\0",
    "/\x7f",
    None,
]
AUTHORITIES = ["", "a b", "u@h", "h/x", "h?x", "h#x", "h\\x", "h\r\nX: y", "h\0", None]
NAMES = ["", "Upper", "a b", "a:b", "a\r\nb", "a\0", "é", "a(b)", 'a"b', " a", ":unknown"]
VALUES = ["a\r\nb: c", "a\nb", "a\rb", "a\0b", "\r\n\r\nGET / HTTP/1.1"]
LENGTHS = ["", "-0", "+0", "0x0", "0, 0", "0 0", "zero", "9" * 30]
CONNECTION_SPECIFIC = [
    ("connection", "close"),
    ("connection", "x-forwarded-for"),
    ("keep-alive", "timeout=5"),
    ("proxy-connection", "close"),
    ("transfer-encoding", "chunked"),
    ("upgrade", "websocket"),
    ("te", "gzip"),
]
MALFORMED = {
    **{f"method {each!r}": fields(method=each) for each in METHODS},
    **{f"path {each!r}": fields(path=each) for each in PATHS},
    **{f"authority {each!r}": fields(authority=each) for each in AUTHORITIES},
    **{f"host {each!r}": fields(("host", each), authority=None) for each in AUTHORITIES if each},
    **{f"name {each!r}": fields((each, "x")) for each in NAMES},
    **{f"value {each!r}": fields(("x", each)) for each in VALUES},
    **{f"length {each!r}": fields(("content-length", each)) for each in LENGTHS},
    **{": ".join(header): fields(header) for header in CONNECTION_SPECIFIC},
    "no scheme": fields(scheme=None),
    "two paths": fields((":path", "/other")),
    "two authorities": fields((":authority", "other")),
    "a status": fields((":status", "200")),
    "a late pseudo-header": fields(("x", "y"), (":path", "/"), path=None),
    "a host that differs": fields(("host", "other")),
    "a second host that differs": fields(("host", "h"), ("host", "other")),
    "two hosts": fields(("host", "h"), ("host", "other"), authority=None),
    "a length twice": fields(("content-length", "0"), ("content-length", "0")),
    "two lengths": fields(("content-length", "0"), ("content-length", "5")),
    "a length and no body": fields(("content-length", "5"), method="POST"),
    "CONNECT": fields(method="CONNECT", path=None, scheme=None, authority="h:80"),
    "CONNECT with a path": fields(method="CONNECT"),
    "extended CONNECT": fields((":protocol", "websocket"), method="CONNECT"),
}


def is_refused(stream):
    """By a status, a reset or a GOAWAY, whichever the worker finds fit."""
    client = stream.connection
    client.wait(lambda: stream.header_lists or stream.is_over or client.goaways)
    if stream.header_lists:
        return stream.head().status in (*range(400, 500), 501)
    return bool(stream.reset_code or client.goaways[-1].code)


def received(stage):
    """All that the backend has been sent so far, on any connection."""
    stage.settle()
    while stage.backend.was_dialled():
        pass
    data = b""
    for wire in stage.backend.wires:
        wire.socket.setblocking(False)
        with suppress(BlockingIOError, ConnectionError):
            data += wire.socket.recv(1 << 20)
    return data


@pytest.mark.parametrize("headers", MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_head_is_refused_and_no_byte_of_it_crosses(stage, headers):
    stream = connect(stage.start()).new_stream().send_headers(headers, end=True)
    stream.connection.send_anyway(frame(Type.PING, bytes(8)))
    assert received(stage) == b""
    assert is_refused(stream)
    assert received(stage) == b""


@pytest.mark.parametrize(
    ("length", "pieces"),
    [
        (5, [b"abc"]),
        (5, [b"abc", b""]),
        (3, [b"abc" + SMUGGLED]),
        (3, [b"ab", b"c" + SMUGGLED]),
        (3, [b"abc", SMUGGLED]),
        (0, [SMUGGLED]),
    ],
    ids=["short", "short, ended apart", "long", "long, in two", "long, after it is met", "none"],
)
def test_a_body_that_belies_its_length_is_refused_and_no_excess_crosses(stage, length, pieces):
    client = connect(stage.start())
    stream = client.post("/", ("content-length", str(length)))
    for number, piece in enumerate(pieces, 1):
        client.ping()
        stage.settle()
        client.wire.send(frame(Type.DATA, piece, stream.id, END_STREAM * (number == len(pieces))))
    assert is_refused(stream)
    _, head_ended, body = received(stage).partition(b"\r\n\r\n")
    was_met = length in (0, len(pieces[0]))  # before the frame that shows the lie
    assert not head_ended or len(body) < length + was_met


def test_trailers_do_not_end_a_body_that_is_short_of_its_length(stage):
    stream = connect(stage.start()).post("/", ("content-length", "5")).send(b"abc")
    backend = stage.backend.asked()
    stream.send_headers([("x", "y")], end=True)
    assert is_refused(stream)
    assert len(backend.ended()) < 5


def test_a_body_that_looks_like_chunks_and_a_request_stays_a_body(stage):
    body = b"0\r\n\r\n" + SMUGGLED
    stream = connect(stage.start()).post().send(body, end=True)
    backend = stage.backend.asked()
    assert backend.chunked() == (body, b"")
    backend.send(OK)
    assert (stream.response(), received(stage)) == ((200, b"ok"), b"")


def test_a_backend_connection_with_half_a_body_is_not_used_again(stage):
    client = connect(stage.start())
    stream = client.post("/", ("content-length", "100")).send(b"abc")
    backend = stage.backend.asked().expect(b"abc").send(OK)
    assert stream.response() == (200, b"ok")
    stream.reset()
    assert is_served(stage, client)
    assert backend.ended() == b""

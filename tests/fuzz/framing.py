"""HTTP/1 messages. What we send on must read the same to us, however it came."""

from stickylb.control.compiler.setup import compile_setup
from stickylb.http1 import chunks, request
from stickylb.http1.response import ResponseParser
from stickylb.http1.syntax import CHUNKED, Malformed, find_blank_line
from stickylb.proxy.http.forwarding import Forwarder, Sender
from stickylb.proxy.refusal import Refusal
from stickylb.routing.clients import Networks
from stickylb.settings import Settings

REQUESTS = [
    b"BAN /a?b HTTP/1.1\nHost: h\r\nContent-Length: 007\nConnection: close, x\nX: 1\n\n",
    b"POST http://u@h:1?a HTTP/1.1\r\nHost: g\r\nTransfer-Encoding: chunked\r\n\r\n",
    b"GET / HTTP/1.0\r\nConnection: upgrade\r\nUpgrade: h2c, tcp\r\nX-Forwarded-For: ::1\r\n\r\n",
]
RESPONSES = [
    b"HTTP/1.1 200 OK\r\nA: 1\r\nContent-Length: 2\r\nConnection: keep-alive\r\nB:\r\n\r\nok",
    b"HTTP/1.1 404 \r\nkeep-alive: timeout=5\r\ncontent-length: 0\r\n\r\n",
    b"\r\nHTTP/1.0  200\tOK\nContent-Length: 02, 2\nConnection: keep-alive, x\nX: 1\n\nok",
    b"HTTP/1.1 304\r\nContent-Length: 2\r\nTransfer-Encoding: chunked\r\nUpgrade: a\r\n\r\n",
]
CHUNKS = [b"2 ; a=b\r\nab\r\n01\r\nc\r\n0\r\nX: 1\r\n 2\r\n\r\nGET", b"1\na\n0\n\n"]
NOBODY = Networks([])
POLICY = compile_setup(Settings({}, "", listeners=()), {}, {}, b"").policies[0]
FORWARDER = Forwarder(POLICY.claims, POLICY.request_headers, NOBODY)
PARSER = ResponseParser(1024)


def _is_clean(head):
    bare = head.replace(b"\r\n", b"")
    return not (b"\r" in bare or b"\n" in bare or 0 in bare)


def _meaning(head):
    parsed, fields = request.interpret(head, *request.split_head(head))
    return parsed, fields, (parsed.method, parsed.target, parsed.length, parsed.upgrade)


def requests(data):
    blank = find_blank_line(data := data.lstrip(b"\r\n"))
    if blank is None:
        return
    try:
        parsed, fields, meaning = _meaning(data[: blank.end()])
        head = FORWARDER.forward(parsed, fields, Sender("127.0.0.1", False, "h", 80, NOBODY)).head
    except (Malformed, Refusal):
        return
    assert _is_clean(head)
    assert find_blank_line(head).end() == len(head)
    assert _meaning(head)[2] == meaning


def responses(data):
    try:
        response = PARSER.parse(data, to_head=False)
    except Malformed:
        return
    assert response == PARSER.parse_lines(data, to_head=False)
    if response is None:
        return
    assert _is_clean(response.head)
    assert all(PARSER.parse(data[:cut], False) is None for cut in range(1, response.size)[-4:])
    assert PARSER.parse(data, False, searched=response.size - 1) == response
    coding = b"\r\nTransfer-Encoding: chunked" * (response.length == CHUNKED)
    again = ResponseParser(1 << 20).parse(response.head + coding + b"\r\n\r\n", to_head=False)
    assert (again.status, again.length) == (response.status, response.length)


def _read(pieces):
    reader, body = chunks.ChunkReader(256, bare_lf=True), b""
    try:
        for piece in pieces:
            body += reader.read(piece)
            while reader.rest and reader.trailers is None:
                body += reader.read(reader.rest)
    except Malformed:
        return None
    return body, reader.trailers


def chunked(data):
    whole = _read([data])
    assert _read(data[i : i + 1] for i in range(len(data))) == whole
    if whole is not None and whole[1] is not None and len(whole[1]) < 250:
        assert _read([chunks.frame(*whole)]) == whole

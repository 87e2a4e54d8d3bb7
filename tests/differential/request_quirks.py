"""The quirks of requests."""

from tests.differential import quirks
from tests.differential.messages import (
    ANSWER,
    BODY,
    CHUNKED,
    CHUNKS,
    HOST,
    LENGTH,
    OK,
    TRAILER,
    bodiless,
    chunk_line,
    chunks,
    coded,
    framed,
    headers,
    trailers,
)

SMUGGLED = b"GET /smuggled HTTP/1.1\r\nHost: app.test\r\n\r\n"
GET = bodiless() | {"method": b"GET"}
EXPECT = b"Expect: 100-continue"
SECOND, PIPELINED = {"second": True}, {"second": True, "pipelined": True}
# Naming the framing keeps this from being combined with chunks, which HTTP/1.0 does not have.
OLD = framed(LENGTH) | {"version": b"HTTP/1.0"}
HIDING = framed(b"Content-Length: %d" % len(SMUGGLED), payload=SMUGGLED, body=SMUGGLED)


def methods(*names):
    return {f"the method {name}": {"method": name.encode()} for name in names}


def targets(*texts):
    return {f"the target {repr(text)[1:]}": {"target": text} for text in texts}


def hosts(*values):
    return {f"the Host {repr(value)[1:]}": {"host": (b"Host: " + value,)} for value in values}


def twice(*lines):
    return {f"{line.split(b':')[0].decode()} twice": headers(line, line + b"0") for line in lines}


def offer(protocol, connection=b"Upgrade"):
    # HAProxy refuses a WebSocket's handshake that lacks its key, or the answer to that key.
    key = b"Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ=="
    return headers(b"Connection: " + connection, b"Upgrade: " + protocol, key)


def accepted(protocol, connection=b"Upgrade"):
    answer = (
        b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %b\r\n"
        b"Sec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n\r\n"
    )
    switch = {"answer": answer % protocol.split(b",")[0], "answered": b"", "status": 101}
    return offer(protocol, connection) | switch | {"tunnel": True}


SLOPPY = {
    **quirks.SLOPPY,
    "a leading CRLF": {"lead": b"\r\n"},
    "a leading LF": {"lead": b"\n"},
    "several leading blank lines": {"lead": b"\r\n\n\r\n"},
    "two spaces after the method": {"gaps": (b"  ", b" ")},
    "two spaces before the version": {"gaps": (b" ", b"  ")},
    "many spaces in the start line": {"gaps": (b"    ", b"   ")},
    "HTTP/1.0": OLD,
    "HTTP/1.0 with no Host": OLD | {"host": ()},
    "no body": bodiless(),
    "a request as the body": HIDING,
    **methods("GET", "PUT", "DELETE", "OPTIONS", "PATCH", "PROPFIND", "PURGE", "QUERY"),
    **methods("BAN", "VERSION-CONTROL", "RPC_IN_DATA", "M-SEARCH", "X", "DESCRIBE", "PRI"),
    **targets("/café".encode(), "/a?q=日本".encode(), b"/caf\xe9", b"/a?q=\xff\x85\xa0"),
    **targets(b"/a?", b"/a??b", b"//a//b", b"/a/../b", b"/a/./b", b"/a%2Fb", b"/a;b=c"),
    **targets(b"/a?q=%", b"/a?q=%zz", b"/a?q=%00", b"/a%0d%0ab", b"/a\\b", b"/a:b@c", b"/*"),
    **targets(b'/a?q={"b":[1]}', b"/a|b^c`d", b"/<a>", b"/http://other.test/a"),
    **targets(b"http://app.test/a", b"http://app.test/a?b", b"HTTP://app.test/a"),
    "Host in lower case": {"host": (b"host:app.test",)},
    **hosts(b"APP.Test", b"app.test:8080", b"app.test.", b"app.test:", b"a_b.test"),
    **hosts(b"  app.test  ", b"127.0.0.1", b"[::1]:80"),
    **twice(b"User-Agent: a", b"Referer: /a", b"Accept: a/b", b"Cookie: a=b", b"Range: bytes=0-1"),
    **twice(b"Origin: http://app.test", b"Max-Forwards: 1", b"Content-Location: /a"),
    "Expect": headers(EXPECT),
    "Expect in capitals": headers(b"Expect: 100-CONTINUE"),
    "TE": headers(b"TE: trailers, deflate;q=0.5", b"Connection: TE"),
}

ODD = {
    **quirks.ODD,
    "a space after the version": {"tail": b" "},
    "a tab after the version": {"tail": b"\t"},
    "a word after the version": {"tail": b" more"},
    "no version": GET | {"version": b"", "gaps": (b" ", b"")},
    "no target": {"target": b"", "gaps": (b" ", b"")},
    **methods("get", "Post", "M1", "A.B", "A!B", "A(B", "-", "_A", "TRACE", "GÉT", "A" * 40),
    "HEAD": GET | {"method": b"HEAD", "to_head": True, "answer": OK[:-10], "answered": b""},
    "HEAD with a body": {"method": b"HEAD", "to_head": True, "answer": OK[:-10], "answered": b""},
    "OPTIONS *": bodiless() | {"method": b"OPTIONS", "target": b"*"},
    "CONNECT": bodiless() | {"method": b"CONNECT", "target": b"app.test:80", "closes": True},
    "CONNECT to a path": bodiless() | {"method": b"CONNECT"},
    **targets(b"/a\x00b", b"/a\x01b", b"/a\tb", b"/a\rb", b"/a\x7fb", b"/a?q=\x1b", b"/a b"),
    **targets(b"/a#b", b"/a?b#c", b"/a%", b"/a%zz", b"/a%00", b"/../a", b"a", b"?a", b"*"),
    **targets(b"http://app.test", b"http://app.test?a", b"https://app.test/a", b"http:///a"),
    **targets(b"http://other.test/a", b"http://app.test:80/a", b"http://user@app.test/a"),
    **targets(b"ftp://app.test/a", b"http://APP.test/a", "http://app.test/é".encode(), b"http:/a"),
    "an absolute target and no Host": {"target": b"http://app.test/a", "host": ()},
    "an absolute target in HTTP/1.0": OLD | {"target": b"http://app.test/a", "host": ()},
    "no Host": {"host": ()},
    "one Host twice": {"host": (HOST, HOST)},
    "two Hosts": {"host": (HOST, b"Host: other.test")},
    "Host after another header": {"host": (), "headers": (b"X-A: b", HOST)},
    **hosts(b"", b"app.test:port", b"app.test:99999", b"app.test:80:80", b"app..test", b"[::1"),
    **hosts(b"app.test,other.test", b"app.test other.test", b"user@app.test", b"app.test/a"),
    **hosts(b"app.test?a", b"app.test#a", b"app.test\\a", b'"app".test', b"{app}.test"),
    **hosts("café.test".encode(), b"app\x01.test", b"\tapp.test\t", b"*.test", b"%61pp.test"),
    "Connection names Host": headers(b"Connection: Host"),
    "Connection names the length of a hidden request": HIDING
    | headers(b"Connection: Content-Length"),
    "a request as the body of a GET": HIDING | {"method": b"GET"},
    "a request as a chunk": chunks(b"%x\r\n%b\r\n0\r\n\r\n" % (len(SMUGGLED), SMUGGLED), SMUGGLED),
    "a request as trailers": trailers(*SMUGGLED.split(b"\r\n")[:2]),
    **twice(b"Authorization: Basic YQ", b"If-Modified-Since: 1", b"Content-Range: bytes 0-1/2"),
    "Expect, and the client waits": headers(EXPECT) | {"payload": b"", "held": BODY},
    "Expect, and the client waits with chunks": headers(EXPECT) | chunks(b"") | {"held": CHUNKS},
    "Expect with no body": headers(EXPECT) | GET,
    "Expect in HTTP/1.0": headers(EXPECT) | OLD,
    "Expect twice": headers(EXPECT, EXPECT),
    "an unknown expectation": headers(b"Expect: 200-ok"),
    "an empty Expect": headers(b"Expect:"),
    "a WebSocket declined": GET | offer(b"websocket"),
    "h2c declined": GET | offer(b"h2c"),
    "h2c declined, with a body": offer(b"h2c"),
    "h2c declined, with chunks": offer(b"h2c") | chunks(CHUNKS),
    "an upgrade declined, with a hidden request": offer(b"websocket") | HIDING,
    "an upgrade declined with 426": GET
    | offer(b"websocket")
    | {
        "answer": b"HTTP/1.1 426 No\r\nUpgrade: TLS/1.2\r\nContent-Length: 10\r\n\r\n" + ANSWER,
        "status": 426,
    },
    "Upgrade without Connection": GET | headers(b"Upgrade: websocket"),
    "Connection: Upgrade alone": GET | headers(b"Connection: Upgrade"),
    "an empty Upgrade": GET | offer(b""),
    "an upgrade offered in HTTP/1.0": OLD | offer(b"websocket"),
    "a WebSocket accepted": GET | accepted(b"websocket"),
    "a WebSocket accepted, in capitals": GET | accepted(b"WebSocket", b"keep-alive, UPGRADE"),
    "a WebSocket accepted, with bare LFs": GET | accepted(b"websocket") | {"ends": (b"\n",)},
    "a WebSocket accepted, with a length of zero": GET
    | accepted(b"websocket")
    | bodiless(b"Content-Length: 0"),
    "a WebSocket accepted in HTTP/1.0": GET | accepted(b"websocket") | {"version": b"HTTP/1.0"},
    "a WebSocket accepted without Connection": GET | accepted(b"websocket", b"keep-alive"),
    "SPDY accepted": bodiless() | accepted(b"SPDY/3.1"),
    "one of two protocols accepted": GET | accepted(b"tcp, websocket"),
    "an upgrade accepted, with a body": accepted(b"tcp"),
    "an upgrade accepted, with chunks": accepted(b"tcp") | chunks(CHUNKS),
    "a WebSocket accepted, with a body": accepted(b"websocket"),
    "another protocol accepted": GET | accepted(b"tcp"),
    "h2c accepted": GET | accepted(b"h2c"),
    **{
        f"{name}, then {how}": first | follows
        for name, first in {
            "a GET": GET,
            "a body": {},
            "bare LFs": {"ends": (b"\n",)},
            "an unknown method": {"method": b"BAN"},
            "a body and a spare CRLF": {"payload": BODY + b"\r\n"},
            "chunks": chunks(CHUNKS),
            "an extension": chunk_line(b"b ; a=b\r\n"),
            "a trailer": trailers(TRAILER),
            "Expect": headers(EXPECT),
            "keep-alive in HTTP/1.0": OLD | headers(b"Connection: keep-alive"),
            "a WebSocket declined": GET | offer(b"websocket"),
            "h2c declined, with a body": offer(b"h2c"),
        }.items()
        for how, follows in {"a second request": SECOND, "a pipelined request": PIPELINED}.items()
    },
}

AMBIGUOUS = {
    **quirks.AMBIGUOUS,
    **quirks.BARE_LF_IN_CHUNKS,
    "a bare LF in a quoted extension": chunk_line(b'b;a="\n"\r\n'),
    "gzip, then chunked": coded(b"Transfer-Encoding: gzip, chunked"),
    "identity, then chunked": coded(b"Transfer-Encoding: identity, chunked"),
    "a request behind the chunks, within the length": framed(
        b"Content-Length: %d" % len(CHUNKS + SMUGGLED), CHUNKED, payload=CHUNKS + SMUGGLED
    ),
    "a request behind the shorter length": framed(
        LENGTH, b"Content-Length: %d" % len(BODY + SMUGGLED), payload=BODY + SMUGGLED
    ),
}

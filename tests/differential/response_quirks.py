"""The quirks of responses."""

from tests.differential import quirks
from tests.differential.messages import (
    BODY,
    CHUNKED,
    CHUNKS,
    LENGTH,
    TRAILER,
    bodiless,
    chunks,
    coded,
    framed,
    headers,
    last_chunk,
    trailers,
)

SMUGGLED = b"HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\nsmuggled"
HEAD = {"asked": b"HEAD /a HTTP/1.1\r\nHost: app.test\r\n\r\n", "to_head": True}
OLD_CLIENT = {"asked": b"GET /a HTTP/1.0\r\nHost: app.test\r\n\r\n"}
# A rival passes some garbled heads on, and then only its close tells the client that no more comes.
LAST = {"asked": b"GET /a HTTP/1.1\r\nHost: app.test\r\nConnection: close\r\n\r\n"}
CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
# The backend stays, so that what it sent too much could be taken for its next response.
STAYS = {"closes": False}


def status(code):
    return {"code": b"%03d" % code, "status": code}


def statuses(*codes):
    return {f"the status {code:03}": status(code) for code in codes}


WITHOUT_BODY = {"an answer to HEAD": HEAD, "a 204": status(204), "a 304": status(304)}

SLOPPY = {
    **quirks.SLOPPY,
    # Naming the framing keeps this from being combined with chunks, which HTTP/1.0 does not have.
    "HTTP/1.0": framed(LENGTH) | {"version": b"HTTP/1.0"},
    "two spaces before the status": {"gaps": (b"  ", b" ")},
    "two spaces before the reason": {"gaps": (b" ", b"  ")},
    "an empty reason": {"reason": b""},
    "no reason and no space": {"reason": b"", "gaps": (b" ", b"")},
    "a long reason": {"reason": b"All is  well: 200 (really) "},
    "UTF-8 in the reason": {"reason": "Très bien".encode()},
    "Latin-1 in the reason": {"reason": b"Tr\xe8s bien"},
    "a tab in the reason": {"reason": b"O\tK"},
    "0x01 in the reason": {"reason": b"O\x01K"},
    **statuses(201, 299, 302, 404, 418, 500, 503, 599, 600, 999),
    "Server twice": headers(b"Server: a", b"Server: b"),
    "Location twice": headers(b"Location: /a", b"Location: /b"),
    "an unasked Upgrade": headers(b"Upgrade: h2,h2c", b"Connection: Upgrade"),
    "a body ended by a close": framed(),
    "a body ended by an announced close": framed(b"Connection: close"),
    "a body ended by a close despite keep-alive": framed(b"Connection: keep-alive"),
    "an empty body ended by a close": bodiless(),
    "a body ended by a close in HTTP/1.0": framed() | {"version": b"HTTP/1.0"},
    "a client of HTTP/1.0": OLD_CLIENT,
}

ODD = {
    **quirks.ODD,
    **quirks.BARE_LF_IN_CHUNKS,
    "bare CRs": LAST | quirks.ODD["bare CRs"],
    "a leading CRLF": {"lead": b"\r\n"},
    "a leading LF": {"lead": b"\n"},
    "a NUL in the reason": {"reason": b"O\x00K"},
    "a bare CR in the reason": {"reason": b"O\rK"},
    "no space before the reason": {"gaps": (b" ", b"")},
    "a tab before the reason": {"gaps": (b" ", b"\t")},
    "a status of two digits": LAST | {"code": b"20", "status": 20},
    "a status of four digits": {"code": b"2000", "status": 2000},
    "a status with a point": {"code": b"404.1", "status": 404},
    "a status of letters": {"code": b"abc"},
    "the status 000": LAST | status(0),
    "the status 099": LAST | status(99),
    **statuses(205),
    "the status line twice": headers(b"HTTP/1.1 200 OK"),
    "a Status header": headers(b"Status: 404 Not Found"),
    "a 100 first": {"lead": CONTINUE},
    "two 100s first": {"lead": CONTINUE * 2},
    "a 100 with bare LFs first": {"lead": CONTINUE.replace(b"\r", b"")},
    "a 100 with no reason first": {"lead": b"HTTP/1.1 100\r\n\r\n"},
    "a 100 with a length first": LAST
    | {"lead": b"HTTP/1.1 100 Continue\r\nContent-Length: 0\r\n\r\n"},
    "a 100 first, to a client of HTTP/1.0": OLD_CLIENT | {"lead": CONTINUE},
    "a 102 first": {"lead": b"HTTP/1.1 102 Processing\r\n\r\n"},
    "a 103 first": {"lead": b"HTTP/1.1 103 Early Hints\r\nLink: </a>; rel=preload\r\n\r\n"},
    "a 199 first": {"lead": b"HTTP/1.1 199 Odd\r\n\r\n"},
    "an unasked 101": status(101) | bodiless(b"Connection: Upgrade", b"Upgrade: websocket"),
    "gzip, then chunked": coded(b"Transfer-Encoding: gzip, chunked"),
    "identity, then chunked": coded(b"Transfer-Encoding: identity, chunked"),
    "identity and a close": framed(b"Transfer-Encoding: identity"),
    "chunks to a client of HTTP/1.0": OLD_CLIENT | trailers(TRAILER),
    "a close to a client of HTTP/1.0": OLD_CLIENT | framed(),
    "a close before the end of the trailers": last_chunk(b"0\r\n"),
    "a spare CRLF behind the body": STAYS | {"payload": BODY + b"\r\n"},
    "more body than the length": STAYS | {"payload": BODY + b" and more"},
    "a response behind the body": STAYS | {"payload": BODY + SMUGGLED},
    "a response behind the chunks": STAYS | chunks(CHUNKS + SMUGGLED),
    **{
        f"{name} with {what}": kind | framing
        for name, kind in WITHOUT_BODY.items()
        for what, framing in {
            "no length": bodiless(),
            "a length": bodiless(LENGTH),
            "a length of zero": bodiless(b"Content-Length: 0"),
            "one length twice": bodiless(LENGTH, LENGTH),
            "two lengths": bodiless(LENGTH, b"Content-Length: 5"),
            "a negative length": bodiless(b"Content-Length: -1"),
            "chunked": bodiless(CHUNKED),
            "a length and chunked": bodiless(LENGTH, CHUNKED),
            "bare LFs": bodiless(LENGTH) | {"ends": (b"\n",)},
            "a body": framed(LENGTH, body=b""),
            "a last chunk": chunks(b"0\r\n\r\n", b""),
            "a response behind it": STAYS | framed(payload=SMUGGLED, body=b""),
        }.items()
    },
    **{
        f"{name}, then a second request": STAYS | first | {"second": True}
        for name, first in {
            "a body": {},
            "bare LFs": {"ends": (b"\n",)},
            "a trailer": trailers(TRAILER),
            "a body ended by a close": framed() | {"closes": True},
            "Connection: close": headers(b"Connection: close"),
            **{name: kind | bodiless() for name, kind in WITHOUT_BODY.items()},
            "an answer to HEAD with a length": HEAD | bodiless(LENGTH),
            "a 304 with chunked": status(304) | bodiless(CHUNKED),
        }.items()
    },
}

AMBIGUOUS = {
    **quirks.AMBIGUOUS,
    "a close before the length": framed(b"Content-Length: 20"),
    "a close within a chunk": chunks(b"14\r\n" + BODY),
    "a close before the last chunk": last_chunk(b""),
}

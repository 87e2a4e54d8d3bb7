"""A message is a plain request or response with some of its parts replaced.

Each named replacement is a quirk. Quirks that replace different parts can be combined.
"""

from itertools import cycle
from typing import NamedTuple

BODY = b"hello world"
ANSWER = b"the answer"
HOST = b"Host: app.test"
LENGTH = b"Content-Length: 11"
CHUNKED = b"Transfer-Encoding: chunked"
CHUNKS = b"5\r\nhello\r\n6\r\n world\r\n0\r\n\r\n"
TRAILER = b"X-Trailer: late"
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\n" + ANSWER

# This follows each message on its connection, to bring out whatever the message left behind.
SECOND = b"GET /second HTTP/1.1\r\nHost: app.test\r\nConnection: close\r\n\r\n"
SECOND_ANSWER = b"the second answer"
SECOND_OK = b"HTTP/1.1 200 OK\r\nContent-Length: 17\r\n\r\n" + SECOND_ANSWER

_SHARED = {
    "lead": b"",
    "gaps": (b" ", b" "),
    "version": b"HTTP/1.1",
    "tail": b"",
    "ends": (b"\r\n",),  # These are used in turn for the lines of the head.
    "blank": None,
    "headers": (),
    "framing": (LENGTH,),
    "payload": BODY,
    "body": BODY,  # This is what the payload is meant to say.
}
_REQUEST = _SHARED | {"method": b"POST", "target": b"/a", "host": (HOST,), "answer": OK}
_RESPONSE = _SHARED | {
    "code": b"200",
    "reason": b"OK",
    "asked": b"GET /a HTTP/1.1\r\nHost: app.test\r\n\r\n",
    "closes": True,  # Then no proxy can be left waiting for the rest of a response.
}


class Message(NamedTuple):
    """One exchange: what the client and the backend send, and what each should get."""

    kind: str
    quirks: tuple[str, ...]
    request: bytes
    response: bytes
    request_body: bytes
    response_body: bytes
    closes: bool = False  # The backend ends its connection after the response.
    status: int = 200
    ambiguous: bool = False
    to_head: bool = False
    held: bytes = b""  # The client sends this once it has a 100.
    tunnel: bool = False  # The backend switches protocols if the offer reaches it.
    second: bool = False  # Passing includes serving the second request.
    pipelined: bool = False  # The second request is sent with the first.

    @property
    def name(self):
        return f"{self.kind}: {' + '.join(self.quirks) or 'plain'}"

    @property
    def sent(self):
        return self.request + self.held if self.kind == "request" else self.response


def request(quirks=(), **changes):
    parts = _REQUEST | changes
    start = parts["method"], parts["target"], parts["version"]
    data = _join(parts, start, parts["host"])
    answer = changes.get("answered", ANSWER)
    fields = _fields(changes)
    return Message("request", quirks, data, parts["answer"], parts["body"], answer, **fields)


def response(quirks=(), **changes):
    parts = _RESPONSE | changes
    data = _join(parts, (parts["version"], parts["code"], parts["reason"]), ())
    return Message("response", quirks, parts["asked"], data, b"", parts["body"], **_fields(parts))


def _join(parts, words, host):
    gaps, ends = parts["gaps"], cycle(parts["ends"])
    start = words[0] + gaps[0] + words[1] + gaps[1] + words[2] + parts["tail"]
    lines = start, *host, *parts["headers"], *parts["framing"]
    head = b"".join(line + next(ends) for line in lines) + (parts["blank"] or next(ends))
    return parts["lead"] + head + parts["payload"]


def _fields(parts):
    unknown = parts.keys() - {*_REQUEST, *_RESPONSE, *Message._field_defaults, "answered"}
    assert not unknown, unknown
    return {name: parts[name] for name in Message._field_defaults if name in parts}


def headers(*lines):
    return {"headers": lines}


def framed(*lines, payload=BODY, body=BODY):
    return {"framing": lines, "payload": payload, "body": body}


def bodiless(*lines):
    return framed(*lines, payload=b"", body=b"")


def coded(*lines):
    return framed(*lines, payload=CHUNKS)


def chunks(payload, body=BODY):
    return framed(CHUNKED, payload=payload, body=body)


def chunk_line(line):
    """The whole body in one chunk, under this line."""
    return chunks(line + BODY + b"\r\n0\r\n\r\n")


def last_chunk(ending):
    return chunks(b"b\r\n" + BODY + b"\r\n" + ending)


def trailers(*lines):
    return last_chunk(b"0\r\n" + b"".join(line + b"\r\n" for line in lines) + b"\r\n")

"""Reads what a proxy sends as a forgiving server or client would, to learn what got through."""

import re
from typing import NamedTuple

_HEAD = re.compile(rb"[\r\n]*([^\n]+)\n((?:[^\n]*\n)*?)\r?\n")
_CHUNK_LINE = re.compile(rb"\s*([0-9a-fA-F]+)[^\n]*\n")
_TRAILERS = re.compile(rb"(?:[^\n]*\n)*?\r?\n")
_STATUS = re.compile(rb"\S+\s+(\d+)")


class Read(NamedTuple):
    start: bytes
    headers: dict[bytes, bytes]
    body: bytes | None  # It is None until the message is whole.
    rest: bytes

    @property
    def status(self):
        match = _STATUS.match(self.start)
        return int(match[1]) if match else -1

    @property
    def method_and_target(self):
        method, _, others = self.start.partition(b" ")
        return method, others.rpartition(b" ")[0].strip(b" ")


def request(data):
    """The first request in `data`, or None until its head is whole."""
    return (read := _head(data)) and _with_body(read, unframed=(b"", read.rest))


def response(data, to_head=False, closed=False):
    """The first response in `data` that is not interim, or None until its head is whole."""
    while (read := _head(data)) and 100 <= read.status < 200 and read.status != 101:
        data = read.rest
    if read is None:
        return None
    if to_head or read.status in (101, 204, 304):
        return read._replace(body=b"")
    return _with_body(read, unframed=(read.rest if closed else None, b""))


def _head(data):
    if match := _HEAD.match(data):
        fields = (line.lower().partition(b":") for line in match[2].split(b"\n"))
        headers = {name.strip(): value.strip() for name, _, value in fields}
        return Read(match[1].rstrip(b"\r"), headers, None, data[match.end() :])
    return None


def _with_body(read, unframed):
    length = re.match(rb"\d+", read.headers.get(b"content-length", b""))
    if b"chunked" in read.headers.get(b"transfer-encoding", b""):
        body, rest = _chunks(read.rest)
    elif length:
        size = int(length[0])
        body, rest = read.rest[:size] if len(read.rest) >= size else None, read.rest[size:]
    else:
        body, rest = unframed
    return read._replace(body=body, rest=rest)


def _chunks(data):
    body = b""
    while line := _CHUNK_LINE.match(data):
        size, data = int(line[1], 16), data[line.end() :]
        if size == 0:
            end = _TRAILERS.match(data)
            return (body, data[end.end() :]) if end else (None, b"")
        body, data = body + data[:size], data[size:]
    return None, b""

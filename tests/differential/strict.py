"""Clean framing, which leaves no two parsers room to differ.

This shares nothing with stickylb's parser or with the lenient reader, and so none of their faults.
"""

import re
from typing import NamedTuple

_TOKEN = rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+"
_REQUEST_LINE = re.compile(_TOKEN + rb" [^\x00-\x20\x7f]+ HTTP/1\.1")
_STATUS_LINE = re.compile(rb"HTTP/1\.1 [0-9]{3} (?![ \t])[^\x00\r\n]*")
_FIELD = re.compile(rb"(" + _TOKEN + rb"):([^\x00\r\n]*)")


class Unclean(Exception):
    pass


class _Unfinished(Exception):
    pass


class Clean(NamedTuple):
    start: bytes
    names: list[bytes]  # These are of the head alone, in lower case.
    body: bytes


def requests(data):
    """The whole requests in `data`, and the bytes of a last one that is clean but unfinished."""
    stream, found = _Stream(data), []
    while before := stream.rest:
        try:
            start, fields, length, chunked = stream.head(_REQUEST_LINE)
            names = [name for name, _ in fields]
            _require(names.count(b"host") == 1, "not exactly one Host", start)
            body = stream.chunks() if chunked else stream.take(length or 0)
        except _Unfinished:
            return found, before
        found.append(Clean(start, names, body))
    return found, b""


def responses(data, to_head=False):
    """The whole final responses in `data`, and the bytes of an unfinished one or of a tunnel.

    `to_head` is about the first of them.
    """
    stream, found = _Stream(data), []
    while before := stream.rest:
        try:
            start, fields, length, chunked = stream.head(_STATUS_LINE)
            status = int(start[9:12])
            if 100 <= status < 200 and status != 101:
                continue
            if status in (101, 204, 304) or (to_head and not found):
                body = b""
            elif chunked:
                body = stream.chunks()
            else:
                body = stream.take(len(stream.rest) if length is None else length)
        except _Unfinished:
            return found, before
        found.append(Clean(start, [name for name, _ in fields], body))
        if status == 101:
            break
    return found, stream.rest


def _require(condition, fault, data):
    if not condition:
        raise Unclean(f"{fault}: {data!r}")
    return condition


class _Stream:
    def __init__(self, data):
        self.rest = data

    def take(self, size):
        if len(self.rest) < size:
            raise _Unfinished
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def line(self):
        if b"\n" not in self.rest:
            raise _Unfinished
        line = self.take(self.rest.index(b"\n") + 1)
        _require(line.endswith(b"\r\n"), "a bare LF", line)
        return line[:-2]

    def fields(self):
        lines = iter(self.line, b"")
        matches = [_require(_FIELD.fullmatch(line), "a bad field", line) for line in lines]
        return [(match[1].lower(), match[2].strip(b" \t")) for match in matches]

    def head(self, pattern):
        start = self.line()
        _require(pattern.fullmatch(start), "a bad start line", start)
        fields = self.fields()
        lengths = [value for name, value in fields if name == b"content-length"]
        codings = [value.lower() for name, value in fields if name == b"transfer-encoding"]
        _require(len(lengths) + len(codings) <= 1, "framed twice", lengths + codings)
        _require(all(map(bytes.isdigit, lengths)), "a bad length", lengths)
        _require(codings in ([], [b"chunked"]), "a bad coding", codings)
        return start, fields, int(lengths[0]) if lengths else None, bool(codings)

    def chunks(self):
        body = b""
        while size := self._chunk_size():
            body += self.take(size)
            end = self.take(2)
            _require(end == b"\r\n", "a bad end of a chunk", end)
        for name, _ in self.fields():
            _require(name not in (b"content-length", b"transfer-encoding"), "a bad trailer", name)
        return body

    def _chunk_size(self):
        line = self.line()
        _require(re.fullmatch(rb"[0-9a-fA-F]{1,16}", line), "a bad chunk line", line)
        return int(line, 16)

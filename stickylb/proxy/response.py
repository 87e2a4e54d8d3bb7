"""A backend's response: its head as a client gets it, and where its body ends.

llhttp, through httptools, judges the syntax. The head then crosses as the backend's own bytes,
less the hop-by-hop headers.
"""

import re
from collections.abc import Mapping

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from stickylb.proxy.request import HOP_BY_HOP, fixed_lines

# In place of a body's length:
CHUNKED = -1
UNTIL_CLOSE = -2
_NOT_TRAILERS = {*HOP_BY_HOP, b"content-length", b"host"}


class Malformed(Exception):
    pass


def validate(parser: HttpResponseParser, data: bytes) -> None:
    try:
        parser.feed_data(data)
    except HttpParserUpgrade:
        pass
    except HttpParserError as error:
        raise Malformed(str(error).lower()) from None


class ResponseRules:
    def __init__(self, fixed: Mapping[str, str | None], head_limit: int) -> None:
        self.head_limit = head_limit
        self.fixed = fixed_lines(fixed)
        self.fixed_names = {name.lower().encode() for name in fixed}
        names = (b"content-length", *HOP_BY_HOP, *(re.escape(name.encode()) for name in fixed))
        pattern = rb"(\r\n(?:(?i:(%b)):[ \t]*([^\r]*)|[ \t]))" % b"|".join(names)
        self._find_special = re.compile(pattern).findall

    def examine(self, head: bytes) -> tuple[bytes, int, bool]:
        """From a valid head without its blank line: the head to send, the body's length as the
        headers give it, and whether the backend will keep the connection open."""
        if len(head) > self.head_limit // 2:
            self._check_size(head)
        modern = head.startswith(b"HTTP/1.1")
        if not modern:
            if not head.startswith(b"HTTP/1.0"):
                raise Malformed("the response is not HTTP/1.x")
            head = b"HTTP/1.1" + head[8:]
        length, options = UNTIL_CLOSE, b""
        for line, name, value in self._find_special(head):
            name = name.lower()
            if name == b"content-length":
                try:
                    length = int(value)  # llhttp has refused a second one, or one beside chunked
                except ValueError:
                    raise Malformed("the length is folded, or has too many digits") from None
                continue
            head = head.replace(line, b"", 1)
            if name == b"connection" or name == b"proxy-connection":  # as llhttp has it
                options += b"," + value
            elif name == b"transfer-encoding":
                if length != UNTIL_CLOSE or not modern or value.strip().lower() != b"chunked":
                    raise Malformed("the transfer coding is not plain chunked")
                length = CHUNKED
            elif not name:
                raise Malformed("a header is folded over lines")  # RFC 9112 5.2
        if not options or options == b",keep-alive":
            return head + self.fixed, length, modern or bool(options)
        named = {option.strip() for option in options.lower().split(b",")}
        if others := named - {b"close", b"keep-alive", b"upgrade", b"content-length"}:
            lines = head.split(b"\r\n")
            head = b"\r\n".join(x for x in lines if x.partition(b":")[0].lower() not in others)
        return (
            head + self.fixed,
            length,
            b"close" not in named and (modern or b"keep-alive" in named),
        )

    def _check_size(self, head: bytes) -> None:
        if len(head) + 4 > self.head_limit:
            raise Malformed("the head is too large")
        if max(map(len, head.split(b"\r\n"))) - len(b": ") > self.head_limit // 2:
            raise Malformed("a header is too large")


class _Chunks:
    """What llhttp finds. It is apart from the reader so as to make no reference cycle."""

    def __init__(self) -> None:
        self.data: list[bytes] = []
        self.fields: list[tuple[bytes, bytes]] = []
        self.begun = 0
        self.complete = False

    def on_message_begin(self) -> None:
        self.begun += 1

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.complete and name.lower() not in _NOT_TRAILERS:
            self.fields.append((name, value))

    def on_body(self, data: bytes) -> None:
        if not self.complete:
            self.data.append(data)

    def on_message_complete(self) -> None:
        self.complete = True


class ChunkReader:
    """Takes a chunked body apart, so that only framing of our own reaches a client."""

    def __init__(self, limit: int) -> None:
        self._limit = limit  # on extensions and trailers, which llhttp would read for ever
        self._bytes_without_progress = 0
        self._found = _Chunks()
        self._parser = HttpResponseParser(self._found)
        self._parser.feed_data(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        self.overran = False  # something came after the end

    @property
    def complete(self) -> bool:
        return self._found.complete

    @property
    def trailers(self) -> bytes:
        return b"".join(b"%b: %b\r\n" % field for field in self._found.fields)

    def read(self, data: bytes) -> bytes:
        found = self._found
        try:
            validate(self._parser, data)
        except Malformed:
            if not found.complete:
                raise
            self.overran = True
        self.overran |= found.begun > 1
        body = b"".join(found.data)
        found.data.clear()
        self._bytes_without_progress = 0 if body else self._bytes_without_progress + len(data)
        if self._bytes_without_progress > self._limit:
            raise Malformed("the trailers are too large")
        return body

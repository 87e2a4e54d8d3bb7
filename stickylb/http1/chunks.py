"""The chunked coding (RFC 9112 7.1). A body is taken apart, and sent on in chunks of our own."""

import re

from stickylb.http1.syntax import HOP_BY_HOP, Malformed, is_token

_SIZE_LINE = re.compile(
    rb"(?=[0-9A-Fa-f])0*+([0-9A-Fa-f]{0,15}+)[ \t]*+(?:;[^\r\n]*+)?\r?\n"
).fullmatch
_NOT_TRAILERS = HOP_BY_HOP | {b"content-length", b"host"}
# The work that one `read` may do. A chunk takes three steps, and this many take about a
# millisecond.
_STEPS_IN_A_TURN = 1500
_SIZE, _DATA_END, _TRAILERS = range(3)  # what the next line is


def frame(data: bytes, trailers: bytes | None) -> bytes:
    """Frame `data` as a chunk. If there are `trailers`, even empty ones, also end the body."""
    chunk = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
    return chunk if trailers is None else chunk + b"0\r\n%b\r\n" % trailers


class ChunkReader:
    def __init__(self, limit: int, bare_lf: bool) -> None:
        """`limit` bounds the length of each chunk's size line, and of all the trailers together.
        `bare_lf` lets a line end with LF alone."""
        self._limit, self._bare_lf = limit, bare_lf
        self._expecting = _SIZE
        self._left = 0  # bytes of the current chunk that have yet to come
        self._line = bytearray()  # the start of a line whose end has yet to come
        self._fields = bytearray()
        self.trailers: bytes | None = None  # set when the body has ended
        self.rest = b""  # the input that the last `read` did not consume

    def read(self, data: bytes) -> bytes:
        """Decode the chunks at the start of `data`, and return the body's bytes.

        If `rest` is not empty and the body has not ended, the caller must yield to the event loop
        and then read `rest`. Otherwise a sender of tiny chunks would stall every other connection.
        """
        pieces, at, steps = [], 0, _STEPS_IN_A_TURN
        while at < len(data) and self.trailers is None and (steps := steps - 1):
            if self._left:
                pieces.append(piece := data[at : at + self._left])
                self._left -= len(piece)
                at += len(piece)
                continue
            end = data.find(b"\n", at) + 1
            line, at = data[at : end or None], end or len(data)
            if len(self._line) + len(line) > self._limit:
                raise Malformed("a chunk's extensions or the trailers are too large")
            if not end:
                self._line += line
            elif self._line:
                self._take(bytes(self._line) + line)
                self._line.clear()
            else:
                self._take(line)
        self.rest = data[at:]
        return b"".join(pieces)

    def _take(self, line: bytes) -> None:
        if not (self._bare_lf or line.endswith(b"\r\n")):
            raise Malformed("a chunk's line ends with a bare line feed")
        if self._expecting == _SIZE:
            if not (size := _SIZE_LINE(line)):
                raise Malformed("a chunk's size is malformed")
            self._left = int(size[1] or b"0", 16)
            self._expecting = _DATA_END if self._left else _TRAILERS
        elif self._expecting == _DATA_END:
            if line != b"\r\n" and line != b"\n":
                raise Malformed("a chunk is longer than its size")
            self._expecting = _SIZE
        elif text := line[:-1].removesuffix(b"\r"):
            self._limit -= len(line)
            self._take_trailer(text)
        else:
            self.trailers = bytes(self._fields)

    def _take_trailer(self, line: bytes) -> None:
        """Drop a trailer that is merely sloppy, but refuse a line that could be the start of the
        next message."""
        name, colon, value = line.partition(b":")
        folded = line.startswith((b" ", b"\t"))
        if b"\r" in line or not (folded or (colon and is_token(name.rstrip(b" \t")))):
            raise Malformed("a trailer is malformed")
        if is_token(name) and 0 not in value and name.lower() not in _NOT_TRAILERS:
            self._fields += b"%b: %b\r\n" % (name, value.strip(b" \t"))

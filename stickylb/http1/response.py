"""A response's head: the part to pass on to the client, and how the body is framed."""

import re
from collections.abc import Collection

from msgspec import Struct

from stickylb.http1 import syntax
from stickylb.http1.syntax import (
    CHUNKED,
    HOP_BY_HOP,
    UNTIL_CLOSE,
    Malformed,
    find_blank_line,
    split_lines,
)

_STATUS_LINE = re.compile(rb"HTTP/(\d\.\d)[ \t]+([1-9]\d\d)(?:[ \t]+(.*))?").fullmatch
# Header names and status lines are cached once parsed, because the same few recur.
_MOST_REMEMBERED = 1024
_LONGEST_REMEMBERED = 64
_CR, _LF = b"\r\n"
_NEVER_OPTIONS = {b"close", b"keep-alive", b"upgrade", b"content-length"}
# What to do with a header, according to its name.
_PASS, _LENGTH, _OPTIONS, _CODING, _UPGRADE, _DROP = range(1, 7)
_FRAMING = {
    b"content-length": _LENGTH,
    b"connection": _OPTIONS,
    b"proxy-connection": _OPTIONS,
    b"transfer-encoding": _CODING,
    b"upgrade": _UPGRADE,
}


class Response(Struct, gc=False):
    status: int
    head: bytes  # has no hop-by-hop header, and no line end after the last header
    length: int  # the body's length, or CHUNKED, or UNTIL_CLOSE
    reusable: bool  # the backend's connection can take another request afterwards
    upgrade: bytes  # the value of the Upgrade header
    size: int  # the size of the head as it was received, including its blank line


class ResponseParser:
    def __init__(self, limit: int, removed: Collection[bytes] = (), added: bytes = b"") -> None:
        """Each head loses the headers named in `removed`, in lower case, and gains `added`."""
        self.limit, self._added = limit, added
        self._dropped = HOP_BY_HOP.union(removed)
        self._match_usual, self._usual_size = _usual(self._dropped).match, limit // 2
        # By header name, in the letter case that the backend used.
        self._actions: dict[bytes, int] = {}
        self._status_lines: dict[bytes, tuple[int, bool, bytes]] = {}

    def parse(self, data: bytes, to_head: bool, searched: int = 0) -> Response | None:
        """The response that `data` begins with, or None if its head is incomplete.

        `to_head` says that the request was a HEAD. The first `searched` bytes are known not to
        contain the end of the head.
        """
        # Fast path: one regular expression parses a typical response faster than a loop over its
        # lines.
        if not (to_head or searched) and (usual := self._match_usual(data, 0, self._usual_size)):
            before, status, early, after, late = usual.groups(b"")
            head = before + after + self._added
            if (not early) != (not late) and 0 not in head and head.count(_LF) == head.count(_CR):
                return Response(int(status), head, int(early or late), True, b"", usual.end())
        return self.parse_lines(data, to_head, searched)

    def parse_lines(self, data: bytes, to_head: bool, searched: int = 0) -> Response | None:
        """Like `parse`, but without the fast path. This handles any response."""
        start = len(data) - len(data.lstrip(b"\r\n")) if data < b" " else 0
        blank = find_blank_line(data, max(start, searched - 2) if searched else start)
        if blank is None:
            if not b"HTTP/".startswith(data[start : start + 5]):
                raise Malformed("the response is not HTTP")
            if len(data) > self.limit:
                raise Malformed("the head is too large")
            return None
        end, size = blank.span()
        if size > self.limit // 2 and (
            size > self.limit or syntax.has_long_line(data[:size], self.limit)
        ):
            raise Malformed("the head or one header is too large")
        first, *lines = split_lines(data[start : end + 1])
        status, modern, first = self._status_lines.get(first) or self._status_line(first)

        actions, kept = self._actions, [first]
        length, options, upgrade = UNTIL_CLOSE, b"", b""
        codings: list[bytes] = []
        for line in lines:
            name, colon, value = line.partition(b":")
            action = (colon and actions.get(name)) or self._action(line)
            if action == _PASS:
                kept.append(line)
            elif action == _LENGTH:
                length = _add_length(line, length, kept)
            elif action == _OPTIONS:
                options += b"," + value
            elif action == _CODING:
                codings += syntax.members(value.lower()) or [b""]
            elif action == _UPGRADE:
                upgrade += b"," + value

        reusable = modern or options == b", keep-alive"
        if options and options != b", keep-alive":
            named = set(syntax.members(options.lower()))
            reusable = b"close" not in named and (modern or b"keep-alive" in named)
            kept = _without(kept, named - _NEVER_OPTIONS)
        if to_head or status < 200 or status == 204 or status == 304:  # RFC 9112 6.3
            # A backend that declares a body where none is allowed may well send it, so its
            # connection is not reused.
            misframed = (status < 200 or status == 204) and bool(length > 0 or codings)
            if misframed or codings:
                kept = _without(kept, {b"content-length"})
            length, reusable = 0, reusable and not misframed
        elif codings:
            if length != UNTIL_CLOSE or not modern or codings != [b"chunked"]:
                raise Malformed("the transfer coding is not plain chunked")
            length = CHUNKED
        head = b"\r\n".join(kept) + self._added
        upgrade = upgrade and b", ".join(syntax.members(upgrade))
        return Response(status, head, length, reusable, upgrade, size)

    def _status_line(self, line: bytes) -> tuple[int, bool, bytes]:
        """The status, whether the version is 1.1 or later, and the line to send."""
        if not (match := _STATUS_LINE(line)):
            raise Malformed("the status line is malformed")
        parts = int(match[2]), match[1] > b"1.0", b"HTTP/1.1 %b %b" % (match[2], match[3] or b"")
        if len(self._status_lines) < _MOST_REMEMBERED and len(line) <= _LONGEST_REMEMBERED:
            self._status_lines[line] = parts
        return parts

    def _action(self, line: bytes) -> int:
        name = syntax.split_field(line)[0]
        action = _FRAMING.get(name.lower(), _DROP if name.lower() in self._dropped else _PASS)
        if len(self._actions) < _MOST_REMEMBERED and len(name) <= _LONGEST_REMEMBERED:
            self._actions[name] = action
        return action


def _usual(dropped: Collection[bytes]) -> re.Pattern[bytes]:
    """The pattern for `parse`'s fast path: a well-formed head that has a body, and no hop-by-hop
    header except the keep-alive ones.

    The groups are the text before the keep-alive headers, the status, a Content-Length in that
    text, the text after those headers, and a Content-Length in that. The texts may contain a bare
    LF or a NUL, which it is quicker to look for afterwards.
    """
    names = sorted({*dropped, *_FRAMING})
    initials = re.escape(bytes({initial for x in names for initial in x[:1] + x[:1].upper()}))
    special = rb"(?=[%b])(?i:%b):" % (initials, b"|".join(map(re.escape, names)))
    lines = rb"(?:\r\n(?!%b)%b:[^\r]*+)*" % (special, syntax.TOKEN)
    run = lines + rb"(?:\r\n(?i:content-length): (0|[1-9]\d{0,17})%b)?" % lines
    start = rb"HTTP/1\.1 (?![23]04)([2-9]\d\d) (?![ \t])[^\r]*+"
    alive = rb"(?:\r\n(?i:connection: keep-alive|keep-alive:[^\r\n\0]*+))+"
    return re.compile(rb"(%b%b)(?:%b(%b))?\r\n\r\n" % (start, run, alive, run))


def _add_length(line: bytes, known: int, kept: list[bytes]) -> int:
    """Content-Length may be repeated with the same value (RFC 9110 8.6). It is passed on only
    once."""
    name, value = syntax.split_field(line)
    length, *others = (syntax.content_length(each.strip(b" \t")) for each in value.split(b","))
    if known not in (UNTIL_CLOSE, length) or any(each != length for each in others):
        raise Malformed("it has two lengths")
    if known == UNTIL_CLOSE:
        kept.append(line if value == b"%d" % length else b"%b: %d" % (name, length))
    return length


def _without(lines: list[bytes], names: set[bytes]) -> list[bytes]:
    if not names:
        return lines
    return lines[:1] + [x for x in lines[1:] if x.partition(b":")[0].lower() not in names]

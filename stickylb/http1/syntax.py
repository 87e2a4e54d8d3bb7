"""What the heads of requests and of responses have in common."""

import re

# In place of a body's length:
CHUNKED = -1
UNTIL_CLOSE = -2

HOP_BY_HOP = frozenset(  # RFC 9110 7.6.1
    {
        b"connection",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"transfer-encoding",
        b"upgrade",
    }
)

Field = tuple[bytes, bytes]

# A bare LF ends a line too (RFC 9112 2.2).
find_blank_line = re.compile(rb"\n\r?\n").search
TOKEN = rb"[!#$%&'*+.^_`|~0-9A-Za-z-]++"
is_token = re.compile(TOKEN).fullmatch
_find_bare_cr = re.compile(rb"\r[^\n]").search
# The most digits in a Content-Length, so that it fits any parser's signed 64-bit integer.
_LONGEST_LENGTH = 18
# After an upgrade to HTTP/2, the client's requests would reach the backend without passing our
# rules.
_NEVER_UPGRADED_TO = (b"h2c", b"h2")


class Malformed(Exception):
    def __init__(self, reason: str, status: int = 400) -> None:
        """`reason` is our own text, and never quotes the message. `status` is the answer to send if
        the message is a request."""
        super().__init__(reason)
        self.reason, self.status = reason, status


def split_lines(text: bytes) -> list[bytes]:
    """The lines of `text`, which ends with a line's end."""
    if 0 in text or _find_bare_cr(text):
        raise Malformed("a header has a NUL or a bare carriage return")
    return text.splitlines()


def split_field(line: bytes) -> Field:
    name, colon, value = line.partition(b":")
    if line.startswith((b" ", b"\t")):
        raise Malformed("a header is folded over lines")  # RFC 9112 5.2
    if not (colon and is_token(name)):
        raise Malformed("a header's name is malformed")
    return name, value.strip(b" \t")


def has_long_line(head: bytes, limit: int) -> bool:
    """Whether any line is longer than half of `limit`, not counting a colon and a space."""
    return max(map(len, head.splitlines())) - len(b": ") > limit // 2


def members(value: bytes) -> list[bytes]:
    """The members of a comma-separated list (RFC 9110 5.6.1)."""
    return [member for each in value.split(b",") if (member := each.strip(b" \t"))]


def content_length(value: bytes) -> int:
    digits = value.lstrip(b"0")
    if not value.isdigit() or len(digits) > _LONGEST_LENGTH:
        raise Malformed("the Content-Length is malformed")
    return int(digits or 0)


def upgrades(value: bytes) -> bytes:
    """The protocols in an Upgrade header that a tunnel may carry."""
    offers = members(value)
    return b", ".join(x for x in offers if x.lower().partition(b"/")[0] not in _NEVER_UPGRADED_TO)

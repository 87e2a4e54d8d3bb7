"""How a backend could interpret a path, so that no spelling gets round a route's `allow`.

Servers differ in what they decode, fold and drop, and in which order. So no one server is imitated:
a path is normalised as far as any of them might. Where the result would depend on the order, as it
does with `..`, the path matches any path that can be made from its segments.
"""

import re
from binascii import unhexlify
from typing import NamedTuple
from unicodedata import normalize

_MOST_DECODINGS = 4  # a chain of proxies may each decode once
is_plain = re.compile(r"(?:/[\w~-]++(?:\.[\w~-]++)*+)*+/?", re.ASCII).fullmatch
_ESCAPES = re.compile(rb"(?:%[0-9A-Fa-f]{2})+")
# A path parameter, or what a server takes for the path's end once it has decoded it.
_TAIL = re.compile(r"[;?#\0][^/]*")
_IGNORED = re.compile(r"[\x01-\x1f\x7f\ufeff]")  # as URL parsers do with a tab


class Reading(NamedTuple):
    segments: tuple[str, ...] | None  # None if it could be read as any path
    in_order: bool = True  # if not, a server may drop any of the segments


def read(path: str) -> Reading:
    if is_plain(path):
        return Reading(tuple(path.lower().replace("/", " ").split()))
    if (text := _decoded(path)) is None:
        return Reading(None, False)
    whole = [each.strip() for each in _TAIL.sub("", text).split("/")]
    segments = [each.rstrip(". ") for each in whole]  # as Windows does
    climbs = ".." in whole
    # To a server that reads it as a URL, what follows two slashes is a host (RFC 3986 4.2).
    names_a_host = len(segments) > 2 and not segments[1]
    # A server that drops parameters before it decodes also drops any encoded slash inside one.
    hides_a_slash = ";" in text and text.count("/") != path.count("/")
    return Reading(tuple(filter(None, segments)), not (climbs or names_a_host or hides_a_slash))


def _decoded(path: str) -> str | None:
    """In lower case, and with plain slashes. None if it is encoded too many times over."""
    data = path.encode("utf-8", "surrogateescape")
    for _ in range(_MOST_DECODINGS + 1):
        data, found = _ESCAPES.subn(lambda run: unhexlify(run[0].replace(b"%", b"")), data)
        if not found:
            break
    else:
        return None
    text = data.decode(errors="ignore")
    # Normalise each character alone, as a long run of accents would take quadratic time.
    if not text.isascii():
        text = text.translate({ord(each): normalize("NFKD", each) for each in set(text)})
    return _IGNORED.sub("", text.upper().casefold()).replace("\\", "/")

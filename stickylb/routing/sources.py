"""Finding a session's key in the text of a cookie or of a path."""

import re
from collections.abc import Iterable, Sequence
from urllib.parse import unquote

MOST_COOKIES = 4  # of one name in one message; a browser may have one for each path and domain
PATH_KEY = "{key}"


def unquoted(value: str) -> str:
    """Clients differ in whether they send back the quotes round a cookie's value."""
    value = value.strip(" \t")
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] == '"' else value


class CookieSource:
    def __init__(self, name: str) -> None:
        self._find = re.compile(rf"(?:^|;)[ \t]*{re.escape(name)}[ \t]*=([^;]*)").findall

    def values(self, headers: Iterable[str]) -> list[str]:
        """From the Cookie headers, in the client's order, which is the longest path first."""
        values = (unquoted(value) for header in headers for value in self._find(header))
        return [value for value in values if value][:MOST_COOKIES]


def path_segments(template: str) -> tuple[str | None, ...]:
    """The segments of a template such as /rooms/{key}, decoded, with None for the key."""
    return tuple(None if each == PATH_KEY else unquote(each) for each in template.split("/"))


def key_in_path(template: Sequence[str | None], target: str) -> str | None:
    """The key in a target whose first segments match the template, or else None.

    Segments are percent-decoded, as clients differ in what they encode.
    """
    count, at = len(template), template.index(None)
    sent = target.partition("?")[0].split("/", count)[:count]
    segments: list[str | None] = [unquote(each, errors="surrogateescape") for each in sent]
    if len(segments) < count:
        return None
    key, segments[at] = segments[at], None
    return key if key and segments == list(template) else None

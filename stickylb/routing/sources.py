"""Finding a session's key in the text of a cookie or of a path."""

import re
from collections.abc import Iterable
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


class PathSource:
    """A template such as /rooms/{key}. It matches the first segments of a path, each whole."""

    def __init__(self, template: str) -> None:
        self._segments = [unquote(segment) for segment in template.split("/")]
        self._key = self._segments.index(PATH_KEY)

    def value(self, target: str) -> str | None:
        """Segments are percent-decoded, as clients differ in what they encode."""
        count = len(self._segments)
        sent = target.partition("?")[0].split("/", count)[:count]
        segments = [unquote(segment, errors="surrogateescape") for segment in sent]
        if len(segments) < count:
            return None
        key, segments[self._key] = segments[self._key], PATH_KEY
        return key if key and segments == self._segments else None

"""The key that a request carries, and the keys that a response issues or withdraws."""

import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import parse_qsl

from aiohttp.http import RawRequestMessage

from stickylb.proxy.request import authority_and_target
from stickylb.proxy.set_cookie import SetCookies, path_matches
from stickylb.routing.sources import MOST_COOKIES, CookieSource, PathSource

KeyReader = Callable[[RawRequestMessage], list[str]]


def reader(by: str) -> KeyReader | None:
    """What finds a request's keys. There are several only if several cookies have one name."""
    kind, _, name = by.partition(":")
    if not name:
        return None
    if kind == "header":
        return lambda request: _present(request.headers.get(name))
    if kind == "query":
        return lambda request: _present(_parameter(request.path, name))
    if kind == "cookie":
        cookies = CookieSource(name)
        return lambda request: cookies.values(request.headers.getall("Cookie", ()))
    path = PathSource(name)
    return lambda request: _present(path.value(authority_and_target(request)[1]))


def _present(value: str | None) -> list[str]:
    return [value] if value else []


def _parameter(target: str, name: str) -> str | None:
    pairs = parse_qsl(target.partition("?")[2], errors="surrogateescape")
    return next((value for its_name, value in pairs if its_name == name), None)


class Issued(NamedTuple):
    keys: list[str]
    ended: bool = False  # the session that the request named is over


class HeaderIssues:
    def __init__(self, name: str) -> None:
        self._find = re.compile(rb"\r\n(?i:%b):([^\r]*)" % re.escape(name.encode())).search
        # In MCP's Streamable HTTP transport a DELETE ends the session. Elsewhere it deletes
        # something else.
        self._delete_ends = name == "mcp-session-id"

    def read(self, request: RawRequestMessage, status: int, head: bytes) -> Issued:
        if self._delete_ends and request.method == "DELETE" and 200 <= status < 300:
            return Issued([], ended=True)
        found = self._find(head)
        return Issued(_present(found and found[1].strip().decode("utf-8", "surrogateescape")))


class CookieIssues:
    def __init__(self, name: str) -> None:
        self._cookies = SetCookies(name)

    def read(self, request: RawRequestMessage, status: int, head: bytes) -> Issued:
        cookies = self._cookies.of(head)
        if not cookies or (live := [each.value for each in cookies if not each.deletes]):
            return Issued(live[:MOST_COOKIES] if cookies else [])
        # A deletion for another path is of another cookie, which this request did not carry.
        return Issued([], any(not c.path or path_matches(c.path, request) for c in cookies))


def issues(by: str) -> HeaderIssues | CookieIssues | None:
    """What reads a response, for the kinds of key that a backend can issue."""
    kind, _, name = by.partition(":")
    if kind == "header":
        return HeaderIssues(name)
    return CookieIssues(name) if kind == "cookie" and name else None

"""The key that a request carries, and the keys that a response issues or withdraws."""

import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import parse_qsl

from stickylb.http1.request import Request
from stickylb.http1.response import Response
from stickylb.ipc.snapshot import KeySource
from stickylb.proxy.sticky.set_cookie import SetCookies, path_matches
from stickylb.routing.sources import MOST_COOKIES, CookieSource, key_in_path

_MOST_SCOPES = 1024
# Until this worker has seen the cookie issued, assume that it has no Domain, and Path=/.
_USUAL_SCOPE = {hash(("", "/"))}
KeyReader = Callable[[Request], list[str]]


def reader(source: KeySource | None) -> KeyReader | None:
    """A function that finds a request's keys. A request has several only if several of its cookies
    have the same name."""
    if source is None:
        return None
    name = source.name
    if source.kind == "header":
        return lambda request: _present(request.header(name))
    if source.kind == "query" and source.verbatim:
        # As nginx reads $arg_NAME: the first parameter of this name that has an equals sign, even
        # if its value is empty.
        find = re.compile(rf"[^?#]*+\?(?:[^&#]*+&)*?{re.escape(name)}=([^&#]*)", re.I | re.A).match
        return lambda request: _present(found[1] if (found := find(request.target)) else None)
    if source.kind == "query":
        return lambda request: _present(_parameter(request.target, name))
    if source.kind == "cookie":
        cookies = CookieSource(name)
        return lambda request: cookies.values(request.headers("Cookie"))
    return lambda request: _present(key_in_path(source.segments, request.target))


def _present(value: str | None) -> list[str]:
    return [value] if value else []


def _parameter(target: str, name: str) -> str | None:
    pairs = parse_qsl(target.partition("?")[2], errors="surrogateescape")
    return next((value for its_name, value in pairs if its_name == name), None)


class Issued(NamedTuple):
    keys: list[str]
    ended: bool = False  # the session that the request named is over


class HeaderIssues:
    def __init__(self, name: str, ends_on_delete: bool) -> None:
        self._find = re.compile(rb"\r\n(?i:%b):([^\r]*)" % re.escape(name.encode())).search
        self._ends_on_delete = ends_on_delete

    def read(self, request: Request, response: Response) -> Issued:
        if self._ends_on_delete and request.method == "DELETE" and 200 <= response.status < 300:
            return Issued([], ended=True)
        found = self._find(response.head)
        key = found[1].strip(b" \t") if found else b""
        return Issued(_present(key.decode("utf-8", "surrogateescape")))


class CookieIssues:
    """Reads the cookie that a backend issues or deletes.

    Apps delete stray cookies of the same name, as after a change of path or domain. So a deletion
    ends a session only if we have seen the cookie issued for that scope.
    """

    def __init__(self, name: str) -> None:
        self._cookies = SetCookies(name)
        # Only hashes are kept, as a client chooses the length of a path.
        self._scopes: set[int] = set()

    def read(self, request: Request, response: Response) -> Issued:
        cookies = self._cookies.of(response.head)
        if live := [each for each in cookies if not each.deletes][:MOST_COOKIES]:
            if len(self._scopes) < _MOST_SCOPES:
                self._scopes.update(hash(each.scope(request)) for each in live)
            return Issued([each.value for each in live])
        known = self._scopes or _USUAL_SCOPE
        deleted = (each.scope(request) for each in cookies)
        return Issued([], any(hash(s) in known and path_matches(s[1], request) for s in deleted))


def issues(source: KeySource | None) -> HeaderIssues | CookieIssues | None:
    """The reader of the keys that responses issue. None if no backend can issue this kind of
    key."""
    if source is not None and source.kind == "header":
        return HeaderIssues(source.name, source.ends_on_delete)
    return CookieIssues(source.name) if source is not None and source.kind == "cookie" else None

"""Which pool a request is for, and where a redirecting listener sends it."""

import re
from collections.abc import Sequence

from aiohttp.http import RawRequestMessage

from stickylb.proxy.refusal import Refusal
from stickylb.proxy.request import authority_and_target
from stickylb.settings import DEFAULT_POOL, Listener, Route

_AUTHORITY = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9._-]+)(?::(\d*))?")
_ACME_CHALLENGE = re.compile(r"/\.well-known/acme-challenge/(?![^?]*(\.\.|%|\\))")


def pool_name(routes: Sequence[Route], request: RawRequestMessage) -> str:
    """The first route that matches wins. Paths match as they were sent, by whole segments."""
    authority, target = authority_and_target(request)
    match = _AUTHORITY.fullmatch(authority)
    host = match[1].lower().removesuffix(".") if match else ""
    path = target.partition("?")[0]
    for route in routes:
        if _matches_host(route.host, host) and _matches_path(route.path, path):
            return route.pool
    return DEFAULT_POOL


def _matches_host(pattern: str | None, host: str) -> bool:
    return pattern is None or pattern == host or (pattern[0] == "*" and host.endswith(pattern[1:]))


def _matches_path(prefix: str | None, path: str) -> bool:
    return prefix is None or path == prefix or path.startswith(prefix + "/")


def redirect_to_https(request: RawRequestMessage, listeners: Sequence[Listener]) -> None:
    """Raises the redirect, unless the request is a certificate authority's challenge."""
    authority, target = authority_and_target(request)
    if _ACME_CHALLENGE.match(target):
        return
    match = _AUTHORITY.fullmatch(authority)
    if match is None or not target.startswith("/"):
        raise Refusal(400, "this server needs HTTPS, and the request names no valid host")
    # A client that came to the default port is sent to the default port, which may well be
    # mapped to a different one of ours.
    ports = [listener.port for listener in listeners if listener.certificates]
    port = f":{ports[0]}" if ports and 443 not in ports and match[2] not in (None, "", "80") else ""
    location = f"\r\nLocation: https://{match[1]}{port}{target}".encode("utf-8", "surrogateescape")
    raise Refusal(308, "this server needs HTTPS", location)

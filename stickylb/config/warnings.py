"""Warnings about a file that loads: settings that work, but probably not as they were meant to."""

from collections.abc import Iterator
from itertools import combinations

from stickylb import address
from stickylb.config import policy_warnings, reach
from stickylb.settings import Cookie, Route, Settings


def about(settings: Settings) -> Iterator[str]:
    if settings.routes and not reach.has_http(settings.listeners):
        yield (
            "no request follows the routes, as every listener has `tcp`; "
            "add a listener without it, or remove the routes"
        )
    yield from _proxy_headers(settings)
    yield from _learning_apart(settings)
    yield from _without_effect(settings)
    yield from policy_warnings.about(settings)
    cookies = {
        name: pool.sticky.cookie
        for name, pool in settings.pools.items()
        if pool.sticky.by == "cookie"
    }
    for (one, first), (other, second) in combinations(cookies.items(), 2):
        if _identity(one, first) == _identity(other, second) and (
            first.domain or _share_a_host(settings.routes, one, other)
        ):
            yield (
                f"pools {one} and {other} both set the cookie {first.name_in(one)} for the path "
                f"{first.path}, so each overwrites the other's; give each its own "
                "sticky.cookie.name, or put POOL in the name"
            )
    serving = [each for each in settings.listeners if not each.redirect and not each.tcp]
    secure = {bool(each.certificates) for each in serving}
    for pool, cookie in cookies.items():
        name = cookie.name_in(pool)
        if name.lower().startswith("__host-") and (cookie.domain or cookie.path != "/"):
            yield (
                f"pool {pool}: clients reject a cookie named {name} that has a domain, or any path "
                "but /; remove sticky.cookie.domain and path, or begin the name with __Secure-"
            )
        if len(secure) == 2 and cookie.secure is None:
            yield (
                f"pool {pool}: a cookie that is set over HTTPS is not sent over HTTP, where "
                "clients are placed by their address instead; give the plain listener "
                "`redirect: https`, or set `sticky.cookie.secure: false`"
            )


def _proxy_headers(settings: Settings) -> Iterator[str]:
    listeners = settings.listeners
    http = reach.by_http(listeners, settings.routes) if reach.has_http(listeners) else set()
    for name, pool in settings.pools.items():
        expecting = [backend.name for backend in pool.backends if backend.send_proxy]
        expecting += [entry.dns for entry in pool.discoveries if entry.send_proxy]
        if not expecting:
            continue
        if name not in reach.by_tcp(listeners):
            yield (
                f"pool {name}: {expecting[0]} has send_proxy, but no tcp listener names the pool, "
                "so probes get a PROXY header and HTTP requests get none; remove send_proxy, or "
                f"give a listener `tcp: {name}`"
            )
        elif name in http:
            yield (
                f"pool {name}: {expecting[0]} has send_proxy, but HTTP requests reach the pool "
                "too, and get no PROXY header; give the tcp listener a pool of its own"
            )


def _without_effect(settings: Settings) -> Iterator[str]:
    tcp_only = reach.only_by_tcp(settings.listeners, settings.routes)
    for name, pool in settings.pools.items():
        capped = any(each.max_requests for each in pool.entries)
        if capped and name in tcp_only:
            yield (
                f"pool {name}: max_requests does not count TCP connections, and no request reaches "
                "the pool; remove it"
            )
        if all(each.backup for each in pool.entries):
            yield f"pool {name}: every backend is a backup, so none is held back; remove `backup`"
        if pool.health.port and any(address.parse(each.address).path for each in pool.backends):
            yield (
                f"pool {name}: a unix socket has no port, so health.port does not apply to it, and "
                "it is probed at its own address"
            )
    limits = settings.limits
    if limits.client_connections and limits.client_connections >= limits.connections:
        yield (
            "limits.client_connections is not below limits.connections, so one client can still "
            "take every connection; lower it"
        )


def _learning_apart(settings: Settings) -> Iterator[str]:
    learning = {name: pool for name, pool in settings.pools.items() if pool.sticky.learn}
    for (one, first), (other, second) in combinations(learning.items(), 2):
        servers = (
            {b.address for b in pool.backends} | {d.dns for d in pool.discoveries}
            for pool in (first, second)
        )
        if first.sticky.by == second.sticky.by and set.intersection(*servers):
            yield (
                f"pools {one} and {other} both learn {first.sticky.by} from the same backends, but "
                "a key that is issued in one is unknown in the other; if they serve one app, "
                "route both paths to one pool"
            )


def _identity(pool: str, cookie: Cookie) -> tuple[str, str, str]:
    return cookie.name_in(pool), cookie.path, (cookie.domain or "").removeprefix(".")


def _share_a_host(routes: tuple[Route, ...], one: str, other: str) -> bool:
    """A cookie with no domain stays with its host, so pools on different hosts do not meet."""
    named = {pool: [r for r in routes if r.pool == pool] for pool in (one, other)}
    for pool, rival in (one, other), (other, one):
        if not named[pool]:  # it is the default, and serves what no route takes
            return any(route.host is None or route.path for route in named[rival])
    return any(
        _overlap(first.host, second.host) and (first.path or second.path)
        for first in named[one]
        for second in named[other]
    )


def _overlap(one: str | None, other: str | None) -> bool:
    if one is None or other is None or one == other:
        return True
    pairs = (one, other), (other, one)
    return any(wide[0] == "*" and narrow.endswith(wide[1:]) for wide, narrow in pairs)

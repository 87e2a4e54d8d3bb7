"""Which routes cover another route, by matching every request that it matches."""

from collections.abc import Iterator
from itertools import product

from stickylb.settings import Route

Match = tuple[str, str]  # a host or *, and a path or nothing
EVERYTHING = "*", ""


def match_of(route: Route) -> Match:
    return route.host or "*", route.path or ""


def covering(route: Route) -> Iterator[Match]:
    """Each host and path that would match every request that this route does, including its own."""
    host, path = match_of(route)
    hosts = {"*", host, *("*" + host[at:] for at, each in enumerate(host) if each == ".")}
    return product(hosts, {path, *(path[:at] for at, each in enumerate(path) if each == "/")})

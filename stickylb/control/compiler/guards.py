"""From the routes that have `allow` to the guards that a worker checks every request against."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from stickylb.ipc.snapshot import Guard, Network
from stickylb.routing import readings
from stickylb.routing.clients import parse_network
from stickylb.routing.covering import covering, match_of
from stickylb.settings import Route


def networks(texts: Iterable[str]) -> tuple[Network, ...]:
    return tuple(Network(*parse_network(each)) for each in texts)


def compile_guards(routes: Sequence[Route]) -> Iterator[Guard]:
    stripping = {route.pool for route in routes if route.prefix}
    for route in routes:
        if route.allow:
            path = route.path or ""
            yield _guard(route, path, None)
            # Another route, with another prefix, may lead to the same path on the same backends.
            if route.pool in stripping and (rest := path.removeprefix(route.prefix)):
                yield _guard(route, rest, route.pool)


def _guard(route: Route, path: str, pool: str | None) -> Guard:
    host, segments = (route.host or "").removeprefix("*"), readings.read(path).segments or ()
    return Guard(str(route), host, segments, pool, networks(route.allow))


def exemptions(route: Route, guarded: Collection[str]) -> tuple[str, ...]:
    """A route that lies wholly inside a guarded one makes an exception to it.

    `guarded` has the names of all guards.
    """
    wider = (each for each in covering(route) if each != match_of(route))
    names = (str(Route("", None if host == "*" else host, path)) for host, path in wider)
    return tuple(sorted(name for name in names if name in guarded))

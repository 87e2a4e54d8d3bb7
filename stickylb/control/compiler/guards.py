"""The guards that keep an odd spelling from getting round a route's `allow`, or its rate."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from stickylb.ipc.snapshot import Guard, Network, Policy, RateGuard
from stickylb.routing import readings
from stickylb.routing.clients import parse_network
from stickylb.routing.covering import EVERYTHING, Match, covering, match_of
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
    return Guard(str(route), host_key(route), _segments(path), pool, networks(route.allow or ()))


def compile_rate_guards(
    routes: Sequence[tuple[Route, int]], policies: Sequence[Policy]
) -> Iterator[RateGuard]:
    """Each route comes with the number of its policy."""
    scopes = {(route.pool, policies[number].rate_scope) for route, number in routes}
    budgets = Counter(pool for pool, _ in scopes)
    for route, number in routes:
        if budgets[route.pool] > 1 and policies[number].client_rate:
            path = route.path or ""
            yield RateGuard(host_key(route), path, _segments(path), route.pool, number)


def host_key(route: Route) -> str:
    """Its host, as the index of routes has it."""
    return (route.host or "").removeprefix("*")


def _segments(path: str) -> tuple[str, ...]:
    return readings.read(path).segments or ()


def exemptions(route: Route, stating: Mapping[Match, Route]) -> tuple[str, ...]:
    """The guards that do not apply to a route. `stating` has the routes that state an `allow`.

    Each of those overrules the ones that it lies within. And a route that matches everything guards
    only what is left to it.
    """
    ruling = (stating[each] for each in covering(route) if each in stating)
    overruled = {wider for each in ruling for wider in covering(each) if wider != match_of(each)}
    overruled |= {EVERYTHING} - {match_of(route)}
    return tuple(sorted(str(stating[each]) for each in overruled if each in stating))

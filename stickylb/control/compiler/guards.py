"""The guards that keep an odd spelling from getting round a route's `allow`, or its rate."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from stickylb.ipc.snapshot import Exemptions, Guard, Network, Policy, RateGuard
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
            yield _guard(route, route.path or "", None)
            # The same path on the same backends may be reached by another route with another
            # prefix. And a backend that knows its prefix accepts the path with or without it.
            if route.pool in stripping and route.stripped_path:
                for path in dict.fromkeys((route.stripped_path, route.path or "")):
                    yield _guard(route, path, route.pool)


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
    """The route's host, as the index of routes spells it."""
    return (route.host or "").removeprefix("*")


def _segments(path: str) -> tuple[str, ...]:
    return readings.read(path).segments or ()


class Exempting:
    """Works out which guards a route's requests are exempt from.

    A route with its own `allow` is exempt from the guards of the wider routes that cover it. The
    `allow` of a route that matches everything guards only the requests that no other route takes.
    """

    def __init__(self, routes: Sequence[Route]) -> None:
        self._routes = {match_of(each): each for each in reversed(routes)}
        self._stating = {match_of(each): each for each in routes if each.states_allow}

    def of(self, route: Route) -> Exemptions:
        if not self._stating:
            return Exemptions((), (), 0)
        around = (self._routes[each] for each in covering(route) if each in self._routes)
        # However oddly a path is spelled, it stays within a route that has no path.
        whole = [each for each in around if each.pool == route.pool and not each.path]
        always = {match for each in whole for match in self._overruled(each)}
        if EVERYTHING in self._stating and self._stating[EVERYTHING].pool != route.pool:
            always.add(EVERYTHING)
        alike = (r for r in self._ruling(route) if (r.pool, r.prefix) == (route.pool, route.prefix))
        depth = max((len(_segments(each.stripped_path)) for each in alike), default=0)
        return Exemptions(self._names(always), self._names(self._overruled(route)), depth)

    def _ruling(self, route: Route) -> list[Route]:
        return [self._stating[each] for each in covering(route) if each in self._stating]

    def _overruled(self, route: Route) -> set[Match]:
        ruling = self._ruling(route)
        wider = {match for each in ruling for match in covering(each) if match != match_of(each)}
        return wider | {EVERYTHING} - {match_of(route)}

    def _names(self, matches: set[Match]) -> tuple[str, ...]:
        return tuple(sorted(str(self._stating[each]) for each in matches if each in self._stating))

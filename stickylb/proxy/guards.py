"""Finding each `allow` and each rate that a request could come under, whichever route it takes."""

from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from stickylb.ipc.snapshot import Policy, Route, Setup
from stickylb.proxy import hosts
from stickylb.routing import readings
from stickylb.routing.clients import Networks

_T = TypeVar("_T")
_Segments = tuple[str, ...]
# The hosts in the index of routes that a request's host matches. None if the host is malformed, and
# so could be read as any.
_Patterns = Sequence[str] | None


class Allow(NamedTuple):
    name: str
    depth: int
    networks: Networks


class _Index(Generic[_T]):
    """Guards by pool, then by host, then by the segments of their paths."""

    def __init__(self) -> None:
        self._tables: dict[str | None, dict[str, dict[_Segments, list[_T]]]] = {}
        self._depth, self.last_segments = 0, set[str]()

    def add(self, pool: str | None, host: str, segments: _Segments, guard: _T) -> None:
        table = self._tables.setdefault(pool, {}).setdefault(host, {})
        table.setdefault(segments, []).append(guard)
        self._depth = max(self._depth, len(segments))
        self.last_segments.update(segments[-1:])

    def over(
        self, pool: str | None, patterns: _Patterns, segments: _Segments | None, in_order: bool
    ) -> Iterator[_T]:
        by_host = self._tables.get(pool, {})
        tables = by_host.values() if patterns is None else filter(None, map(by_host.get, patterns))
        for table in tables:
            if segments is not None and in_order:
                for count in range(min(self._depth, len(segments)) + 1):
                    yield from table.get(segments[:count], ())
                continue
            present = set(segments or ())
            for prefix, guards in table.items():
                if segments is None or present.issuperset(prefix):
                    yield from guards


class Applying(NamedTuple):
    allows: list[Allow]
    # The policies of the routes that the request misses only by its spelling, one for each rate
    # scope.
    rates: list[Policy]


class Guards:
    def __init__(self, setup: Setup) -> None:
        self._allows, self._rates = _Index[Allow](), _Index[tuple[str, Policy]]()
        for guard in setup.guards:
            networks = Networks((network.address, network.length) for network in guard.allow)
            compiled = Allow(guard.name, len(guard.segments), networks)
            self._allows.add(guard.pool, guard.host, guard.segments, compiled)
        for rate in setup.rate_guards:
            entry = f"{rate.path}/", setup.policies[rate.policy]
            self._rates.add(rate.pool, rate.host, rate.segments, entry)
        self._last_segments = self._allows.last_segments | self._rates.last_segments
        self._usual: dict[tuple[str, str], Applying] = {}  # by route and host

    def applying(self, route: Route, host: str, path: str) -> Applying:
        # Most paths are plain, and contain no guard's last segment. The same guards apply to all
        # such paths, so the result is cached.
        is_usual = readings.is_plain(path) and self._last_segments.isdisjoint(
            path.lower().split("/")
        )
        if is_usual and (known := self._usual.get((route.name, host))):
            return known
        found = self._find(route, hosts.patterns(host), path)
        if is_usual and len(host) <= hosts.LONGEST:
            if len(self._usual) >= hosts.MOST_REMEMBERED:
                self._usual.clear()
            self._usual[route.name, host] = found
        return found

    def _find(self, route: Route, patterns: _Patterns, path: str) -> Applying:
        prefix = readings.read(route.prefix).segments or ()
        sent, in_order = readings.read(path[len(route.prefix) :])
        asked = None if sent is None else prefix + sent
        exemptions, over = route.exemptions, self._allows.over
        exempt = (*exemptions.always, *exemptions.in_order) if in_order else exemptions.always
        allows = [each for each in over(None, patterns, asked, in_order) if each.name not in exempt]
        of_pool = over(route.pool, patterns, sent, in_order)
        allows += (each for each in of_pool if each.depth > exemptions.depth or not in_order)
        if prefix and sent and sent[: len(prefix)] == prefix:
            # The stripped path may begin with the prefix again, which the backend may strip too.
            allows += over(route.pool, patterns, sent[len(prefix) :], in_order)
        # Skip the routes that match the path as it is spelled, because routing has already chosen
        # among those.
        spelled = f"{path}/" if in_order and patterns is not None else ""
        rates = self._rates.over(route.pool, patterns, asked, in_order)
        missed = {
            its.rate_scope: its for its_path, its in rates if not spelled.startswith(its_path)
        }
        return Applying(allows, list(missed.values()))

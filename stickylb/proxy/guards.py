"""Finding each `allow` and each rate that a request could come under, whichever route it takes."""

from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from stickylb.ipc.snapshot import Policy, Route, Setup
from stickylb.routing import readings
from stickylb.routing.clients import Networks

_T = TypeVar("_T")
_Segments = tuple[str, ...]
# The hosts in the index of routes that a request's host matches, or None if it could be any.
Hosts = Sequence[str] | None


class _Allow(NamedTuple):
    name: str
    depth: int
    allow: Networks


class _Index(Generic[_T]):
    """Guards by pool, then by host, then by the segments of their paths."""

    def __init__(self) -> None:
        self._tables: dict[str | None, dict[str, dict[_Segments, list[_T]]]] = {}
        self._depth = 0

    def add(self, pool: str | None, host: str, segments: _Segments, guard: _T) -> None:
        table = self._tables.setdefault(pool, {}).setdefault(host, {})
        table.setdefault(segments, []).append(guard)
        self._depth = max(self._depth, len(segments))

    def over(
        self, pool: str | None, hosts: Hosts, segments: _Segments | None, in_order: bool
    ) -> Iterator[_T]:
        by_host = self._tables.get(pool, {})
        for table in by_host.values() if hosts is None else filter(None, map(by_host.get, hosts)):
            if segments is not None and in_order:
                for count in range(min(self._depth, len(segments)) + 1):
                    yield from table.get(segments[:count], ())
                continue
            present = set(segments or ())
            for prefix, guards in table.items():
                if segments is None or present.issuperset(prefix):
                    yield from guards


class Guards:
    def __init__(self, setup: Setup) -> None:
        self._allows, self._rates = _Index[_Allow](), _Index[tuple[str, Policy]]()
        for guard in setup.guards:
            allow = Networks((network.address, network.length) for network in guard.allow)
            compiled = _Allow(guard.name, len(guard.segments), allow)
            self._allows.add(guard.pool, guard.host, guard.segments, compiled)
        for rate in setup.rate_guards:
            entry = f"{rate.path}/", setup.policies[rate.policy]
            self._rates.add(rate.pool, rate.host, rate.segments, entry)

    def judge(
        self, address: bytes, route: Route, hosts: Hosts, path: str
    ) -> tuple[str | None, list[Policy]]:
        """The name of a guard that does not let this client in, if there is one, and the policies
        of the routes with a rate that the request misses only by its spelling."""
        prefix = readings.read(route.prefix).segments or ()
        sent, in_order = readings.read(path[len(route.prefix) :])
        asked = None if sent is None else prefix + sent
        exemptions = route.exemptions
        exempt = (*exemptions.always, *exemptions.in_order) if in_order else exemptions.always
        guards = [
            g for g in self._allows.over(None, hosts, asked, in_order) if g.name not in exempt
        ]
        of_pool = self._allows.over(route.pool, hosts, sent, in_order)
        guards += (g for g in of_pool if g.depth > exemptions.depth or not in_order)
        if prefix and sent and sent[: len(prefix)] == prefix:  # which a backend may strip again
            guards += self._allows.over(route.pool, hosts, sent[len(prefix) :], in_order)
        if refusing := next((each for each in guards if address not in each.allow), None):
            return refusing.name, []
        # Among the routes that match it as it is spelled, the first has rightly won.
        spelled = f"{path}/" if in_order and hosts is not None else ""
        rates = self._rates.over(route.pool, hosts, asked, in_order)
        return None, [policy for its_path, policy in rates if not spelled.startswith(its_path)]

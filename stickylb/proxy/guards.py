"""Finding each `allow` and each rate that a request could come under, whichever route it takes."""

from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

from stickylb.ipc.snapshot import Policy, Route, Setup
from stickylb.routing import readings
from stickylb.routing.clients import Networks

_T = TypeVar("_T")
_Segments = tuple[str, ...]
# The hosts in the index of routes that a request's host matches, or None if it could be any.
Hosts = Sequence[str] | None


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
        self._allows, self._rates = _Index[tuple[str, Networks]](), _Index[tuple[str, Policy]]()
        for guard in setup.guards:
            allow = Networks((network.address, network.length) for network in guard.allow)
            self._allows.add(guard.pool, guard.host, guard.segments, (guard.name, allow))
        for rate in setup.rate_guards:
            entry = f"{rate.path}/", setup.policies[rate.policy]
            self._rates.add(rate.pool, rate.host, rate.segments, entry)

    def judge(
        self, address: bytes, route: Route, hosts: Hosts, path: str
    ) -> tuple[str | None, list[Policy]]:
        """The name of a guard that does not let this client in, if there is one, and the policies
        of the routes with a rate that the request misses only by its spelling."""
        asked = sent = readings.read(path)
        if route.prefix:
            sent = readings.read(path[len(route.prefix) :])
        # Only a path that stays under its route's own can have that route's exceptions.
        in_order = asked.in_order and sent.in_order
        exempt = route.exempt_from if in_order else ()
        for pool, segments in (None, asked.segments), (route.pool, sent.segments):
            for name, allow in self._allows.over(pool, hosts, segments, in_order):
                if name not in exempt and address not in allow:
                    return name, []
        # Among the routes that match it as it is spelled, the first has rightly won.
        spelled = f"{path}/" if in_order and hosts is not None else ""
        rates = self._rates.over(route.pool, hosts, asked.segments, in_order)
        return None, [policy for prefix, policy in rates if not spelled.startswith(prefix)]

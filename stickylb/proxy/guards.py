"""`allow`: finding each guard that a request could come under, whichever route it takes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stickylb.ipc import snapshot
from stickylb.routing import readings
from stickylb.routing.clients import Networks


class _Guard(NamedTuple):
    name: str
    allow: Networks


_ByPath = dict[tuple[str, ...], list[_Guard]]


class Guards:
    def __init__(self, guards: Sequence[snapshot.Guard]) -> None:
        self._tables: dict[str | None, dict[str, _ByPath]] = {}  # by pool, and then by host
        self._depth = max(len(each.segments) for each in guards)
        for each in guards:
            table = self._tables.setdefault(each.pool, {}).setdefault(each.host, {})
            allow = Networks((network.address, network.length) for network in each.allow)
            table.setdefault(each.segments, []).append(_Guard(each.name, allow))

    def refusing(
        self, address: bytes, route: snapshot.Route, hosts: Sequence[str] | None, path: str
    ) -> str | None:
        """The name of a guard that does not let this client in.

        `hosts` are the patterns that the request's host matches, or None if it could be any.
        """
        asked = sent = readings.read(path)
        if route.prefix:
            sent = readings.read(path[len(route.prefix) :])
        # Only a path that stays under its route's own can have that route's exceptions.
        in_order = asked.in_order and sent.in_order
        exempt = route.exempt_from if in_order else ()
        for pool, segments in (None, asked.segments), (route.pool, sent.segments):
            if by_host := self._tables.get(pool):
                for table in by_host.values() if hosts is None else map(by_host.get, hosts):
                    for guard in self._over(table, segments, in_order) if table else ():
                        if guard.name not in exempt and address not in guard.allow:
                            return guard.name
        return None

    def _over(
        self, table: _ByPath, segments: tuple[str, ...] | None, in_order: bool
    ) -> Iterator[_Guard]:
        if segments is not None and in_order:
            for count in range(min(self._depth, len(segments)) + 1):
                yield from table.get(segments[:count], ())
            return
        present = set(segments or ())
        for prefix, guards in table.items():
            if segments is None or present.issuperset(prefix):
                yield from guards

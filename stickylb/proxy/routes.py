"""Routes: finding a request's route in the index that control has compiled, and the live state of
each route."""

from collections.abc import Mapping
from functools import cache, partial

from stickylb.http1.response import ResponseParser
from stickylb.ipc import snapshot
from stickylb.ipc.counters import Row
from stickylb.ipc.snapshot import HeaderEdits, Setup
from stickylb.proxy import hosts
from stickylb.proxy.guards import Guards
from stickylb.proxy.http.forwarding import Forwarder
from stickylb.proxy.pool import LivePool
from stickylb.routing.clients import Networks

# For one host: its first route that takes any path, and the tables that have path prefixes.
_OfHost = tuple[int, list[dict[str, int]]]


class Route:
    """A pool, and how its requests are treated."""

    __slots__ = (
        "first_look", "forwarder", "guards", "idle_timeout", "page", "parser", "policy", "pool",
        "rewrites", "row", "screens", "spec",
    )  # fmt: skip

    def __init__(
        self,
        spec: snapshot.Route,
        setup: Setup,
        forwarder: Forwarder,
        parser: ResponseParser,
        guards: Guards | None,
        row: Row,
    ) -> None:
        self.spec, self.forwarder, self.parser, self.guards = spec, forwarder, parser, guards
        self.policy = policy = setup.policies[spec.policy]
        self.pool: LivePool | None = None
        self.row = row  # counts the requests that have no pool
        self.idle_timeout = setup.idle_timeout
        self.page = setup.page_of(policy)
        # How long a backend may be silent before we first check for a timeout or a vanished host.
        self.first_look = min(policy.response_timeout, policy.acknowledgement_timeout)
        # Whether the route's requests need screening and rewriting at all.
        self.screens = bool(policy.client_rate or guards or policy.maintenance or spec.prefix)
        computes = policy.request_headers.computed or policy.response_headers.computed
        self.rewrites = bool(computes or spec.prefix or policy.request_id)


def _parser(head_limit: int, edits: HeaderEdits) -> ResponseParser:
    added = b"".join(b"\r\n%b: %b" % field for field in edits.add)
    return ResponseParser(head_limit, edits.remove, added)


class Routes:
    """A lookup takes a step for each segment of the longest prefix, however many routes exist."""

    def __init__(self, setup: Setup, trusted: Networks, row: Row) -> None:
        guards = Guards(setup) if setup.guards or setup.rate_guards else None
        # Forwarders and parsers cache what they have seen, so routes share them where they can.
        forwarder = cache(partial(Forwarder, trusted=trusted))
        parser = cache(partial(_parser, setup.head_limit))
        self.numbered = []
        for spec in setup.routes:
            policy = setup.policies[spec.policy]
            heads = (
                forwarder(policy.claims, policy.request_headers),
                parser(policy.response_headers),
            )
            self.numbered.append(Route(spec, setup, *heads, guards, row))
        self._index, self._depth = setup.index, setup.depth
        self._by_host: dict[str, _OfHost] = {}
        # The route of every request, if neither host nor path can make a difference.
        matter = setup.depth or len(setup.index) > 1
        self.only = None if matter else self.numbered[setup.index[""][""]]

    def bind(self, pools: Mapping[str, LivePool]) -> None:
        for route in self.numbered:
            route.pool = pools.get(route.spec.pool)

    def find(self, authority: str, target: str) -> Route:
        """Find a request's route. Paths match as they were sent, by whole segments. Some route
        always matches."""
        best, tables = self._by_host.get(authority) or self._look_up_host(authority)
        path, end, left = target.partition("?")[0], 0, self._depth
        while tables and left and end >= 0:
            end, left = path.find("/", end + 1), left - 1
            prefix = path if end < 0 else path[:end]
            for table in tables:
                if prefix in table:
                    best = min(best, table[prefix])
        return self.numbered[best]

    def _look_up_host(self, authority: str) -> _OfHost:
        patterns = set(hosts.patterns(authority) or [""])
        tables = [self._index[pattern] for pattern in patterns if pattern in self._index]
        best = min(table[""] for table in tables if "" in table)
        found = best, [table for table in tables if len(table) > ("" in table)]
        if len(authority) <= hosts.LONGEST:
            if len(self._by_host) >= hosts.MOST_REMEMBERED:
                self._by_host.clear()
            self._by_host[authority] = found
        return found

"""Routes: finding a request's in the index that control has compiled, and what it brings."""

from collections.abc import Mapping

from stickylb.http1.request import AUTHORITY
from stickylb.http1.response import ResponseParser
from stickylb.ipc.counters import Row
from stickylb.ipc.snapshot import Policy, Setup
from stickylb.proxy.http.forwarding import Forwarder
from stickylb.proxy.pool import LivePool
from stickylb.routing.clients import Networks

_MOST_HOSTS_REMEMBERED = 8192
_LONGEST_HOST = 260  # with a port
# For one host: its first route that takes any path, and the tables that have path prefixes.
_OfHost = tuple[int, list[dict[str, int]]]


class Route:
    """A pool, and how its requests are treated."""

    __slots__ = ("first_look", "forwarder", "idle_timeout", "parser", "policy", "pool", "row")

    def __init__(self, policy: Policy, setup: Setup, trusted: Networks, row: Row) -> None:
        self.policy, self.idle_timeout = policy, setup.idle_timeout
        self.pool: LivePool | None = None
        self.row = row  # counts what has no pool
        self.forwarder = Forwarder(policy, trusted)
        edits = policy.response_headers
        added = b"".join(b"\r\n%b: %b" % field for field in edits.add)
        self.parser = ResponseParser(setup.head_limit, edits.remove, added)
        # How long a backend may be silent before we look whether anything is wrong.
        self.first_look = min(policy.response_timeout, policy.acknowledgement_timeout)


class Routes:
    """A lookup takes a step for each segment of the longest prefix, however many routes exist."""

    def __init__(self, setup: Setup, trusted: Networks, row: Row) -> None:
        self._distinct = {
            each: Route(setup.policies[each.policy], setup, trusted, row)
            for each in set(setup.routes)
        }
        self.numbered = [self._distinct[each] for each in setup.routes]
        self._index, self._depth = setup.index, setup.depth
        self._by_host: dict[str, _OfHost] = {}
        # The route of every request, if neither host nor path can make a difference.
        matter = setup.depth or len(setup.index) > 1
        self.only = None if matter else self.numbered[setup.index[""][""]]

    def bind(self, pools: Mapping[str, LivePool]) -> None:
        for spec, route in self._distinct.items():
            route.pool = pools.get(spec.pool)

    def find(self, authority: str, target: str) -> Route:
        """Paths match as they were sent, by whole segments. There is a route that takes any."""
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
        match = AUTHORITY.fullmatch(authority)
        host = match[1].lower().removesuffix(".") if match else ""
        dots = range(max(0, len(host) - _LONGEST_HOST), len(host))
        patterns = {"", host, *(host[at:] for at in dots if host[at] == ".")}
        tables = [self._index[pattern] for pattern in patterns if pattern in self._index]
        best = min(table[""] for table in tables if "" in table)
        found = best, [table for table in tables if len(table) > ("" in table)]
        if len(authority) <= _LONGEST_HOST:
            if len(self._by_host) >= _MOST_HOSTS_REMEMBERED:
                self._by_host.clear()
            self._by_host[authority] = found
        return found

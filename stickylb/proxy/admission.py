"""Counting a worker's connections against its share of limits.connections, and its refusals."""

from collections.abc import Callable

from stickylb import logs
from stickylb.ipc.counters import CONNECTIONS, REFUSAL_CAUSES, REFUSALS, REFUSED, Row
from stickylb.ipc.snapshot import Setup

# The most refused connections that may stay open to be told why. Any more are just closed.
MOST_BEING_REFUSED = 256
# The requests that wait on one backend, or on one pool, may take this many times as many
# connections as remain free.
_FOR_A_BACKEND = 3
_FOR_A_POOL = 7


class Admission:
    def __init__(self, row: Row, refusals: Row, busiest: Callable[[], dict[str, object]]) -> None:
        """`busiest` names the client that has the most connections, for the log."""
        self._words, self._refusals, self._busiest = row.words, refusals.words, busiest
        # The open connections that stay only to be told why they are refused.
        self.being_refused = 0
        # So few connections are free that some backend may have more than its share.
        self.crowded = False

    def configure(self, setup: Setup) -> None:
        self._most, self._limit = setup.connections, setup.total_connections
        self._crowd = self._most * _FOR_A_BACKEND // (_FOR_A_BACKEND + 1)
        self.crowded = self.open > self._crowd
        self._complaints = logs.Throttle(10)

    @property
    def open(self) -> int:
        return self._words[CONNECTIONS]

    @property
    def _free(self) -> int:
        return self._most - self.open + self.being_refused

    def has_room(self, ahead: int) -> bool:
        return ahead < self._free

    def admits(self, ahead: int = 0) -> bool:
        """Whether there is room for one more connection, after the `ahead` that have yet to open.

        If not, the refusal is counted and logged.
        """
        if self.has_room(ahead):
            return True
        self._words[REFUSED] += 1
        self.count_refusal("connections")
        message = "refusing connections past limits.connections"
        busiest = self._busiest() if self._complaints.is_due(message) else {}
        self._complaints.log("warning", message, limit=self._limit, **busiest)
        return False

    def may_explain(self) -> bool:
        """Whether a refused connection may stay to be told why. If so, it is counted in
        `being_refused`."""
        allowed = self.being_refused < MOST_BEING_REFUSED
        self.being_refused += allowed
        return allowed

    def is_backlog(self, at_backend: int, in_pool: int) -> bool:
        """Whether the requests that wait on a backend, or on its pool, have taken their whole share
        of the connections.

        A backend with few requests is never refused, as it is not the reason that connections are
        scarce.
        """
        if at_backend < max(4, self._most // 20):
            return False
        return at_backend > _FOR_A_BACKEND * self._free or in_pool > _FOR_A_POOL * self._free

    def count_refusal(self, cause: str) -> None:
        self._refusals[REFUSALS + REFUSAL_CAUSES.index(cause)] += 1

    def opened(self) -> None:
        self._words[CONNECTIONS] = count = self._words[CONNECTIONS] + 1
        self.crowded = count > self._crowd

    def closed(self) -> None:
        self._words[CONNECTIONS] = count = self._words[CONNECTIONS] - 1
        self.crowded = count > self._crowd

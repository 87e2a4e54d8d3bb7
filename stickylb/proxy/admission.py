"""Counting a worker's connections against its share of limits.connections."""

from stickylb import logs
from stickylb.ipc.counters import CONNECTIONS, REFUSED, Row
from stickylb.ipc.snapshot import Setup


class Admission:
    def __init__(self, row: Row) -> None:
        self._words = row.words
        self.being_refused = 0  # of those that are open

    def configure(self, setup: Setup) -> None:
        self._most, self._limit = setup.connections, setup.total_connections
        self._complaints = logs.Throttle(10)

    @property
    def open(self) -> int:
        return self._words[CONNECTIONS]

    def has_room(self, ahead: int) -> bool:
        return self.open - self.being_refused + ahead < self._most

    def admits(self, ahead: int = 0) -> bool:
        """Whether there is room for one more, behind so many others that have yet to open.

        If not, it is counted as refused.
        """
        if self.has_room(ahead):
            return True
        self._words[REFUSED] += 1
        message = "refusing connections past limits.connections"
        self._complaints.log("warning", message, limit=self._limit)
        return False

    def opened(self) -> None:
        self._words[CONNECTIONS] += 1

    def closed(self) -> None:
        self._words[CONNECTIONS] -= 1

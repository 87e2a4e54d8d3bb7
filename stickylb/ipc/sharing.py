"""How workers keep to one limit with no lock, so that none can stop or die while holding one.

Each adds to its own count, passes a `fence`, and then adds up the others' counts. If the sum is
over the limit, it takes its addition back. Of two that do so at once, at least one sees the other.
"""

import os
import signal
from contextlib import suppress
from threading import Lock

from msgspec import Struct

from stickylb.ipc.counters import PID, QUEUE, RAN, ROSTER, Rows

# A process ignores this signal unless it asks for it, so one that goes astray does no harm.
WAKE = signal.SIGURG
STALLED_AFTER = 0.5  # the requests that wait in a worker which has not run hold up no others

_lock = Lock()


def fence() -> None:
    """No later read overtakes an earlier write. Python has no atomics, but a lock uses them."""
    _lock.acquire()
    _lock.release()


class Other(Struct, frozen=True):
    """Another worker's queue row."""

    words: memoryview
    region: memoryview

    def is_running(self, now: float) -> bool:
        return now - self.region[RAN] / 1e6 < STALLED_AFTER

    @property
    def pid(self) -> int:
        return self.region[PID]

    def wake(self) -> None:
        with suppress(OSError):  # it has just died
            if pid := self.pid:
                os.kill(pid, WAKE)


class QueueRow:
    """This worker's queue row for a series, and those of the other workers."""

    __slots__ = ("_rows", "_series", "known", "roster", "row", "words")

    def __init__(self, rows: Rows, series: int) -> None:
        self._rows, self._series = rows, QUEUE + series
        self.row = rows.take(self._series)
        self.words = self.row.words
        self.roster, self.known = -1, list[Other]()  # the others, as of that roster

    def others(self) -> list[Other]:
        rows = self._rows
        if (roster := rows.control[ROSTER]) != self.roster:
            self.roster = roster if rows.follow_seats() else -1
            self.known = [
                Other(region[start:], region)
                for seat, region in rows.others.items()
                if (start := rows.start_of(self._series, seat))
            ]
        return self.known

    def give_back(self) -> None:
        self._rows.give_back(self.row)


def say_running(rows: Rows, now: float) -> None:
    rows.words[PID], rows.words[RAN] = os.getpid(), int(now * 1e6)

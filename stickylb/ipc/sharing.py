"""How workers enforce one limit with no lock, so that none can stall or die while holding one.

Each worker raises its own count, passes a `fence`, and then adds the other workers' counts. If the
sum is over the limit, it lowers its count again. If two workers do this at once, at least one sees
the other's count.
"""

import os
import signal
from contextlib import suppress
from threading import Lock

from msgspec import Struct

from stickylb.ipc.counters import PID, QUEUE, RAN, ROSTER, Rows

# SIGURG is ignored by default, so it does no harm if it reaches the wrong process.
WAKE = signal.SIGURG
# A worker that has not run for this many seconds is ignored, so that the requests in its queue hold
# up no others.
STALLED_AFTER = 0.5

_lock = Lock()


def fence() -> None:
    """A memory fence, so that no later read overtakes an earlier write. Python has no atomic
    operations, but taking a lock executes one."""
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
        with suppress(OSError):  # the worker may have just died
            if pid := self.pid:
                os.kill(pid, WAKE)


class QueueRow:
    """This worker's queue row for a series, and those of the other workers."""

    __slots__ = ("_rows", "_series", "known", "roster", "row", "words")

    def __init__(self, rows: Rows, series: int) -> None:
        self._rows, self._series = rows, QUEUE + series
        self.row = rows.take(self._series)
        self.words = self.row.words
        # A cache of the other workers' rows, and the roster at which they were found.
        self.roster, self.known = -1, list[Other]()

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

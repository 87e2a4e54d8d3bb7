"""A worker's counters, in memory that control reads. So they are exact even if the worker dies.

The memory is rows of 64-bit words. The first row says how many rows have ever been used, and
then has the worker's pulse. Each other row belongs to a series, which is a backend, a pool, or the
whole balancer.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from mmap import mmap
from operator import add

ERROR_KINDS = ("connect", "tls", "timeout", "reset", "malformed")
MOVE_CAUSES = ("removed", "down", "drain", "failover")
DURATIONS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
BALANCER = 1  # the series of what belongs to no pool

# Where each count is in a row. The gauges come first.
_SERIES, IN_FLIGHT, TUNNELS, CONNECTIONS, REFUSED, FAILOVERS, DETOURS, MICROSECONDS = range(8)
ERRORS = 8
MOVES = ERRORS + len(ERROR_KINDS)
BUCKETS = MOVES + len(MOVE_CAUSES)
_CODES = BUCKETS + len(DURATIONS) + 1  # each a status code in 16 bits, over its count.
# The last slot has code 0, and takes all those that there is no room for.
_ROW = 96
_COUNT_BITS = 48
_MOST_ROWS = 65536  # backends past this go uncounted
SIZE = _MOST_ROWS * _ROW * 8


class Row:
    __slots__ = ("_slots", "index", "words")

    def __init__(self, words: memoryview, index: int) -> None:
        self.words, self.index = words, index
        self._slots: dict[int, int] = {}

    def count_request(self, code: int, seconds: float | None) -> None:
        words = self.words
        words[self._slots.get(code) or self._new_slot(code)] += 1
        if seconds is not None:
            words[BUCKETS + bisect_left(DURATIONS, seconds)] += 1
            words[MICROSECONDS] += int(seconds * 1e6)

    def _new_slot(self, code: int) -> int:
        slot = _CODES + len(self._slots)
        if slot < _ROW - 1:
            self._slots[code] = slot
            self.words[slot] = code << _COUNT_BITS
        return slot

    def count_error(self, kind: str) -> None:
        self.words[ERRORS + ERROR_KINDS.index(kind)] += 1

    def count_move(self, cause: str) -> None:
        self.words[MOVES + MOVE_CAUSES.index(cause)] += 1

    @property
    def busy(self) -> bool:
        return bool(self.words[IN_FLIGHT] or self.words[TUNNELS])


class Rows:
    """The worker's side."""

    def __init__(self, memory: mmap) -> None:
        self._words = memoryview(memory).cast("Q")
        self._free: list[int] = []

    def take(self, series: int) -> Row:
        if not self._free and self._words[0] + 1 < _MOST_ROWS:
            self._words[0] += 1
            self._free.append(self._words[0])
        if not self._free:
            return Row(memoryview(bytearray(_ROW * 8)).cast("Q"), 0)
        index = self._free.pop()
        words = self._words[index * _ROW : (index + 1) * _ROW]
        words[_SERIES] = series
        return Row(words, index)

    def beat(self) -> None:
        self._words[1] += 1

    def give_back(self, row: Row) -> None:
        if row.index:
            row.words[:] = memoryview(bytes(_ROW * 8)).cast("Q")
            self._free.append(row.index)


class Total:
    """The sum of a series' rows."""

    __slots__ = ("codes", "words")

    def __init__(self) -> None:
        self.words = [0] * _CODES
        self.codes: Counter[int] = Counter()

    def add_row(self, row: Sequence[int]) -> None:
        self.words = list(map(add, self.words, row))
        for word in filter(None, row[_CODES:]):
            self.codes[word >> _COUNT_BITS] += word & (1 << _COUNT_BITS) - 1

    def add(self, other: "Total") -> None:
        self.words = list(map(add, self.words, other.words))
        self.codes.update(other.codes)

    def zero_gauges(self) -> None:
        self.words[IN_FLIGHT] = self.words[TUNNELS] = self.words[CONNECTIONS] = 0


def pulse(memory: mmap) -> int:
    """It rises for as long as the worker's event loop turns."""
    return memoryview(memory).cast("Q")[1]


def read(memory: mmap) -> Iterator[tuple[int, Sequence[int]]]:
    """Each row in use, with its series."""
    words = memoryview(memory).cast("Q")
    for index in range(1, words[0] + 1):
        if series := words[index * _ROW]:
            yield series, words[index * _ROW : (index + 1) * _ROW]

"""Held sessions: when a hold is made, refreshed or rebound, and what peers must be told.

Holds travel packed, each with the seconds that it has left, so no two clocks are compared.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from mmap import mmap
from struct import Struct
from typing import NamedTuple

from stickylb.cluster.messages import Holds
from stickylb.routing.holds import REFRESHES, Hold, HoldTable, Merge, lifetime, table_size
from stickylb.routing.router import Router
from stickylb.routing.view import View

# Session, token, seconds left, when it began, failovers. A released format.
_PACKED = Struct("!IQfII")
BATCH = 2048  # holds in one message: a few milliseconds of work
JOURNAL_BYTES = 2 << 20
_BATCH_OVERHEAD = 200  # about what a batch costs beside its holds


class Visit(NamedTuple):
    """A worker's word that a backend served a session."""

    session: int
    token: int
    opened_tunnel: bool = False


class Journal:
    """The latest changes, numbered, so that a peer can take up where it left off."""

    def __init__(self) -> None:
        self.end = 0
        self._batches: deque[tuple[str, bytes, float]] = deque()
        self._size = 0

    @property
    def start(self) -> int:
        return self.end - len(self._batches)

    def append(self, pool: str, changes: list[bytes], now: float) -> None:
        for at in range(0, len(changes), BATCH):
            packed = b"".join(changes[at : at + BATCH])
            self._batches.append((pool, packed, now))
            self._size += len(packed) + _BATCH_OVERHEAD
            self.end += 1
        while self._size > JOURNAL_BYTES:
            self._size -= len(self._batches.popleft()[1]) + _BATCH_OVERHEAD

    def since(self, cursor: int, now: float) -> list[Holds] | None:
        """None if some of what follows `cursor` has been dropped."""
        if not self.start <= cursor <= self.end:
            return None
        latest = list(islice(reversed(self._batches), self.end - cursor))
        return [
            Holds(pool, packed, now - written, number)
            for number, (pool, packed, written) in enumerate(reversed(latest), cursor + 1)
        ]


class Sessions:
    def __init__(self, allocate: Callable[[str, int], mmap]) -> None:
        """`allocate` gives a pool so many zeroed bytes."""
        self._allocate = allocate
        self._holds: dict[str, float] = {}
        self.tables: dict[str, HoldTable] = {}
        self.own = Journal()  # what happened here
        self.all = Journal()  # and what we heard, for a peer that cannot hear it at first hand
        self.moved: Counter[tuple[str, str]] = Counter()  # by pool and cause
        self.refused: Counter[str] = Counter()

    def configure(self, views: Mapping[str, View], capacities: Mapping[str, int]) -> None:
        """Keep a table for each pool that holds sessions. A table never changes its size."""
        self._holds = {name: view.holds for name, view in views.items() if view.holds}
        self.tables = {name: table for name, table in self.tables.items() if name in self._holds}
        for name in self._holds.keys() - self.tables.keys():
            capacity = capacities.get(name, views[name].sticky.capacity)
            self.tables[name] = HoldTable(self._allocate(name, table_size(capacity)), capacity)

    def visited(self, router: Router, visits: Iterable[Visit], now: float, clock: int) -> None:
        """Take in a worker's report. `clock` is the cluster's."""
        pool, table = router.pool, self.tables.get(router.pool)
        if table is None:
            return
        expiry, changes = now + lifetime(self._holds[pool]), []
        for session, token, opened_tunnel in visits:
            old = table.get(session, now)
            if old is not None and (
                old[0] == token
                or token not in router.pinned
                or (old[0] in router.pinned and not opened_tunnel)
            ):
                hold = old[0], expiry, old[2], old[3]
            elif token not in router.pinned:
                continue
            elif old is None:
                hold = token, expiry, clock // 1000 % 2**32, 0
            else:
                hold = token, expiry, old[2], min(old[3] + 1, 2**32 - 1)
                self.moved[pool, router.cause(old[0])] += 1
            result = table.merge(session, hold, now, self._slack(pool))
            if result is Merge.FULL:
                self.refused[pool] += 1
            elif result is not Merge.KNOWN:
                changes.append(_pack(session, hold, now))
        self.own.append(pool, changes, now)
        self.all.append(pool, changes, now)

    def merge(self, holds: Holds, now: float, journal: Journal | None = None) -> None:
        """Take in holds from a peer or from disk. What is news also goes in `journal`."""
        pool, table = holds.pool, self.tables.get(holds.pool)
        if table is None or len(holds.packed) % _PACKED.size:
            return
        longest, slack = lifetime(self._holds[pool]), self._slack(pool)
        news, corrections = [], []
        for session, token, left, born, failovers in _PACKED.iter_unpack(holds.packed):
            left -= holds.age
            if not left > 0:
                continue
            hold = token, now + (left if left < longest else longest), born, failovers
            result = table.merge(session, hold, now, slack)
            if result is Merge.KNOWN:
                continue
            if result is Merge.FULL:
                self.refused[pool] += 1
            elif result is Merge.LOST:
                # Whoever has the loser may never have heard of the winner.
                winner = table.get(session, now)
                corrections += [_pack(session, winner, now)] if winner else []
            else:
                news.append(_pack(session, hold, now))
        self.own.append(pool, corrections, now)
        self.all.append(pool, corrections + news, now)
        if journal is not None:
            journal.append(pool, news, now)

    def dump(self, clock: Callable[[], float]) -> Iterator[Holds]:
        """Every hold, a batch at a time. The tables may change between batches."""
        for pool, table in list(self.tables.items()):
            entries = iter(table)
            while batch := list(islice(entries, BATCH)):
                now = clock()
                yield Holds(pool, b"".join([_pack(session, hold, now) for session, hold in batch]))

    def sweep(self, now: float) -> None:
        for table in self.tables.values():
            table.sweep(now)

    def _slack(self, pool: str) -> float:
        # A hold that comes back from a peer looks later by its time in transit.
        return min(1.0, self._holds[pool] / REFRESHES / 2)


def _pack(session: int, hold: Hold, now: float) -> bytes:
    return _PACKED.pack(session, hold[0], hold[1] - now, hold[2], hold[3])

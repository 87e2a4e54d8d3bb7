"""The latest changes to holds, numbered so that a peer or the disk can resume from a cursor."""

from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from stickylb.holds.hold import RECORD

BATCH_BYTES = 512 * RECORD.size  # small, so that merging a batch does not delay a confirmation
JOURNAL_BYTES = 2 << 20
_OVERHEAD = 200  # about what a batch costs beside its records


class Batch(NamedTuple):
    pool: str
    records: bytes


def split(pool: str, records: bytes) -> list[Batch]:
    starts = range(0, len(records), BATCH_BYTES)
    return [Batch(pool, records[at : at + BATCH_BYTES]) for at in starts]


class Journal:
    def __init__(self) -> None:
        self.end = 0
        self._batches: deque[Batch] = deque()
        self._size = 0

    @property
    def start(self) -> int:
        return self.end - len(self._batches)

    def append(self, pool: str, records: bytes) -> None:
        for batch in split(pool, records):
            self._batches.append(batch)
            self._size += len(batch.records) + _OVERHEAD
            self.end += 1
        while self._size > JOURNAL_BYTES:
            self._size -= len(self._batches.popleft().records) + _OVERHEAD

    def contents(self) -> list[Batch]:
        return list(self._batches)

    def restore(self, batches: Sequence[Batch], end: int) -> None:
        """Continue a former process's journal, so that its followers' cursors stay valid."""
        self._batches, self.end = deque(batches), end
        self._size = sum(len(batch.records) + _OVERHEAD for batch in batches)

    def since(self, cursor: int) -> list[Batch] | None:
        """All that follows `cursor`, or None if some of it has been dropped.

        Small batches are joined, and so lose their order, which does not matter to a merge.
        """
        if not self.start <= cursor <= self.end:
            return None
        batches: list[Batch] = []
        small: dict[str, bytearray] = {}
        for batch in reversed(list(islice(reversed(self._batches), self.end - cursor))):
            if len(batch.records) >= BATCH_BYTES // 2:
                batches.append(batch)
                continue
            joined = small.setdefault(batch.pool, bytearray())
            joined += batch.records
            if len(joined) >= BATCH_BYTES // 2:
                batches.append(Batch(batch.pool, bytes(small.pop(batch.pool))))
        return batches + [Batch(pool, bytes(joined)) for pool, joined in small.items()]

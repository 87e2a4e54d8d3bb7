"""The latest changes to holds, numbered, so that a peer or the disk can go on where it left off."""

from collections import defaultdict, deque
from itertools import islice
from typing import NamedTuple

from stickylb.holds.hold import RECORD

BATCH_BYTES = 2048 * RECORD.size  # a few milliseconds of work for whoever merges them
JOURNAL_BYTES = 4 << 20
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

    def since(self, cursor: int) -> list[Batch] | None:
        """All that follows `cursor`, in as few batches as may be. None if some has been dropped."""
        if not self.start <= cursor <= self.end:
            return None
        by_pool: defaultdict[str, list[bytes]] = defaultdict(list)
        for pool, records in reversed(list(islice(reversed(self._batches), self.end - cursor))):
            by_pool[pool].append(records)
        return [batch for pool, parts in by_pool.items() for batch in split(pool, b"".join(parts))]

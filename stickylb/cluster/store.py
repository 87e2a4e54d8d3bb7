"""The records that one balancer knows."""

from collections.abc import Iterable, Iterator
from functools import reduce
from operator import xor

from stickylb.cluster.records import (
    BackendId,
    Entry,
    Field,
    Listing,
    Member,
    Override,
    Record,
    Vote,
)

LAPSED_KEPT = 10.0  # seconds for which a vote or listing that no longer counts is kept
MOST_RESETS = 4096  # overrides that were reset, kept so that the old value cannot come back


class Store:
    def __init__(self) -> None:
        self.entries: dict[tuple[str, ...], Entry] = {}
        self.members: dict[str, Member] = {}
        self.listings: dict[str, Listing] = {}
        self.votes: dict[BackendId, dict[str, Vote]] = {}
        self.overrides: dict[BackendId, dict[Field, Override]] = {}
        self._changes: list[Record] = []
        self._digest: int | None = None
        self._lapsed: dict[bytes, tuple[float, Record]] = {}
        self._untidy = False

    def merge(self, entry: Entry) -> bool:
        """Keep `entry` if it beats its rival, and say whether it did."""
        record = entry.record
        rival = self.entries.get(record.key)
        if rival is not None and not entry.beats(rival):
            return False
        self.entries[record.key] = entry
        match record:
            case Member():
                self.members[record.node] = record
            case Listing():
                self.listings[record.node] = record
            case Vote():
                self.votes.setdefault((record.pool, record.backend), {})[record.node] = record
            case Override():
                self.overrides.setdefault((record.pool, record.backend), {})[record.field] = record
        self._changed(record)
        return True

    def forget(self, record: Record) -> None:
        del self.entries[record.key]
        match record:
            case Member():
                del self.members[record.node]
            case Listing():
                del self.listings[record.node]
            case Vote():
                del self.votes[record.pool, record.backend][record.node]
                if not self.votes[record.pool, record.backend]:
                    del self.votes[record.pool, record.backend]
            case Override():
                del self.overrides[record.pool, record.backend][record.field]
                if not self.overrides[record.pool, record.backend]:
                    del self.overrides[record.pool, record.backend]
        self._changed(record)

    def _changed(self, record: Record) -> None:
        self._changes.append(record)
        self._digest, self._untidy = None, True

    @property
    def changed(self) -> bool:
        return bool(self._changes)

    def take_changes(self) -> list[Record]:
        """The records that were merged or forgotten since the last call."""
        changes, self._changes = self._changes, []
        return changes

    def is_live(self, node: str) -> bool:
        member = self.members.get(node)
        return member is not None and member.live

    def live(self) -> list[Member]:
        return [member for member in self.members.values() if member.live]

    def counts(self, record: Record) -> bool:
        """Whether a record has a say in routing, so that every balancer must have it."""
        if isinstance(record, Override):
            return True
        author = self.members.get(record.node)
        if author is None or not author.live:
            return False
        if isinstance(record, Vote):
            return record.passing is not None and record.incarnation == author.incarnation
        return True

    def counting(self) -> Iterator[Entry]:
        return (entry for entry in self.entries.values() if self.counts(entry.record))

    def digest(self) -> int:
        """64 bits that are equal on two balancers when the same records count there."""
        if self._digest is None:
            self._digest = reduce(xor, (entry.fingerprint for entry in self.counting()), 0)
        return self._digest

    def better_than(self, others: Iterable[Entry]) -> Iterator[Entry]:
        """Our entries that beat their rivals among `others`."""
        for other in others:
            ours = self.entries.get(other.record.key)
            if ours is not None and ours.beats(other):
                yield ours

    def tidy(self, now: float) -> None:
        """Forget votes and listings that have not counted for a while, and the oldest resets."""
        if not (self._untidy or self._lapsed):
            return
        self._untidy = False
        self._lapsed = {
            raw: self._lapsed.get(raw, (now, record))
            for record, raw, _ in self.entries.values()
            if isinstance(record, Vote | Listing) and not self.counts(record)
        }
        for since, record in self._lapsed.values():
            if now - since >= LAPSED_KEPT:
                self.forget(record)
        resets = [o for by in self.overrides.values() for o in by.values() if o.value is None]
        for reset in sorted(resets, key=lambda o: (o.stamp, o.key))[:-MOST_RESETS]:
            self.forget(reset)

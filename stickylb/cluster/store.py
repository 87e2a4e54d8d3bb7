"""The records that one balancer knows."""

from collections.abc import Container, Iterable, Iterator

from stickylb.cluster import authorities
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

Key = tuple[str, ...]
LAPSED_KEPT = 10.0  # seconds for which a vote or listing that no longer counts is kept
MOST_RESETS = 4096  # overrides that were reset, kept so that the old value cannot come back


class Store:
    def __init__(self, owner: str = "") -> None:
        self.owner = owner  # the member that keeps this store
        self.entries: dict[Key, Entry] = {}
        self.members: dict[str, Member] = {}
        self.listings: dict[str, Listing] = {}  # with their authorities unpacked, unlike `entries`
        self.votes: dict[BackendId, dict[str, Vote]] = {}
        self.overrides: dict[BackendId, dict[Field, Override]] = {}
        self._changes: list[Record] = []
        self._authored: dict[str, dict[Key, None]] = {}  # each member's votes and listing
        self._counting: dict[Key, Entry] = {}
        self._digest = 0
        self._lapsed: dict[Key, float | None] = {}  # since when, once `tidy` has seen it
        self._new_resets = False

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
                self.listings[record.node] = authorities.unpack(record)
            case Vote():
                self.votes.setdefault((record.pool, record.backend), {})[record.node] = record
            case Override():
                self.overrides.setdefault((record.pool, record.backend), {})[record.field] = record
                self._new_resets |= record.value is None
        if isinstance(record, Vote | Listing):
            self._authored.setdefault(record.node, {})[record.key] = None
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
        if isinstance(record, Vote | Listing):
            del self._authored[record.node][record.key]
            if not self._authored[record.node]:
                del self._authored[record.node]
        self._changed(record)

    def _changed(self, record: Record) -> None:
        self._changes.append(record)
        self._lapsed.pop(record.key, None)
        self._recount(record.key)
        if isinstance(record, Member):
            for key in self._authored.get(record.node, ()):
                self._recount(key)

    def _recount(self, key: Key) -> None:
        if old := self._counting.pop(key, None):
            self._digest ^= old.fingerprint
        entry = self.entries.get(key)
        if entry is not None and self.counts(entry.record):
            self._counting[key] = entry
            self._digest ^= entry.fingerprint
            self._lapsed.pop(key, None)
        elif entry is not None and not isinstance(entry.record, Member):
            self._lapsed.setdefault(key, None)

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
            return not record.withdrawn and record.incarnation == author.incarnation
        return True

    def counting(self) -> Iterable[Entry]:
        return self._counting.values()

    def digest(self) -> int:
        """64 bits that are equal on two balancers when the same records count there."""
        return self._digest

    def better_than(self, others: Iterable[Entry]) -> Iterator[Entry]:
        """Our entries that beat their rivals among `others`."""
        for other in others:
            ours = self.entries.get(other.record.key)
            if ours is not None and ours.beats(other):
                yield ours

    def tidy(self, now: float, unattended: Container[BackendId] = ()) -> None:
        """Forget votes and listings that have not counted for a while, and the oldest resets.

        An `unattended` backend has no vote that counts, so its lapsed votes are kept.
        """
        for key, since in list(self._lapsed.items()):
            if since is None:
                self._lapsed[key] = now
            elif now - since >= LAPSED_KEPT:
                record = self.entries[key].record
                if not (isinstance(record, Vote) and (record.pool, record.backend) in unattended):
                    self.forget(record)
        if self._new_resets:
            self._new_resets = False
            resets = [o for by in self.overrides.values() for o in by.values() if o.value is None]
            for reset in sorted(resets, key=lambda o: (o.stamp, o.key))[:-MOST_RESETS]:
                self.forget(reset)

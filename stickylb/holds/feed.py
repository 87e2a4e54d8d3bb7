"""The source's end of one stream of holds: what its follower is sent next, and when."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from stickylb.holds.hold import to_version_1
from stickylb.holds.journal import Batch
from stickylb.holds.messages import Follow, Holds
from stickylb.holds.store import HoldStore

FLUSH = 0.05  # the least gap between sends of changes that nobody is waiting for
HEARTBEAT = 1.0
SEND_WITHIN = 10.0
_NOTHING = Batch("", b"")


class Feed:
    def __init__(self, hold_store: HoldStore, follow: Follow) -> None:
        self.follow, self._hold_store = follow, hold_store
        self._journal = hold_store.all if follow.hearsay else hold_store.own
        self._cursor = follow.cursor
        self._owes_table = follow.table
        self._table: Iterator[Batch] | None = None
        self._last_sent = -math.inf
        self.sending = False  # the last frames have not all been written
        self.asked = 0  # the number of our last question
        self.unanswered = 0  # the number of the follower's question that we have yet to answer
        self.hurried = 0  # the last confirmation round for which we sent without waiting

    def due(self, filled: bool) -> float:
        """When to send next or, during a send, when to give up on the follower."""
        if self.sending:
            return self._last_sent + SEND_WITHIN
        if self._withheld(filled):
            return self._last_sent + HEARTBEAT
        if self._owes_table or self.unanswered:
            return -math.inf
        return self._last_sent + (HEARTBEAT if self._cursor == self._journal.end else FLUSH)

    def _withheld(self, filled: bool) -> bool:
        """Whether a follower of all our holds must wait until our own table has arrived. The holds
        in that table pass through no journal, so the follower would miss them."""
        return self.follow.hearsay and not filled

    def can_ask(self) -> bool:
        """Whether the next frames would bring a follower that confirms holds up to date."""
        return self.follow.boot is not None and not (self.sending or self._needs_table())

    def _needs_table(self) -> bool:
        journal, cursor = self._journal, self._cursor
        missed = cursor is not None and not journal.start <= cursor <= journal.end
        return self._owes_table or missed

    def take(self, now: float, filled: bool, question: int) -> list[Holds]:
        """The next frames. There may be a `question` only if `can_ask` says so."""
        self.sending, self._last_sent = True, now
        if self._withheld(filled):
            return [self._frame(_NOTHING, now)]
        if self._needs_table():
            return [self._next_of_table(now)]
        cursor = self._journal.start if self._cursor is None else self._cursor
        *frames, last = (self._frame(b, now) for b in self._journal.since(cursor) or [_NOTHING])
        self._cursor, self.asked = self._journal.end, question or self.asked
        answer, self.unanswered = self.unanswered, 0
        return [*frames, replace(last, cursor=self._cursor, question=question, answer=answer)]

    def _next_of_table(self, now: float) -> Holds:
        if self._table is None:
            self._table, self._owes_table = self._hold_store.dump(), True
            self._cursor = self._journal.end
        if batch := next(self._table, None):
            return self._frame(batch, now)
        self._table, self._owes_table = None, False
        return replace(self._frame(_NOTHING, now), cursor=self._cursor)

    def _frame(self, batch: Batch, now: float) -> Holds:
        if self.follow.version < 2:
            return Holds(batch.pool, to_version_1(batch.records, now))
        return Holds(batch.pool, records=batch.records, clock=now)

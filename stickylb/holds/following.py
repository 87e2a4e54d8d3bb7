"""Whose holds this balancer follows.

It follows every live peer's own journal, so that a new hold travels fast. From its first reachable
successor it also follows every hold that the successor knows, beginning with the whole table. Those
streams form a ring, so a hold reaches all balancers even if the one that made it is gone. It
follows all of the next successor's changes too, so that a hold gets round a cut link that nobody
has noticed yet.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from stickylb.holds.messages import VERSION, Follow

BROKEN_AFTER = 2.5  # seconds of silence
RETRY_AFTER = 0.25
PEERS_WITHIN = 5.0  # seconds that a starting balancer looks for a peer that will send the table
TABLE_WITHIN = 60.0  # seconds that it then waits for the end of the table


class Peer(NamedTuple):
    """One process at one address. The address is included, as a running peer can change it."""

    boot: int
    address: str
    since: int  # when it joined the cluster


class Source(NamedTuple):
    peer: Peer
    hearsay: bool = False
    table: bool = False


class Place(NamedTuple):
    """How far one source has been followed."""

    source: Source
    cursor: int
    takes_receipts: bool


class Subscription:
    """The follower's end of a stream, which is opened again for as long as it is wanted."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.link: int | None = None
        self.cursor: int | None = None
        self.due = -math.inf  # when to open the stream or, once it is open, to give up on it
        self.broken = False
        self.takes_receipts = False
        self.sending = False
        self.asked = 0  # the number of our last question
        self.unanswered = 0  # the number of the source's question that we have yet to answer
        self.resumed = False  # its source took receipts before our restart, and so will again

    @property
    def can_answer(self) -> bool:
        """Whether the source can answer questions. It cannot while it sends its whole table, and
        never can if it speaks version 1."""
        if self.cursor is None:
            return not self.source.table
        return self.takes_receipts or self.resumed

    def open(self, link: int, boot: int, now: float) -> Follow:
        self.link, self.due = link, now + BROKEN_AFTER
        self.takes_receipts = self.sending = False
        self.asked = self.unanswered = 0
        _, hearsay, table = self.source
        confirms = not (hearsay or table)
        whole = table and self.cursor is None
        return Follow(self.cursor, whole, hearsay, VERSION, boot if confirms else None)

    def close(self, now: float) -> None:
        self.link, self.broken, self.due = None, True, now + RETRY_AFTER
        self.resumed = False


class Following:
    def __init__(self) -> None:
        self.subscriptions: dict[Source, Subscription] = {}
        self.fetching = False
        self._untried: list[Peer] = []
        self._fetching_from: Source | None = None
        self._tries_until = self._waits_until = 0.0

    def fetch(self, peers: Sequence[Peer], now: float) -> None:
        """Take the whole table from the longest-serving peer that gives it."""
        self.fetching, self._tries_until = True, now + PEERS_WITHIN
        self._untried = sorted(peers, key=lambda peer: peer.since)

    def places(self) -> list[Place]:
        return [
            Place(source, each.cursor, each.takes_receipts)
            for source, each in self.subscriptions.items()
            if each.cursor is not None
        ]

    def resume(self, places: Sequence[Place]) -> None:
        for source, cursor, takes_receipts in places:
            subscription = self.subscriptions[source] = Subscription(source)
            subscription.cursor, subscription.resumed = cursor, takes_receipts

    def is_fetch(self, subscription: Subscription) -> bool:
        return subscription.source == self._fetching_from

    def able_to_answer(self) -> list[Source]:
        return [source for source, each in self.subscriptions.items() if each.can_answer]

    def choose(self, peers: Sequence[Peer], filled: bool, now: float) -> list[Subscription]:
        """Bring the subscriptions in line with `peers`, which are in the order of succession.

        Returns those that are no longer wanted.
        """
        wanted = [Source(peer) for peer in peers]
        if filled:
            reachable = (s.peer for s in wanted if not self._is_broken(s))
            successors = list(zip(reachable, (True, False), strict=False))
            wanted += [Source(peer, True, table) for peer, table in successors]
        if self.fetching:
            self._go_on_fetching(now)
            wanted += filter(None, [self._fetching_from])
        old = self.subscriptions
        self.subscriptions = {each: old.get(each) or Subscription(each) for each in wanted}
        return [old[source] for source in old if source not in self.subscriptions]

    def _is_broken(self, source: Source) -> bool:
        return source in self.subscriptions and self.subscriptions[source].broken

    def _go_on_fetching(self, now: float) -> None:
        current = self._fetching_from and self.subscriptions.get(self._fetching_from)
        if current and current.cursor is None and not current.broken and now < self._waits_until:
            return
        fetched = current and current.cursor is not None
        if fetched or not self._untried or now >= self._tries_until:
            self.fetching, self._fetching_from = False, None
        else:
            self._fetching_from = Source(self._untried.pop(0), table=True)
            self._waits_until = now + TABLE_WITHIN

"""Carrying holds between balancers, with no I/O and no clock.

The caller reports each event and then calls `advance`, which returns commands. `advance` must be
called again by `next_due`, and whenever the holds or the peers have changed. Holds have their own
streams, so that gossip never waits for them. A *link* is the number of one stream.

Two kinds of wait make a new hold safe to rely on. `confirm` waits until every peer has our latest
holds. `catch_up` waits until we have every peer's holds, and covers the cases where a peer's
`confirm` did not wait for us.
"""

import math
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from stickylb.holds.feed import HEARTBEAT, Feed
from stickylb.holds.following import BROKEN_AFTER, Following, Peer, Place, Source, Subscription
from stickylb.holds.hold import from_version_1
from stickylb.holds.journal import Batch
from stickylb.holds.messages import Follow, Holds, Receipt
from stickylb.holds.rounds import Done, Rounds
from stickylb.holds.store import HoldStore

CONFIRM_WITHIN = 0.2  # leaves room for the trip to control and back within a worker's 250 ms
# This is much longer, as it saves the session when a busy machine has missed CONFIRM_WITHIN.
CATCH_UP_WITHIN = 1.0
_STALL = 1.0  # a step that comes this late shows that this process was not running


class Open(NamedTuple):
    link: int
    address: str
    follow: Follow


class Send(NamedTuple):
    """Write these, and then call `sent`. Nothing more is sent on the link until then."""

    link: int
    frames: Sequence[Holds | Receipt]


class Close(NamedTuple):
    link: int


Command = Open | Send | Close | Done


class Replication:
    def __init__(self, hold_store: HoldStore, boot: int) -> None:
        self._hold_store, self._boot = hold_store, boot
        self._links = count(1)
        self._feeds: dict[int, Feed] = {}
        self._following = Following()
        self._subscriptions: dict[int, Subscription] = {}  # those that are open
        self._confirming: Rounds[int] = Rounds(CONFIRM_WITHIN)  # by the peer's boot
        self._catching_up: Rounds[Source] = Rounds(CATCH_UP_WITHIN)
        self.filled = False  # the caller sets this once the initial holds are loaded
        self.is_asked = False  # a worker or a peer has asked to catch up since the last `advance`
        self.next_due = -math.inf

    @property
    def fetching(self) -> bool:
        return self._following.fetching

    def is_followed_by(self, peer: Peer) -> bool:
        return any(feed.follow.boot == peer.boot for feed in self._feeds.values())

    def places(self) -> list[Place]:
        return self._following.places()

    def resume(self, places: Sequence[Place]) -> None:
        """Continue after a restart in place, which keeps the tables, so they count as filled."""
        self._following.resume(places)
        self.filled = True

    # Requests.

    def fetch(self, peers: Sequence[Peer], now: float) -> None:
        """Take the whole table from a peer. `fetching` is true until that is over."""
        self._following.fetch(peers, now)

    def confirm(self, ticket: int, now: float) -> None:
        self._confirming.wait(ticket, now)

    def catch_up(self, ticket: int, now: float) -> None:
        self._catching_up.wait(ticket, now)
        self.is_asked = True

    # Events.

    def accepted(self, follow: Follow) -> int:
        """A peer has opened a stream. Returns its link."""
        link = next(self._links)
        self._feeds[link] = Feed(self._hold_store, follow)
        if follow.boot in self._confirming.lagging:
            self._confirming.lose(follow.boot)  # our last question was sent on its former stream
        return link

    def received(self, link: int, frame: Holds | Receipt, now: float) -> None:
        if isinstance(frame, Holds) and (subscription := self._subscriptions.get(link)):
            self._take(subscription, frame, now)
        elif isinstance(frame, Receipt) and (feed := self._feeds.get(link)):
            feed.unanswered = frame.question or feed.unanswered
            self.is_asked |= bool(frame.question)
            if frame.answer and feed.follow.boot is not None:
                self._confirming.answered(feed.follow.boot, frame.answer, now)

    def _take(self, subscription: Subscription, holds: Holds, now: float) -> None:
        # A table that we fetch at the start is not journalled, which would only slow the start. The
        # disk, and the peers that follow all our holds, get the whole table once it is filled.
        journals = [] if self._following.is_fetch(subscription) else [self._hold_store.all]
        if holds.clock is None:
            batch, clock = Batch(holds.pool, from_version_1(holds.packed)), holds.age
        else:
            batch, clock = Batch(holds.pool, holds.records), holds.clock
        self._hold_store.merge(batch, clock, now, journals)
        subscription.due = now + BROKEN_AFTER
        subscription.takes_receipts = holds.clock is not None
        subscription.unanswered = holds.question or subscription.unanswered
        if holds.cursor is not None:
            subscription.cursor, subscription.broken = holds.cursor, False
        if holds.answer:
            self._catching_up.answered(subscription.source, holds.answer, now)

    def sent(self, link: int) -> None:
        if end := self._feeds.get(link) or self._subscriptions.get(link):
            end.sending = False

    def closed(self, link: int, now: float) -> None:
        if subscription := self._subscriptions.pop(link, None):
            subscription.close(now)
            self._catching_up.lose(subscription.source)
        elif feed := self._feeds.pop(link, None):
            boot = feed.follow.boot
            if boot is not None and all(
                other.follow.boot != boot for other in self._feeds.values()
            ):
                self._confirming.lose(boot)

    # Advancing.

    def advance(self, peers: Sequence[Peer], now: float) -> list[Command]:
        """`peers` are the live ones, beginning with this balancer's successor."""
        commands: list[Command] = []
        self.is_asked = False
        if _STALL < now - self.next_due < math.inf:
            # This process was stalled, so the timeouts are not the peers' fault. They will
            # reconnect at once, so keep waiting for them.
            self._confirming.patient_until = now + _STALL
        for link, subscription in list(self._subscriptions.items()):
            if now >= subscription.due:
                commands.append(self._close(link, now))
        followed = peers if self._hold_store.needs_peers else ()
        for unwanted in self._following.choose(followed, self.filled, now):
            if unwanted.link is not None:
                commands.append(self._close(unwanted.link, now))
        commands += self._confirming.settle([peer.boot for peer in peers], now)
        commands += self._catching_up.settle(self._following.able_to_answer(), now)
        self.next_due = min(now + HEARTBEAT, self._confirming.next_due, self._catching_up.next_due)
        for subscription in self._following.subscriptions.values():
            commands += self._follow(subscription, now)
            self.next_due = min(self.next_due, subscription.due)
        for link, feed in list(self._feeds.items()):
            commands += self._feed(link, feed, now)
        return commands

    def _close(self, link: int, now: float) -> Close:
        self.closed(link, now)
        return Close(link)

    def _follow(self, subscription: Subscription, now: float) -> list[Command]:
        link, source = subscription.link, subscription.source
        if link is None:
            if now < subscription.due:
                return []
            link = next(self._links)
            self._subscriptions[link] = subscription
            return [Open(link, source.peer.address, subscription.open(link, self._boot, now))]
        if subscription.sending or not subscription.takes_receipts:
            return []
        question = self._catching_up.question_for(source, subscription.asked, now)
        if not (question or subscription.unanswered):
            return []
        receipt = Receipt(question, subscription.unanswered)
        subscription.sending, subscription.unanswered = True, 0
        subscription.asked = question or subscription.asked
        return [Send(link, [receipt])]

    def _feed(self, link: int, feed: Feed, now: float) -> list[Command]:
        commands: list[Command] = []
        boot, question, hurry = feed.follow.boot, 0, False
        if feed.sending and now >= feed.due(self.filled):
            return [self._close(link, now)]
        if boot is not None and feed.can_ask():
            question = self._confirming.question_for(boot, feed.asked, now)
            # A peer that lags is not waited for, but still gets a learned hold at once.
            hurry, feed.hurried = feed.hurried < self._confirming.latest, self._confirming.latest
        if question or hurry or now >= feed.due(self.filled):
            commands.append(Send(link, feed.take(now, self.filled, question)))
        self.next_due = min(self.next_due, feed.due(self.filled))
        return commands

"""Making up for lost rumors: when digests keep differing, two members swap what the other lacks."""

import math
from collections.abc import Iterable
from struct import iter_unpack, pack

from stickylb.cluster.messages import Repair
from stickylb.cluster.outbox import Outbox
from stickylb.cluster.records import Entry, Member
from stickylb.cluster.store import Store

PATIENCE = 1.5  # a rumor has reached everybody by then
LEAST_GAP = 1.0  # between the repairs that one member opens


class Repairer:
    def __init__(self, store: Store, outbox: Outbox) -> None:
        self._store, self._outbox = store, outbox
        self._last_opened = -math.inf
        self._differing: dict[str, float] = {}

    def compare(self, peer: Member, digest: int, now: float, urgent: bool) -> None:
        """Compare a peer's digest with ours. A difference is repaired without waiting if it is
        `urgent`, as when the two members have been out of touch."""
        if digest == self._store.digest():
            self._differing.pop(peer.node, None)
            return
        since = self._differing.setdefault(peer.node, -math.inf if urgent else now)
        if now - since >= PATIENCE and now - self._last_opened >= LEAST_GAP:
            self._last_opened = now
            self._differing = {n: t for n, t in self._differing.items() if self._store.is_live(n)}
            self._differing.pop(peer.node, None)
            self.open(peer)

    def open(self, peer: Member) -> None:
        self._outbox.send(peer, Repair(have=self._fingerprints(), opening=True))

    def answer(self, peer: Member, step: Repair, received: Iterable[Entry]) -> None:
        """Reply to a step whose records have been taken in. An empty reply ends the exchange."""
        # These may be records that no longer count, such as a death that the peer has missed.
        reply = dict.fromkeys(entry.raw for entry in self._store.better_than(received))
        if step.have is not None:
            theirs = {each for (each,) in iter_unpack("!Q", step.have[: len(step.have) // 8 * 8])}
            lacking = (e.raw for e in self._store.counting() if e.fingerprint not in theirs)
            reply.update(dict.fromkeys(lacking))
        if reply or step.opening:
            have = self._fingerprints() if step.opening else None
            self._outbox.send(peer, Repair(tuple(reply), have))

    def _fingerprints(self) -> bytes:
        fingerprints = [entry.fingerprint for entry in self._store.counting()]
        return pack(f"!{len(fingerprints)}Q", *fingerprints)

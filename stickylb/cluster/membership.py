"""Who is in the cluster.

- An unknown member is admitted only once it answers a ping, so old records cannot revive the dead.
- Only a member raises its own incarnation. It does so to refute suspicion, and to supersede any
  record of a former process with its name.
- A peer's report that a member is dead at first only makes that member a suspect, because after a
  partition each side reports the other as dead.
- Seeds and dead members are pinged for ever, so a partition of any length heals.
"""

from collections.abc import Iterable
from itertools import chain
from random import Random
from typing import NamedTuple

import mmh3
from msgspec.structs import replace

from stickylb.cluster import records
from stickylb.cluster.author import Author
from stickylb.cluster.detector import INTERVAL, Detector
from stickylb.cluster.messages import Ack, IndirectAck, Ping, PingRequest
from stickylb.cluster.outbox import Outbox, Outgoing
from stickylb.cluster.records import Entry, Member, MemberState
from stickylb.cluster.store import Store

HELPERS = 3  # members asked to ping for us
REPLY_WITHIN = 3.0
ADMIT_WITHIN = 1.5
HEARSAY_FOR = 2.0
FORGET_AFTER = 300.0
RETRIES = 3  # pings in each round to silent seeds, and as many to dead members
MOST_LIVE = 1024
MOST_GONE = 256  # dead or left, and not yet forgotten
MOST_LOST = 32  # dead and forgotten, but still pinged


class _Asked(NamedTuple):
    at: float
    address: str
    on_behalf: tuple[Member, int] | None = None


class Membership:
    def __init__(self, author: Author, store: Store, outbox: Outbox, rng: Random) -> None:
        self._author = author
        self.seeds: list[str] = []
        self.needed_incarnation = 0
        self.elder_twin: Member | None = None  # another process with a better claim to our name
        self._store, self._outbox, self._rng = store, outbox, rng
        self._detector = Detector(rng)
        self._asked: dict[int, _Asked] = {}
        self._candidates: dict[str, tuple[float, Member]] = {}
        self._since: dict[str, float] = {}  # when each suspect, dead or left member became so
        self._reported_dead: dict[str, Entry] = {}
        self._lost: dict[str, Entry] = {}
        self._answers_at: dict[str, str] = {}  # who last answered at a seed's address
        self._twins: set[int] = set()
        self._next_round = 0.0
        self._retried = 0
        self._peers: list[Member] | None = None

    @property
    def me(self) -> Member:
        return self._author.me

    @property
    def admitting(self) -> bool:
        return bool(self._candidates)

    @property
    def peers(self) -> list[Member]:
        """The other live members, in the order in which they follow this one."""
        if self._peers is None:
            mine = mmh3.hash(self.me.node)
            others = (member for member in self._store.live() if member.node != self.me.node)
            self._peers = sorted(others, key=lambda m: ((mmh3.hash(m.node) - mine) % 2**32, m.node))
        return self._peers

    def dead(self) -> list[Member]:
        """The dead members, beginning with those that are forgotten but still pinged."""
        known = chain((entry.record for entry in self._lost.values()), self._store.members.values())
        return [each for each in known if isinstance(each, Member) and each.state == "dead"]

    def silent_seeds(self) -> list[str]:
        """The seeds at which no live member, this one included, is known to be."""
        taken = {member.address for member in (self.me, *self.peers)}
        return [
            seed
            for seed in self.seeds
            if seed not in taken
            and (node := self._answers_at.get(seed, "")) != self.me.node
            and not self._store.is_live(node)
        ]

    # What we hear.

    def outbid(self, incarnation: int) -> None:
        self.needed_incarnation = max(self.needed_incarnation, incarnation + 1)

    def hear(self, member: Member, entry: Entry, now: float, answered: bool = False) -> None:
        """Merge a member's record. `answered` says that the member has just replied to a ping."""
        if member.node == self.me.node:
            return self._hear_of_self(member, now)
        known = self._known(member.node)
        if not member.incarnation or (known is not None and not entry.beats(known)):
            return None
        current = self._store.members.get(member.node)
        if current is None and not member.live:
            self._candidates.pop(member.node, None)
        elif current is None and not answered:
            self._consider(member, now)
        elif current is not None and current.live and member.state == "dead":
            self._reported_dead[member.node] = entry
            if current.version < (suspect := replace(member, state="suspect")).version:
                self._record(records.encode(suspect), now, "a peer says that it is dead")
                self._ping(member.address, member.node, now)
            self._believe_deaths(now)
        elif current is not None or len(self.peers) < MOST_LIVE:
            self._record(entry, now, "it answers" if answered else "a peer says so")
        return None

    def excuse(self, member: Member, now: float) -> None:
        """Allow silence from a member that has announced a restart."""
        if self._store.is_live(member.node):
            self._detector.excuse(member.node, now)

    @property
    def lost(self) -> list[Entry]:
        return list(self._lost.values())

    def resume(self, lost: Iterable[Entry], now: float) -> None:
        """Continue with the members that the process before a restart left in the store."""
        self._since = {m.node: now for m in self._store.members.values() if m.state != "alive"}
        self._lost = {entry.record.node: entry for entry in lost}
        self._peers = None

    def _hear_of_self(self, member: Member, now: float) -> None:
        foreign = member.boot != self.me.boot
        if member.incarnation >= self.me.incarnation and (foreign or member.state != "alive"):
            self.outbid(member.incarnation)
        if foreign and member.live and member.address != self.me.address:
            # This is our former process at an old address or, if it answers, a live one with our
            # name.
            self._consider(member, now)

    def _consider(self, member: Member, now: float) -> None:
        if member.node not in self._candidates and len(self._candidates) < MOST_LIVE:
            self._candidates[member.node] = now, member
            self._ping(member.address, member.node, now)

    def on_ping(self, member: Member, sender: Entry, ping: Ping) -> None:
        known = self._known(member.node)
        about = known.raw if known is not None and known.raw != sender.raw else None
        self._outbox.send(member, Ack(ping.serial, self._store.digest(), about))

    def on_ack(self, member: Member, sender: Entry, ack: Ack, now: float) -> bool:
        """Whether this answers a ping of ours."""
        asked = self._asked.pop(ack.serial, None)
        if asked is None:
            return False
        if asked.address in self.seeds:
            self._answers_at[asked.address] = member.node
        if asked.on_behalf is not None:
            self._outbox.send(asked.on_behalf[0], IndirectAck(asked.on_behalf[1], sender.raw))
        self._answered(member, sender, now, direct=True)
        return True

    def on_ping_request(self, sender: Member, request: PingRequest, now: float) -> None:
        if target := self._store.members.get(request.node):
            self._ping(target.address, target.node, now, (sender, request.serial))

    def on_indirect_ack(self, ack: IndirectAck, now: float) -> None:
        entry = records.decode(ack.member)
        if self._asked.pop(ack.serial, None) and entry and isinstance(entry.record, Member):
            self._answered(entry.record, entry, now, direct=False)

    def _answered(self, member: Member, entry: Entry, now: float, direct: bool) -> None:
        if member.node != self.me.node:
            self.hear(member, entry, now, answered=True)
            self._detector.heard(member.node, now, direct)
            self._candidates.pop(member.node, None)
        elif member.boot != self.me.boot and member.live:
            self._candidates.pop(member.node, None)
            if _seniority(member) < _seniority(self.me):
                self.elder_twin = member
            elif member.boot not in self._twins:
                self._twins = {member.boot}
                message = "another balancer has this node name, and will stop"
                self._outbox.notice("error", message, node=member.node, address=member.address)

    # What we do as time passes.

    def tick(self, now: float, stalled: bool) -> None:
        if stalled:
            self._detector.allow_for_stall(now)
            self._since = dict.fromkeys(self._since, now)
            self._reported_dead.clear()
            self._candidates.clear()
        self._asked = {serial: a for serial, a in self._asked.items() if now - a.at < REPLY_WITHIN}
        self._ping_candidates(now)
        self._believe_deaths(now)
        new_round = now >= self._next_round
        for node, finding in self._detector.judge(now):
            member = self._store.members[node]
            if finding == "dead" or (finding == "suspect" and member.state == "alive"):
                self._accuse(member, finding, now)
            if finding != "dead":
                self._ping(member.address, node, now)
                self._ping_indirectly(member, now)
        if new_round:
            self._next_round = max(self._next_round + INTERVAL, now + INTERVAL / 2)
            for node in self._detector.round([peer.node for peer in self.peers], now):
                self._ping(self._store.members[node].address, node, now)
            self._forget(now)
        if new_round or not self.me.incarnation:
            self._retry(now)

    def _ping_candidates(self, now: float) -> None:
        for node, (since, member) in list(self._candidates.items()):
            if now - since < ADMIT_WITHIN:
                self._ping(member.address, node, now)
                if node != self.me.node:
                    self._ping_indirectly(member, now)
                continue
            del self._candidates[node]
            if node != self.me.node:
                message = "a member does not answer at the address that it advertises"
                self._outbox.notice("warning", message, member=node, address=member.address)

    def _accuse(self, member: Member, state: MemberState, now: float) -> None:
        reason = "it answers neither us nor the peers we asked"
        self._record(records.encode(replace(member, state=state)), now, reason)

    def _believe_deaths(self, now: float) -> None:
        for node, entry in list(self._reported_dead.items()):
            if not entry.beats(self._store.entries[entry.record.key]):
                del self._reported_dead[node]
            elif now - self._since[node] >= HEARSAY_FOR:
                self._record(entry, now, "a peer says so, and it has not objected")

    def _retry(self, now: float) -> None:
        seeds = [(seed, None) for seed in self.silent_seeds()]
        remembered = (entry.record for entry in self._lost.values())
        gone = chain((self._store.members[node] for node in self._since), remembered)
        dead = [(m.address, m.node) for m in gone if isinstance(m, Member) and m.state == "dead"]
        for address, node in chain(self._in_turn(seeds), self._in_turn(dead)):
            self._ping(address, node, now)
        self._retried += RETRIES
        self._answers_at = {s: self._answers_at[s] for s in self.seeds if s in self._answers_at}

    def _in_turn(self, targets: Iterable[tuple[str, str | None]]) -> list[tuple[str, str | None]]:
        among = list(targets)
        return [among[(self._retried + i) % len(among)] for i in range(min(RETRIES, len(among)))]

    def _forget(self, now: float) -> None:
        gone = [node for node in self._since if not self._store.is_live(node)]
        for index, node in enumerate(gone):
            if index < len(gone) - MOST_GONE or now - self._since[node] >= FORGET_AFTER:
                member = self._store.members[node]
                if member.state == "dead":
                    self._lost[node] = self._store.entries[member.key]
                self._store.forget(member)
                del self._since[node]
                self._reported_dead.pop(node, None)
        for node in list(self._lost)[:-MOST_LOST]:
            del self._lost[node]

    # Helpers.

    def _known(self, node: str) -> Entry | None:
        return self._store.entries.get(("member", node)) or self._lost.get(node)

    def _record(self, entry: Entry, now: float, reason: str) -> None:
        member = entry.record
        assert isinstance(member, Member)
        node, before = member.node, self._store.members.get(member.node)
        self._store.merge(entry)
        if self.me.incarnation:
            self._outbox.spread(entry)
        self._peers = None
        self._lost.pop(node, None)
        self._candidates.pop(node, None)
        if before is None or before.version != member.version:
            self._since.pop(node, None)
        if member.state != "alive":
            self._since.setdefault(node, now)
        if not member.live:
            self._detector.forget(node)
        elif before is not None and member.incarnation > before.incarnation:
            self._detector.heard(node, now, direct=False)
        if before is None or before.state != member.state:
            level = "info" if member.state in ("alive", "left") else "warning"
            reason = "it said so" if member.state == "left" else reason
            message = "member has left" if member.state == "left" else f"member is {member.state}"
            self._outbox.notice(level, message, member=node, address=member.address, reason=reason)

    def _ping(
        self,
        address: str,
        node: str | None,
        now: float,
        on_behalf: tuple[Member, int] | None = None,
    ) -> None:
        known = None if node is None else self._known(node)
        accused = known and isinstance(known.record, Member) and known.record.state != "alive"
        serial = self._expect(_Asked(now, address, on_behalf))
        ping = Ping(serial, known.raw if known and accused else None)
        self._outbox.messages.append(Outgoing(address, node, ping))

    def _ping_indirectly(self, member: Member, now: float) -> None:
        peers = self.peers
        chosen = self._rng.sample(peers, min(HELPERS + 1, len(peers)))
        for helper in [peer for peer in chosen if peer.node != member.node][:HELPERS]:
            serial = self._expect(_Asked(now, member.address))
            self._outbox.send(helper, PingRequest(serial, member.node))

    def _expect(self, asked: _Asked) -> int:
        serial = self._rng.getrandbits(32)
        self._asked[serial] = asked
        return serial


def _seniority(member: Member) -> tuple[bool, int, int]:
    return not member.incarnation, member.since, member.boot

"""Waiting for a round trip to every peer that keeps up.

Questions are numbered, and the answer to one also answers all before it, so many waits share one
round trip. A peer that answers too late, or whose stream closes, is *lagging*: nobody waits for it
until it has answered a later question in time.
"""

import math
from collections import deque
from collections.abc import Collection, Hashable
from typing import Generic, NamedTuple, TypeVar

_TRIALS_APART = 0.1
MOST_WAITING = 10_000

_Peer = TypeVar("_Peer", bound=Hashable)


class Done(NamedTuple):
    ticket: int
    by_all: bool  # every peer answered


class _Waiting(NamedTuple):
    ticket: int
    question: int
    deadline: float


class _Trial(NamedTuple):
    """The question that tests whether a lagging peer has recovered, or zero, and when it was
    asked."""

    question: int = 0
    asked: float = -math.inf


class Rounds(Generic[_Peer]):
    def __init__(self, within: float) -> None:
        self._within = within
        self._numbered = 0
        self.latest = 0  # the last question that somebody has waited for
        self._waiting: deque[_Waiting] = deque()
        self._answered: dict[_Peer, int] = {}
        self.lagging: dict[_Peer, _Trial] = {}
        self.patient_until = -math.inf  # until then even those that lag are waited for

    @property
    def next_due(self) -> float:
        return self._waiting[0].deadline if self._waiting else math.inf

    def wait(self, ticket: int, now: float) -> None:
        self.latest = self._numbered = self._numbered + 1
        self._waiting.append(_Waiting(ticket, self.latest, now + self._within))

    def question_for(self, peer: _Peer, asked: int, now: float) -> int:
        """What to ask a peer now, or zero. `asked` is the last question on its stream."""
        trial = self.lagging.get(peer)
        if trial is None:
            return self.latest if self.latest > asked else 0
        if trial.question or now < trial.asked + _TRIALS_APART:
            return 0
        self._numbered += 1
        self.lagging[peer] = _Trial(self._numbered, now)
        return self._numbered

    def answered(self, peer: _Peer, question: int, now: float) -> None:
        self._answered[peer] = question
        trial = self.lagging.get(peer)
        if trial is not None and 0 < trial.question <= question:
            if now - trial.asked <= self._within:
                del self.lagging[peer]
            else:
                self.lagging[peer] = _Trial(0, trial.asked)

    def lose(self, peer: _Peer) -> None:
        """Mark a peer as lagging, because its stream has closed and its open questions are lost."""
        self.lagging[peer] = _Trial()

    def settle(self, peers: Collection[_Peer], now: float) -> list[Done]:
        """The waits that are over. `peers` are all that are live."""
        for known in self._answered, self.lagging:
            for gone in [peer for peer in known if peer not in peers]:
                del known[gone]
        done = []
        while self._waiting:
            ticket, question, deadline = self._waiting[0]
            missing = [peer for peer in peers if self._answered.get(peer, 0) < question]
            is_patient = now < self.patient_until
            awaited = [peer for peer in missing if is_patient or peer not in self.lagging]
            if now >= deadline:
                self.lagging = dict.fromkeys(awaited, _Trial()) | self.lagging
            elif awaited and len(self._waiting) <= MOST_WAITING:
                break
            done.append(Done(ticket, not missing))
            self._waiting.popleft()
        return done

"""The cluster's verdict on one backend, derived from the votes in the store."""

from collections.abc import Sequence
from statistics import median_high
from typing import NamedTuple

from stickylb.cluster.records import NO_CONDITIONS, Conditions, Vote
from stickylb.routing.view import State


class Verdict(NamedTuple):
    state: State
    seats: int
    votes: list[Vote]  # the votes that count: at most one for each seat
    damped: bool = False  # it is down only for having flapped, and so keeps its sessions
    conditions: Conditions = NO_CONDITIONS  # of a backend that is up

    @property
    def unreachable(self) -> bool:
        """Whether no connection to the backend can be made, so that a request would fail over."""
        return self.state == "down" and all(v.unreachable for v in self.votes if not v.passing)

    @property
    def silent(self) -> bool:
        """Whether every observer's probes time out. The first release's votes never report that."""
        return self.state == "down" and bool(self.votes) and all(v.silent for v in self.votes)

    @property
    def reason(self) -> str:
        """Such as "by 3 of 3 observers: connection refused"."""
        agreeing = [vote for vote in self.votes if vote.passing == (self.state == "up")]
        if not agreeing:
            return "no observer has voted yet"
        reasons = "; ".join(dict.fromkeys(vote.reason for vote in agreeing))
        if self.damped:
            reasons += "; it passes again, and is held down for flapping"
        return f"by {len(agreeing)} of {self.seats} observer{'s' * (self.seats != 1)}: {reasons}"


def agreed_conditions(votes: Sequence[Vote]) -> Conditions:
    """The conditions that a majority of the votes set. A down vote counts towards Busy and
    Failing."""
    passing = [vote.conditions for vote in votes if vote.passing]
    if all(each is NO_CONDITIONS for each in passing):
        return NO_CONDITIONS

    def is_agreed(count: int) -> bool:
        return count > 0 and 2 * (count + len(votes) - len(passing)) > len(votes)

    failing = [each for each in passing if each.failing]
    found = Conditions(
        busy=is_agreed(sum(each.busy for each in passing)),
        failing=is_agreed(len(failing)),
        proven=is_agreed(sum(each.proven for each in failing)),
        trial=failing[0].trial if failing else 0,
        full=2 * sum(each.full for each in passing) > len(passing),
        admits=median_high(each.admits for each in passing),
    )
    return found if found.names else NO_CONDITIONS

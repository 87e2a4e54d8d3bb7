"""From the observers' votes to one verdict.

A *seat* is the place of one observer, so a lone balancer has one seat.

A seat is empty for a moment whenever an observer dies, joins or raises its incarnation. The
rules are such that an empty seat alone never turns a usable backend into an unusable one.
"""

from collections.abc import Collection
from functools import lru_cache
from typing import Literal

import mmh3


@lru_cache(maxsize=16384)
def rank(backend: str, node: str) -> tuple[int, str]:
    """The live balancers that rank lowest for a backend are its observers."""
    return mmh3.hash(f"{backend}\0{node}", 0, False), node


def decide(
    seats: int, votes: Collection[bool], lapsed: Collection[bool]
) -> Literal["up", "down", "unknown"]:
    """The verdict of at most `seats` current votes, true for passing.

    `lapsed` votes were current a moment ago. They are considered only while a seat is empty, and
    never outweigh a passing vote.
    """
    if 2 * (len(votes) - sum(votes)) > seats:
        return "down"
    if any(votes) or (len(votes) < seats and any(lapsed)):
        return "up"
    return "down" if votes or lapsed else "unknown"

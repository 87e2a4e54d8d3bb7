"""The order in which a request tries backends, given a ring and its tiers."""

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from typing import Protocol

from stickylb.routing.ring import Ring, owner_at, walk


class Gate(Protocol):
    """A gate lets a backend of a later tier join the first tier, for some of the ring's
    positions."""

    @property
    def offset(self) -> int: ...
    @property
    def percent(self) -> int: ...


class Tiers:
    """Every backend of a tier comes before any of the next, each tier in preference order."""

    __slots__ = ("eligible", "gates", "ring", "tiers")

    def __init__(
        self, ring: Ring, tiers: Sequence[Collection[str]], gates: Mapping[str, Gate]
    ) -> None:
        self.gates = gates
        # Interned names are compared by identity, which spares a large pool some cache misses.
        self.ring, self.tiers = ring, [set(map(sys.intern, tier)) for tier in tiers if tier]
        # The backends among which newcomers are placed, wherever they are on the ring.
        self.eligible = self.tiers[0] if self.tiers else set()

    def first_tier(self, position: int) -> Set[str]:
        gates = self.gates.items()
        admitted = {name for name, gate in gates if (position + gate.offset) % 100 < gate.percent}
        return self.eligible | admitted if admitted else self.eligible

    def first(self, position: int) -> str | None:
        """The first of `order`, without the cost of a walk when the owner will do."""
        if not self.eligible:
            return None
        owner = owner_at(self.ring, position)
        return owner if owner in self.eligible else next(self.order(position))

    def order(self, position: int, pinned: str | None = None) -> Iterator[str]:
        """The backends to try, found only as far as they are read."""
        if pinned is not None:
            yield pinned
        first = self.first_tier(position)
        for tier in first, *self.tiers[1:]:
            for name in walk(self.ring, position):
                if name in tier and name != pinned and (tier is first or name not in first):
                    yield name

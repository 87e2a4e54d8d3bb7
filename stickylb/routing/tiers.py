"""The order in which a request tries backends, for whoever has a ring and its tiers."""

import sys
from collections.abc import Collection, Iterator, Sequence

from stickylb.routing.ring import Ring, owner_at, walk


class Tiers:
    """Every backend of a tier comes before any of the next, each tier in preference order."""

    __slots__ = ("eligible", "ring", "tiers")

    def __init__(self, ring: Ring, tiers: Sequence[Collection[str]]) -> None:
        # Interned names are compared by identity, which spares a large pool some cache misses.
        self.ring, self.tiers = ring, [set(map(sys.intern, tier)) for tier in tiers if tier]
        # The backends among which newcomers are placed.
        self.eligible = self.tiers[0] if self.tiers else set()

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
        for tier in self.tiers:
            for name in walk(self.ring, position):
                if name in tier and name != pinned:
                    yield name

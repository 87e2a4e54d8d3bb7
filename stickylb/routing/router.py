"""Where a request goes: a pure function of a pool's view, its ring and the client's key.

A hold or a cookie *pins* a client to a backend, which it names by a token. The order is:

1. the pinned backend, unless it is released;
2. the usable backends, in the key's preference order;
3. the others, because a wrong verdict must not become an outage: first those that are not up,
   then the draining, and then those that were drained by force.
"""

from functools import lru_cache
from hashlib import sha256

from stickylb.routing.ring import Ring
from stickylb.routing.tiers import Tiers
from stickylb.routing.view import View


@lru_cache(maxsize=16384)
def token(pool: str, backend: str) -> int:
    """What stands for a backend in a hold and, as 16 hex digits, in our cookie."""
    return int.from_bytes(sha256(f"{pool}/{backend}".encode()).digest()[:8])


class Router(Tiers):
    __slots__ = ("named", "pinned", "pool", "view")

    def __init__(self, pool: str, view: View, ring: Ring) -> None:
        self.pool, self.view = pool, view
        self.named = {token(pool, name): name for name in view.backends}
        self.pinned = {
            t: name for t, name in self.named.items() if not view.backends[name].released
        }
        tiers: tuple[set[str], ...] = (set(), set(), set(), set())
        for name in ring.backends:
            backend = view.backends[name]
            tier = 2 + backend.evicted if backend.draining else 0 if backend.usable else 1
            tiers[tier].add(name)
        super().__init__(ring, tiers)

    def cause(self, pin: int) -> str:
        """Why a session left the backend that `pin` stands for."""
        backend = self.view.backends.get(self.named.get(pin, ""))
        if backend is None:
            return "removed"
        return "drain" if backend.evicted else "down" if backend.released else "failover"

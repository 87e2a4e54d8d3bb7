"""Where a request goes: a pure function of a pool's view, its ring and the client's key.

A hold or a cookie *pins* a client to a backend, which it names by a token. The order is:

1. the pinned backend, unless it is released;
2. the usable backends, in the key's preference order: the open ones, then the full, the warming
   and the busy; and then the backups, in the same way;
3. the others, because a wrong verdict must not become an outage: first the failing, then those that
   are not up, then the draining, and then those that were drained by force.

A backend that is warming or failing has a *gate*, which puts it among the open backends for some of
the ring's positions.
"""

from collections import defaultdict
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

from stickylb.routing.ring import Ring
from stickylb.routing.tiers import Tiers
from stickylb.routing.view import Avoidance, BackendView, View

_AVOIDED = {"full": 1, "warming": 2, "busy": 3}


@lru_cache(maxsize=16384)
def token(pool: str, backend: str) -> int:
    """What stands for a backend in a hold and, as 16 hex digits, in our cookie."""
    return int.from_bytes(sha256(f"{pool}/{backend}".encode()).digest()[:8])


class _Tier(NamedTuple):
    unfit: int
    backup: bool
    avoided: int


def _tier(of: BackendView) -> _Tier:
    cause = of.avoided.cause if of.avoided else ""
    if of.draining:
        return _Tier(3 + of.evicted, False, 0)
    unfit = 2 if of.state != "up" else int(cause == "failing")
    return _Tier(unfit, of.backend.backup, _AVOIDED.get(cause, 0))


class Router(Tiers):
    __slots__ = ("gated_shares", "named", "overflow", "pinned", "pool", "view")

    def __init__(self, pool: str, view: View, ring: Ring) -> None:
        self.pool, self.view = pool, view
        self.named = {token(pool, name): name for name in view.backends}
        self.pinned = {
            t: name for t, name in self.named.items() if not view.backends[name].released
        }
        tiers: defaultdict[_Tier, set[str]] = defaultdict(set)
        for name in ring.backends:
            tiers[_tier(view.backends[name])].add(name)
        order = sorted(tiers)
        # A backup gets no gate and no overflow unless the first tier is itself made of backups.
        behind = (
            name for tier in order[1:] if tier.backup <= order[0].backup for name in tiers[tier]
        )
        gates: dict[str, Avoidance] = {}
        # Avoided backends that may still give a free slot to a request that is not pinned.
        self.overflow: list[str] = []
        for name in sorted(behind):
            avoided = view.backends[name].avoided if view.backends[name].usable else None
            if avoided is not None and avoided.percent:
                gates[name] = avoided
            elif avoided is not None:
                self.overflow.append(name)
        super().__init__(ring, [tiers[tier] for tier in order], gates)
        self.gated_shares = self._gated_shares()

    def _gated_shares(self) -> dict[str, float]:
        """The share of newcomers that each gate lets in, as the weights would have it."""
        if not self.gates:
            return {}
        backends = self.view.backends
        rest = sum(backends[name].backend.weight for name in self.eligible)
        shares = dict.fromkeys(self.gates, 0.0)
        for position in range(100):
            admitted = self.first_tier(position) - self.eligible
            total = rest + sum(backends[name].backend.weight for name in admitted)
            for name in admitted:
                shares[name] += backends[name].backend.weight / total / 100
        return shares

    def share_of(self, name: str, without_gates: float) -> float:
        gated = self.gated_shares
        return gated.get(name) or without_gates * (1 - sum(gated.values()))

    def cause(self, pin: int) -> str:
        """Why a session left the backend that `pin` stands for."""
        backend = self.view.backends.get(self.named.get(pin, ""))
        if backend is None:
            return "removed"
        return "drain" if backend.evicted else "down" if backend.released else "failover"

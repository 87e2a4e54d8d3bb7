"""Logging, once each, when the balancers' files drift apart and when a pool outgrows its ring."""

from stickylb.cluster.derived import DerivedState
from stickylb.cluster.outbox import Outbox


class PoolNotices:
    def __init__(self, derived: DerivedState, outbox: Outbox) -> None:
        self._derived, self._outbox = derived, outbox
        self._drift: list[str] = []
        self._excess: dict[str, list[str]] = {}

    def review(self) -> None:
        """Call this when the pools have changed."""
        drift, notice = self._derived.drift, self._outbox.notice
        if drift and drift != self._drift:
            notice("warning", "the balancers' files have drifted apart", reason="; ".join(drift))
        elif self._drift and not drift:
            notice("info", "the balancers' files agree again")
        excess = {name: pool.excess for name, pool in self._derived.pools.items() if pool.excess}
        for name, left_out in excess.items():
            if left_out != self._excess.get(name):
                message = "a pool is too large for its ring; lower ring.vnodes"
                notice("error", message, pool=name, left_out=len(left_out), first=left_out[0])
        self._drift, self._excess = drift, excess

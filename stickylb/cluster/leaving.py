"""Backends that have vanished from the files or from DNS, but may still have sessions.

Each balancer keeps such a backend in its own listing until the backend is dead, or idle on that
balancer. So the backend stays in the pool, though off the ring, until it is idle everywhere.
"""

from stickylb.cluster.derived import DerivedState
from stickylb.cluster.records import BackendId
from stickylb.cluster.union import UnitedPool
from stickylb.settings import MAX_BACKENDS, Backend

HOLDS_QUIET = 2.0  # long enough for the last holds to arrive from peers
# The default if `hold` is not set. It is long, as no table says which clients still have a cookie.
COOKIES_QUIET = 60.0


class Leaving:
    def __init__(self, derived: DerivedState) -> None:
        self._derived = derived
        self._before: dict[str, UnitedPool] = {}
        self._kept: dict[BackendId, tuple[Backend, float]] = {}  # each with its time of last use
        self._adopted: set[BackendId] = set()  # kept, and not yet in our listing
        self._changed = False

    def of(self, pool: str) -> tuple[Backend, ...]:
        return tuple(backend for (of, _), (backend, _) in self._kept.items() if of == pool)

    def kept(self) -> list[tuple[str, Backend]]:
        return [(pool, backend) for (pool, _), (backend, _) in self._kept.items()]

    def adopt(self, key: BackendId, backend: Backend, now: float) -> None:
        """Keep a backend that the pool may no longer have."""
        self._keep(key, backend, now)
        self._adopted.add(key)

    def in_use(self, key: BackendId, now: float) -> None:
        pool = self._derived.pools.get(key[0])
        if pool is not None and key[1] in pool.leaving:
            self._keep(key, pool.backends[key[1]], now)

    def allow_for_stall(self, now: float) -> None:
        """Restart every idle timer, as this process was stalled and could not see any use."""
        self._kept = {key: (backend, now) for key, (backend, _) in self._kept.items()}

    def update(self, pools_changed: bool, now: float) -> bool:
        """Says whether the backends that we keep have changed."""
        pools = self._derived.pools
        if pools_changed:
            for name in pools.keys() & self._before.keys():
                old, new = self._before[name], pools[name]
                for vanished in sorted(old.listed.keys() - new.listed.keys()):
                    if vanished in old.backends and _quiet(new) is not None:
                        self.adopt((name, vanished), old.listed[vanished], now)
            # Also keep backends that were leaving before we first saw the pool. Otherwise they
            # would be dropped when the peers that list them stop.
            for name in sorted(pools.keys() - self._before.keys()):
                for leaving in sorted(pools[name].leaving):
                    self.in_use((name, leaving), now)
            self._before = pools
        for key, (_, used) in list(self._kept.items()):
            if key not in self._adopted and not self._is_wanted(key, now - used):
                del self._kept[key]
                self._changed = True
        self._adopted.clear()
        changed, self._changed = self._changed, False
        return changed

    def _keep(self, key: BackendId, backend: Backend, now: float) -> None:
        if key in self._kept or len(self._kept) < MAX_BACKENDS:
            self._changed |= key not in self._kept
            self._kept[key] = backend, now

    def _is_wanted(self, key: BackendId, idle: float) -> bool:
        pool = self._derived.pools.get(key[0])
        if pool is None or key[1] not in pool.leaving:
            return False
        verdict = self._derived.verdicts[key]
        # A backend that is down but still accepts connections keeps its sessions for `grace`.
        released = self._derived.views[key[0]].backends[key[1]].released
        gone = verdict.unreachable or (verdict.state == "down" and released)
        return idle < (_quiet(pool) or 0) and not gone


def _quiet(pool: UnitedPool) -> float | None:
    sticky = pool.ruling.sticky
    if sticky.by == "cookie":
        return sticky.hold or COOKIES_QUIET
    return HOLDS_QUIET if pool.ruling.holding or (sticky.hold and sticky.by != "none") else None

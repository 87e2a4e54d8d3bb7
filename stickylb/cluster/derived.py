"""What follows from the store: the pools, the verdicts and the views. Balancers with the same
records derive the same state.

The one use of a clock is `grace`, which each balancer times from when it learned the verdict.
"""

import math
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from stickylb.cluster import capabilities, union
from stickylb.cluster.records import BackendId, Member, Record, Vote
from stickylb.cluster.store import Store
from stickylb.cluster.union import UnitedPool
from stickylb.health.verdict import decide, rank
from stickylb.routing.view import BackendView, State, View
from stickylb.settings import Health


class Verdict(NamedTuple):
    state: State
    seats: int
    votes: list[Vote]  # those that fill the seats
    damped: bool = False  # it is down only for having flapped, and so keeps its sessions

    @property
    def unreachable(self) -> bool:
        """Whether a request that is sent there would go on to the next backend."""
        return self.state == "down" and all(v.unreachable for v in self.votes if not v.passing)

    @property
    def silent(self) -> bool:
        """Whether no observer gets any answer. The first release's votes never say so."""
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


class Update(NamedTuple):
    """What catching up with the store has changed."""

    backends: set[BackendId]  # those whose observers may have changed
    pools: bool  # they were worked out afresh, for a change of files, members or overrides
    views: bool


class DerivedState:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.pools: dict[str, UnitedPool] = {}
        self.verdicts: dict[BackendId, Verdict] = {}
        self.views: dict[str, View] = {}  # replaced, never changed
        self.drift: list[str] = []
        self.unattended: set[BackendId] = set()  # in a pool, with no vote that counts
        self._live: list[str] = []
        self._all_damp = False  # every live member reads `Vote.damped`
        self._health: dict[tuple[str, str], Health] = {}  # by pool and member
        self._down_since: dict[BackendId, float] = {}
        self._silent_since: dict[BackendId, float] = {}
        self._serving_since: dict[str, float] = {}  # since when a pool has had a usable backend
        self._next_release = math.inf

    def update(self, changes: Iterable[Record], now: float) -> Update:
        """Catch up with the store."""
        touched, reshaped, new_views, new_members = set(), False, False, False
        for record in changes:
            if isinstance(record, Vote):
                touched.add((record.pool, record.backend))
            else:
                reshaped, new_members = True, new_members or isinstance(record, Member)
        if reshaped:
            rules, old = (self._all_damp, self._health), self.pools
            self._unite()
            # Most changes of a file concern few of the backends, and a pool can have thousands.
            everything = new_members or rules != (self._all_damp, self._health)
            for name in old.keys() | self.pools.keys():
                had, has = (x[name].backends if name in x else {} for x in (old, self.pools))
                touched.update(
                    (name, b)
                    for b in had.keys() | has.keys()
                    if everything or had.get(b) != has.get(b)
                )
        for backend in touched:
            self._judge(backend, now)
        if touched or reshaped or now >= self._next_release:
            self._next_release = math.inf
            views = {name: self._view(name, pool, now) for name, pool in self.pools.items()}
            if views != self.views:
                self.views, new_views = views, True
        return Update(touched, reshaped, new_views)

    def timers(self) -> tuple[dict[BackendId, float], dict[str, float]]:
        """What `grace` is counted from, which is all that the records do not say.

        Silence is left out, as the next process's own probes must establish it afresh.
        """
        return self._down_since, self._serving_since

    def resume(self, down_since: dict[BackendId, float], serving_since: dict[str, float]) -> None:
        self._down_since, self._serving_since = down_since, serving_since

    def _unite(self) -> None:
        self._live = [member.node for member in self._store.live()]
        listings = union.listings_by_pool(self._store)
        self.pools = {name: union.unite(name, by, self._store) for name, by in listings.items()}
        self.drift = union.drift(listings)
        self._health = {(p, n): each.health for p, by in listings.items() for n, each in by.items()}
        members = union.capabilities_by_member(self._store)
        self._all_damp = not capabilities.lacking(members, [capabilities.DAMPING])
        self._serving_since = {p: t for p, t in self._serving_since.items() if p in self.pools}

    def _judge(self, backend: BackendId, now: float) -> None:
        self.unattended.discard(backend)
        pool = self.pools.get(backend[0])
        if pool is None or backend[1] not in pool.backends:
            self.verdicts.pop(backend, None)
            self._down_since.pop(backend, None)
            self._silent_since.pop(backend, None)
            return
        current, lapsed = [], []
        for vote in self._store.votes.get(backend, {}).values():
            if self._store.counts(vote):
                current.append(vote)
            else:
                lapsed.append(vote.passing)
        if not current:
            self.unattended.add(backend)
        seats = min(pool.ruling.health.observers, len(self._live))
        votes = sorted(current, key=lambda vote: rank(vote.backend, vote.node))[:seats]
        state = decide(seats, [vote.passing for vote in votes], lapsed)
        undamped = decide(seats, [vote.passing or vote.damped for vote in votes], lapsed)
        damped = self._all_damp and state == "down" != undamped
        verdict = self.verdicts[backend] = Verdict(state, seats, votes, damped)
        if state == "down" and not damped:
            self._down_since.setdefault(backend, now)
        else:
            self._down_since.pop(backend, None)
        if verdict.silent:
            self._silent_since.setdefault(backend, now)
        else:
            self._silent_since.pop(backend, None)

    def _view(self, name: str, pool: UnitedPool, now: float) -> View:
        sticky = pool.ruling.sticky
        backend_views = {
            b: BackendView(
                backend, self.verdicts[name, b].state, b in pool.leaving, b in pool.evicted
            )
            for b, backend in pool.backends.items()
        }
        # While nothing is usable no session is released, and grace starts again afterwards.
        # Otherwise the first backend to return would take every session for good.
        if any(backend_view.usable for backend_view in backend_views.values()):
            serving_since = self._serving_since.setdefault(name, now)
        else:
            self._serving_since.pop(name, None)
            serving_since = math.inf
        grace = sticky.grace if sticky.hold or pool.ruling.holding else 0.0
        for b, backend_view in backend_views.items():
            release = max(self._down_since.get((name, b), math.inf), serving_since) + grace
            if backend_view.evicted or self._has_come(release, now):
                # Even where sessions move at once, a short pause must not cost open connections.
                silent_since = max(self._silent_since.get((name, b), math.inf), serving_since)
                frozen = self._has_come(silent_since + sticky.grace, now)
                backend_views[b] = replace(backend_view, released=True, frozen=frozen)
        return View(
            pool.ruling.ring, sticky, backend_views, pool.ruling.holding, pool.ruling.learned_by
        )

    def _has_come(self, time: float, now: float) -> bool:
        """If it has not, the views are worked out again when it does."""
        if time > now:
            self._next_release = min(self._next_release, time)
        return time <= now

    def observes(self, node: str, backend: BackendId) -> bool:
        """Whether `node` ranks among the observers, or still fills the seat of one that does."""
        verdict = self.verdicts[backend]
        if any(vote.node == node for vote in verdict.votes):
            return True
        own = rank(backend[1], node)
        ahead = (other for other in self._live if rank(backend[1], other) < own)
        return len(list(islice(ahead, verdict.seats))) < verdict.seats

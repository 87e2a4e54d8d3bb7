"""Reviewing this observer's conditions against traffic, session counts and the time."""

import math
from collections.abc import Iterator, Mapping

from stickylb.cluster.derived import DerivedState
from stickylb.cluster.detector import RESTART_WITHIN
from stickylb.cluster.observer import Observer, Target
from stickylb.cluster.records import BackendId
from stickylb.cluster.verdict import Verdict
from stickylb.health.traffic import Traffic
from stickylb.routing.view import BackendView

_LAST_WORDS = 0.25  # seconds by which a peer's earlier messages may trail its restart notice


class Reviews:
    def __init__(
        self, derived: DerivedState, observer: Observer, own: Mapping[BackendId, Traffic]
    ) -> None:
        self._derived, self._observer, self._own = derived, observer, own
        self._timed: set[BackendId] = set()
        self._restarting: dict[str, float] = {}  # since when

    def hear(self, peer: str, restarts: bool, now: float) -> None:
        if restarts:
            self._restarting[peer] = now
        elif now - self._restarting.get(peer, now) > _LAST_WORDS:
            del self._restarting[peer]

    def stands_still(self, now: float) -> bool:
        """Whether a peer is restarting, during which Full and Warming do not change.

        That peer's workers get no updates, and its holds do not spread. Both conditions can wait.
        """
        self._restarting = {p: t for p, t in self._restarting.items() if now - t < RESTART_WITHIN}
        return bool(self._restarting)

    def take_timed(self) -> set[BackendId]:
        """The backends whose conditions may change with time alone, and so need a review."""
        timed, self._timed = self._timed, set()
        return timed

    def review(self, backend: BackendId, target: Target, has_peers: bool, now: float) -> None:
        view, verdict = self._derived.views[backend[0]], self._derived.verdicts[backend]
        backend_view, failing = view.backends[backend[1]], target.failing
        if target.was_up is None and not target.moved:
            self._adopt(backend, target, verdict, now)
        heard = failing.traffic.heard
        target.busy.review(target.opinion.passing is not False, heard, view.sticky.grace, now)
        # An observer asks its peers about answers through its vote, so it cannot judge failing
        # until it has a vote.
        if target.opinion.confirmed:
            failing.review(target.is_up, now)
        is_serving = verdict.state == "up" and not backend_view.released
        if target.is_up and not target.was_up:
            self._came_up(backend[0], target, verdict, backend_view, now)
        # The backend has lost its sessions, so it will warm up from the start when it recovers.
        elif failing.holds and backend_view.released:
            target.warming.begin(now)
        elif target.warming.percent < verdict.conditions.admits and is_serving and not target.moved:
            # Catch up with the verdict, which would otherwise fall back if another observer were
            # lost.
            target.warming.begin(now, verdict.conditions.admits)
        target.was_up = target.is_up
        is_held_back = not backend_view.usable or self.stands_still(now)
        target.warming.review(view.sticky.slow_start, is_held_back, now)
        if not (view.sticky.max_load and target.is_up and _takes_newcomers(backend_view)):
            target.full.holds = False
        target.asks = has_peers and (failing.is_watching or target.busy.is_watching(now))
        if failing.is_watching or (target.is_up and target.warming.percent < 100):
            self._timed.add(backend)

    def _adopt(self, backend: BackendId, target: Target, verdict: Verdict, now: float) -> None:
        """Start a new observer from the verdict's conditions, which come from the other observers
        or from its own former process."""
        if verdict.conditions.busy and not target.opinion.confirmed:
            target.opinion.passing = False
            target.busy.adopt(now)
        if verdict.conditions.failing:
            target.failing.adopt(verdict.conditions.proven, verdict.conditions.trial, now)
        if own := self._own.get(backend):
            target.failing.traffic.add(own.heard, own.answered, own.failures.values())
        target.full.holds = verdict.conditions.full

    def _came_up(
        self, pool: str, target: Target, verdict: Verdict, view: BackendView, now: float
    ) -> None:
        if (
            verdict.state == "up"
            and not view.released
            and (target.was_up is None or not target.moved)
        ):
            target.warming.begin(now, verdict.conditions.admits)
        # Warm up only if the pool was already serving. Backends that start together have no other
        # backend to take their newcomers meanwhile.
        elif self._derived.serving_since(pool) <= target.passing_since < math.inf:
            target.warming.begin(now)
        else:
            target.warming.begin(now, 100)

    def count(self, pool: str, held: Mapping[str, int], now: float) -> Iterator[BackendId]:
        """Review Full from each backend's session count. Yields the backends whose votes change."""
        view = self._derived.views.get(pool)
        if view is None or not view.sticky.max_load or self.stands_still(now):
            return
        # A backend that is closed to newcomers gets no share, or all the others would seem full.
        sharing = [each.backend for each in view.backends.values() if _takes_newcomers(each)]
        for backup in False, True:
            weights = {each.name: each.weight for each in sharing if each.backup == backup}
            total, whole = sum(held.get(name, 0) for name in weights), sum(weights.values())
            for name, weight in weights.items():
                if (target := self._observer.targets.get((pool, name))) and target.voting:
                    was = target.full.holds
                    count, share = held.get(name, 0), weight / whole
                    target.full.review(count, total, share, view.sticky.max_load, now)
                    if target.full.holds != was:
                        yield pool, name


def _takes_newcomers(view: BackendView) -> bool:
    """Whether the backend takes newcomers, or would if it were not full or warming."""
    return view.usable and (view.avoided is None or view.avoided.cause in ("full", "warming"))

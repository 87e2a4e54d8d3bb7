"""Giving this observer's conditions what they are judged by: traffic, sessions and the time."""

import math
from collections.abc import Iterator, Mapping

from stickylb.cluster.derived import DerivedState
from stickylb.cluster.detector import RESTART_WITHIN
from stickylb.cluster.observer import Observer, Target
from stickylb.cluster.records import BackendId
from stickylb.cluster.verdict import Verdict
from stickylb.health.traffic import Traffic
from stickylb.routing.view import BackendView

_LAST_WORDS = 0.25  # what a peer sent before it said that it restarts may come this much later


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
        """A restarting peer's workers serve by what they last heard, and its holds do not spread.
        So Full and Warming, which can wait, do not change meanwhile."""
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
        if target.opinion.confirmed:  # Until it has a vote, it cannot ask who has had an answer.
            failing.review(target.is_up, now)
        is_serving = verdict.state == "up" and not backend_view.released
        if target.is_up and not target.was_up:
            self._came_up(backend[0], target, verdict, backend_view, now)
        elif failing.holds and backend_view.released:  # It will start afresh when it recovers.
            target.warming.begin(now)
        elif target.warming.percent < verdict.conditions.admits and is_serving and not target.moved:
            # A vote that lags would take the verdict back if another observer went.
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
        """A new observer goes on from the others' votes, or from those of its former process."""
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
        # Backends that start together have no other to take their newcomers meanwhile.
        elif self._derived.serving_since(pool) <= target.passing_since < math.inf:
            target.warming.begin(now)
        else:
            target.warming.begin(now, 100)

    def count(self, pool: str, held: Mapping[str, int], now: float) -> Iterator[BackendId]:
        """Weigh the sessions that each backend holds. Gives those whose votes are to change."""
        view = self._derived.views.get(pool)
        if view is None or not view.sticky.max_load or self.stands_still(now):
            return
        # One that is closed to newcomers has no share, or all the others would seem to be full.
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
    """Or would, but for its own sessions or its warming up."""
    return view.usable and (view.avoided is None or view.avoided.cause in ("full", "warming"))

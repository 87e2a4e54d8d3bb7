"""Telling a backend's observers what has become of this balancer's requests to it.

Reports are sent only if requests fail or an observer's vote asks for them, so a healthy cluster
sends none.
"""

import math
from collections.abc import Iterable

from stickylb.cluster.derived import DerivedState
from stickylb.cluster.messages import TrafficReport
from stickylb.cluster.outbox import Outbox
from stickylb.cluster.records import BackendId
from stickylb.cluster.store import Store
from stickylb.health.traffic import Failure, Traffic

_TOLD = 3  # how many times each report is sent, a tick apart, as a datagram may be lost


class Reports:
    def __init__(self, store: Store, derived: DerivedState, outbox: Outbox) -> None:
        self._store, self._derived, self._outbox = store, derived, outbox
        self.own: dict[BackendId, Traffic] = {}
        self._untold: dict[BackendId, int] = {}  # how many more times each is to be sent
        self._askers: dict[BackendId, set[str]] = {}

    def add(
        self, backend: BackendId, heard: float, answered: float, failures: list[Failure]
    ) -> None:
        if backend not in self.own:
            self.own[backend] = Traffic()
        self.own[backend].add(heard, answered, failures)
        if failures or backend in self._askers:
            self._untold[backend] = _TOLD

    def follow_votes(self, backends: Iterable[BackendId], now: float) -> None:
        """Note which observers ask for reports, and report at once if one has just begun to."""
        for backend in backends:
            verdict, before = self._derived.verdicts.get(backend), self._askers.pop(backend, set())
            if verdict is None:
                self.own.pop(backend, None)
            elif askers := {vote.node for vote in verdict.votes if vote.conditions.asks} - {
                self._store.owner
            }:
                self._askers[backend] = askers
                if askers - before:
                    self._untold[backend] = _TOLD
                    self._send(backend, now)

    def tick(self, now: float) -> None:
        for backend in self._untold:
            self._send(backend, now)
        self._untold = {backend: left - 1 for backend, left in self._untold.items() if left > 1}

    def _send(self, backend: BackendId, now: float) -> None:
        traffic, verdict = self.own.get(backend), self._derived.verdicts.get(backend)
        if traffic is None or verdict is None:
            return
        # An older release never asks for reports, and would not understand one sent unasked.
        tells_all = bool(traffic.failures) and self._derived.has_conditions
        report = _report(backend, traffic, now)
        for vote in verdict.votes:
            if vote.node != self._store.owner and (
                vote.conditions.asks or (tells_all and vote.passing)
            ):
                self._outbox.send(self._store.members[vote.node], report)


def _report(backend: BackendId, traffic: Traffic, now: float) -> TrafficReport:
    def age(time: float) -> int:
        return max(0, math.ceil((now - time) * 1000))

    heard, answered = (age(t) if t > -math.inf else None for t in (traffic.heard, traffic.answered))
    failures = ((f.client, age(f.sent), age(f.ended), f.proven) for f in traffic.failures.values())
    return TrafficReport(*backend, heard, answered, tuple(failures))


def read(report: TrafficReport, now: float) -> tuple[float, float, list[Failure]]:
    """The arguments of `Traffic.add`."""

    def time(age: int | None) -> float:
        return -math.inf if age is None else now - age / 1000

    failures = [Failure(c, time(sent), time(end), sure) for c, sent, end, sure in report.failures]
    return time(report.heard), time(report.answered), failures

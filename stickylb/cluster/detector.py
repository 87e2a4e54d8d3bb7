"""Whom to ping, and what their silence means.

Each round pings a few successors, whose silence phi accrual can judge, and one member at random. A
silent member is pinged through others for a while, then suspected, then declared dead. Any sign of
life resets this sequence.
"""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Literal

from stickylb.health.phi import PhiAccrual

INTERVAL = 1.0  # between rounds
SUCCESSORS = 3
PHI = 8.0  # 2.1 s of silence on a clean path
LEAST_DEVIATION = 0.2
# This caps phi's patience, which one long pause would otherwise raise far too high.
LONGEST_SILENCE = 4.0
INDIRECT_FOR = 1.0
SUSPECT_FOR = 4.0
RESTART_WITHIN = 10.0  # seconds of silence allowed to a member that has announced a restart


class _Liveness:
    __slots__ = ("accrual", "doubted", "missed")

    def __init__(self, now: float) -> None:
        self.accrual = PhiAccrual(INTERVAL, LEAST_DEVIATION, now)
        self.missed = 0  # rounds since its last sign of life
        self.doubted: float | None = None


class Detector:
    def __init__(self, rng: Random) -> None:
        self._rng = rng
        self._monitored: dict[str, _Liveness] = {}
        self._excused: dict[str, float] = {}  # until when

    def round(self, successors: Sequence[str], now: float) -> list[str]:
        """Whom to ping, given every live peer in the order in which they follow this member."""
        silent = [node for node, liveness in self._monitored.items() if liveness.missed]
        # A silent successor is not monitoring its own successors, so we take them over. Each silent
        # member widens the reach, so even a lone survivor covers a large cluster in seconds.
        reach = SUCCESSORS + 2 * sum(self._monitored[node].missed > 1 for node in silent)
        targets = [*successors[:reach], *silent]
        if len(successors) > reach:
            targets.append(successors[self._rng.randrange(reach, len(successors))])
        self._monitored = {node: self._monitored.get(node) or _Liveness(now) for node in targets}
        for liveness in self._monitored.values():
            liveness.missed += 1
        return list(self._monitored)

    def heard(self, node: str, now: float, direct: bool) -> None:
        if liveness := self._monitored.get(node):
            if direct and liveness.missed and node not in self._excused:
                liveness.accrual.heard(now)
            liveness.accrual.restart(now)
            liveness.missed, liveness.doubted = 0, None

    def forget(self, node: str) -> None:
        self._monitored.pop(node, None)

    def excuse(self, node: str, now: float) -> None:
        self._excused[node] = now + RESTART_WITHIN

    def allow_for_stall(self, now: float) -> None:
        """Restart every silence timer, as this process was stalled and could not hear replies."""
        for node in self._monitored:
            self.heard(node, now, direct=False)

    def judge(self, now: float) -> Iterator[tuple[str, Literal["doubted", "suspect", "dead"]]]:
        self._excused = {node: until for node, until in self._excused.items() if until > now}
        for node, liveness in list(self._monitored.items()):
            if node in self._excused:
                liveness.doubted = None
                continue
            if liveness.doubted is None:
                if (
                    liveness.accrual.phi(now) < PHI
                    and liveness.accrual.silence(now) < LONGEST_SILENCE
                ):
                    continue
                liveness.doubted = now
            waited = now - liveness.doubted
            if waited < INDIRECT_FOR:
                yield node, "doubted"
            else:
                yield node, "suspect" if waited < INDIRECT_FOR + SUSPECT_FOR else "dead"

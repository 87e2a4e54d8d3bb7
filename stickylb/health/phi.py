"""Phi accrual: how surprising a silence is, given the gaps between earlier replies.

Phi is -log10 of the chance that a reply comes later still, if gaps are normally distributed
(Hayashibara and others, 2004). On a lossy path the gaps are uneven, so more silence is tolerated.
"""

import math
from collections import deque

_WINDOW = 64
_LARGEST_SCORE = 30.0  # near 38 the tail underflows to zero, whose logarithm is an error


class PhiAccrual:
    def __init__(self, interval: float, least_deviation: float, now: float) -> None:
        self._interval = interval
        # Without this floor, perfectly regular replies would make the slightest delay suspicious.
        self._least_deviation = least_deviation
        self._gaps = deque([interval], maxlen=_WINDOW)
        self._last = now

    def heard(self, now: float) -> None:
        self._gaps.append(max(now - self._last, self._interval))
        self._last = now

    def restart(self, now: float) -> None:
        """Count silence from now, and learn nothing from the gap."""
        self._last = now

    def silence(self, now: float) -> float:
        return now - self._last

    def phi(self, now: float) -> float:
        silence = now - self._last
        if silence <= self._interval:
            return 0.0
        mean = sum(self._gaps) / len(self._gaps)
        deviation = math.sqrt(sum((gap - mean) ** 2 for gap in self._gaps) / len(self._gaps))
        score = (silence - mean) / max(deviation, self._least_deviation)
        return -math.log10(math.erfc(min(score, _LARGEST_SCORE) / math.sqrt(2)) / 2)

"""Choosing the least loaded backend for a request that is tied to none."""

from collections.abc import Sequence
from itertools import accumulate
from random import choices

from stickylb.ipc import counters
from stickylb.ipc.snapshot import Backend

# The counts that make up a backend's load, over all of the balancer's workers.
LOADS = {
    "least_requests": (counters.IN_FLIGHT, counters.TUNNELS),
    "least_sessions": (counters.HELD, counters.PLACED),
}
MOST_COMPARED = 32  # in a larger pool, only a sample of this many is compared, drawn by weight


class LeastLoaded:
    def __init__(self, placement: str, backends: Sequence[Backend], rows: counters.Rows) -> None:
        self._words, self._backends, self._rows = LOADS[placement], backends, rows
        self._weights = list(accumulate(each.weight for each in backends))
        self.counts_sessions = placement == "least_sessions"

    def choose(self) -> Backend:
        backends = self._backends
        if len(backends) > MOST_COMPARED:
            backends = choices(backends, cum_weights=self._weights, k=MOST_COMPARED)
        self._rows.follow_seats()
        total, words = self._rows.total, self._words
        loads = [total(each.series, words) / each.weight for each in backends]
        least = min(loads)
        if loads.count(least) == 1:
            return backends[loads.index(least)]
        tied = [each for each, load in zip(backends, loads, strict=True) if load == least]
        return choices(tied, [each.weight for each in tied])[0]

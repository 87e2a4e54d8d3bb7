"""Choosing the least loaded backend for a request that nothing binds."""

from collections.abc import Sequence
from itertools import accumulate
from random import choices, expovariate

from stickylb.ipc import counters
from stickylb.proxy.backend import LiveBackend

# The counts that make up a backend's load, over all of the balancer's workers.
LOADS = {
    "least_requests": (counters.IN_FLIGHT, counters.TUNNELS),
    "least_sessions": (counters.HELD, counters.PLACED),
}
MOST_COMPARED = 32  # in a larger pool, so many are drawn by weight and compared


class LeastLoaded:
    def __init__(
        self, placement: str, backends: Sequence[LiveBackend], rows: counters.Rows
    ) -> None:
        self._words, self._backends, self._rows = LOADS[placement], backends, rows
        self._weights = list(accumulate(each.standing.backend.weight for each in backends))
        self.counts_sessions = placement == "least_sessions"

    def choose(self) -> LiveBackend:
        backends = self._backends
        if len(backends) > MOST_COMPARED:
            backends = choices(backends, cum_weights=self._weights, k=MOST_COMPARED)
        return min(backends, key=self._load)

    def _load(self, backend: LiveBackend) -> tuple[float, float]:
        """Ties go by chance, in proportion to weight: that is how exponential draws compare."""
        weight = backend.standing.backend.weight
        return self._rows.total(backend.series, self._words) / weight, expovariate(weight)

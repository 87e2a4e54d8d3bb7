"""What has become of real requests to one backend: evidence that probes cannot give."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

_MOST_CLIENTS = 8
_FORGOTTEN_AFTER = 300.0


class Failure(NamedTuple):
    """A request that got no answer."""

    client: int  # the low 32 bits hash the client's address; the rest identify any session
    sent: float
    ended: float
    # The request was reset or timed out; otherwise its client gave up after a long wait.
    proven: bool

    @property
    def address(self) -> int:
        return self.client % 2**32


class Traffic:
    def __init__(self) -> None:
        self.heard = -math.inf  # when the backend last sent anything
        self.answered = -math.inf  # when it last began a response
        self.failures: dict[int, Failure] = {}  # by client: its latest since that response
        self.failing_since = math.inf  # when the first of those failed requests ended
        self._excused_until = -math.inf

    def add(self, heard: float, answered: float, failures: Iterable[Failure]) -> None:
        self.heard = max(self.heard, heard)
        if answered > self.answered:
            self.answered = answered
            self.excuse(answered)
        for failure in failures:
            old = self.failures.get(failure.client, failure)
            if failure.sent > self._excused_until and (failure.proven, failure.sent) >= (
                old.proven,
                old.sent,
            ):
                self.failures[failure.client] = failure
                self.failing_since = min(self.failing_since, failure.ended)
        while len(self.failures) > _MOST_CLIENTS:
            counts = Counter(each.address for each in self.failures.values())
            weakest = min(
                self.failures.values(), key=lambda f: (f.proven, -counts[f.address], f.ended)
            )
            del self.failures[weakest.client]

    def excuse(self, until: float) -> None:
        """Discard failures of requests sent up to `until`, which no longer describe the backend."""
        self._excused_until = max(self._excused_until, until)
        if self.failures:
            self._keep(each for each in self.failures.values() if each.sent > until)

    def forget_the_old(self, now: float) -> None:
        if any(now - each.ended >= _FORGOTTEN_AFTER for each in self.failures.values()):
            self._keep(
                each for each in self.failures.values() if now - each.ended < _FORGOTTEN_AFTER
            )

    def _keep(self, failures: Iterable[Failure]) -> None:
        self.failures = {each.client: each for each in failures}
        self.failing_since = min((each.ended for each in self.failures.values()), default=math.inf)

"""A backend as one worker knows it: what control last said, its counters and idle connections."""

from stickylb.ipc.counters import SLOTS, Row
from stickylb.ipc.messages import Activity, Failure
from stickylb.ipc.sharing import QueueRow
from stickylb.ipc.snapshot import Backend
from stickylb.proxy.http.backend import IdleConnections

_MOST_FAILURES = 8  # the most failures in one report, each from a different client


class LiveBackend:
    __slots__ = (
        "_failures", "_reported", "answered", "faults_in_a_row", "heard", "idle", "name", "pool",
        "row", "slots", "spec", "spoke", "working_on",
    )  # fmt: skip

    def __init__(self, pool: str, spec: Backend, row: Row) -> None:
        self.pool, self.name, self.spec, self.row = pool, spec.name, spec, row
        self.idle = IdleConnections()
        self.slots: QueueRow | None = None  # the backend's queue row, while it has max_requests
        # This worker's requests that take one of the backend's slots. They are counted even if it
        # has no max_requests.
        self.working_on = 0
        # Consecutive failed requests and 5xx responses, counted only while the backend has
        # max_requests.
        self.faults_in_a_row = 0
        # A tunnel's bytes are noticed only at its next sweep, so we know just two bounds on when
        # the backend last sent this worker anything.
        self.heard = 0.0  # the upper bound
        self.spoke = 0.0  # the lower bound, unless `answered` is later
        self.answered = 0.0  # when the backend last began a response, whatever the status
        self._failures: dict[int, Failure] = {}
        self._reported = 0.0, 0.0

    def publish_slots(self) -> None:
        if self.slots is not None:
            self.slots.words[SLOTS] = self.working_on

    def is_frozen(self, now: float) -> bool:
        return self.spec.frozen_after is not None and now - self.heard >= self.spec.frozen_after

    def update(self, spec: Backend) -> None:
        old, self.spec = self.spec, spec
        if (old.endpoint, old.relayed) != (spec.endpoint, spec.relayed) or spec.down > old.down:
            self.idle.disconnect()

    def note_failure(self, failure: Failure) -> None:
        if failure.sent <= self.answered:
            # The backend has answered a request since this one was sent, so it is not failing.
            return
        if failure.proven or failure.client not in self._failures:
            self._failures[failure.client] = failure
        if len(self._failures) > _MOST_FAILURES:
            del self._failures[next(iter(self._failures))]

    def take_news(self) -> Activity | None:
        times = self.spoke, self.answered
        if times == self._reported and not self._failures:
            return None
        failures, self._failures, self._reported = tuple(self._failures.values()), {}, times
        return Activity(self.pool, self.name, max(times), self.answered, failures)

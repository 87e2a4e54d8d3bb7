"""A backend as one worker knows it: what control last said, its counters and idle connections."""

from stickylb.ipc.counters import Row
from stickylb.ipc.snapshot import Backend
from stickylb.proxy.http.backend import IdleConnections


class LiveBackend:
    __slots__ = ("heard", "idle", "name", "pool", "row", "spec")

    def __init__(self, pool: str, spec: Backend, row: Row) -> None:
        self.pool, self.name, self.spec, self.row = pool, spec.name, spec, row
        self.idle = IdleConnections()
        self.heard = 0.0  # when it last sent this worker anything

    def is_frozen(self, now: float) -> bool:
        return self.spec.frozen_after is not None and now - self.heard >= self.spec.frozen_after

    def update(self, spec: Backend) -> None:
        old, self.spec = self.spec, spec
        if (old.endpoint, old.relayed) != (spec.endpoint, spec.relayed) or spec.down > old.down:
            self.idle.disconnect()

"""How busy each backend is on this balancer."""

import asyncio
from collections.abc import Callable
from time import monotonic

from stickylb.cluster.messages import Load
from stickylb.cluster.records import BackendId
from stickylb.control.driver import Driver
from stickylb.control.publisher import Publisher
from stickylb.control.supervisor import Supervisor
from stickylb.holds.store import HoldStore
from stickylb.ipc import counters
from stickylb.routing.router import token

CHECK_LEAVING_EVERY = 0.5
COUNT_EVERY = 0.1  # for `max_load`


class Loads:
    def __init__(
        self, driver: Driver, hold_store: HoldStore, publisher: Publisher, supervisor: Supervisor
    ) -> None:
        self._driver, self._hold_store = driver, hold_store
        self._publisher, self._supervisor = publisher, supervisor
        self._served: dict[BackendId, int] = {}  # by each leaving backend, when we last looked

    def of(self, backend: BackendId) -> Load:
        return self._of_each([backend])[backend]

    def held(self, backend: BackendId) -> int:
        """The sessions whose holds still reach a backend, or would if it came back in time."""
        table = self._hold_store.tables.get(backend[0])
        view = self._driver.node.derived.views.get(backend[0])
        backend_view = view.backends.get(backend[1]) if view else None
        if table is None or backend_view is None or backend_view.released:
            return 0
        return table.held[token(*backend)]

    async def run(self) -> None:
        """Tell the node which leaving backends are in use, as it drops those that stay idle."""
        while True:
            await asyncio.sleep(CHECK_LEAVING_EVERY)
            for backend in self._leaving_in_use():
                self._driver.node.leaving.in_use(backend, monotonic())

    async def count_sessions(self, is_filled: Callable[[], bool]) -> None:
        """Give the node the session counts for `max_load`, once the tables have been filled from
        disk and from peers. Before that the counts mean nothing."""
        node = self._driver.node
        while True:
            bounded = self._with_max_load()
            for pool in bounded if is_filled() else ():
                held = {name: self.held((pool, name)) for name in node.derived.views[pool].backends}
                if node.count_sessions(pool, held, monotonic()):
                    self._driver.wake()
            await asyncio.sleep(COUNT_EVERY if bounded else CHECK_LEAVING_EVERY)

    def _with_max_load(self) -> list[str]:
        views = self._driver.node.derived.views
        return [pool for pool, view in views.items() if view.sticky.max_load]

    def _leaving_in_use(self) -> list[BackendId]:
        """The leaving backends that are busy, or have served a request since the last call."""
        pools = self._driver.node.derived.pools
        leaving = [(name, backend) for name, pool in pools.items() for backend in pool.leaving]
        loads = self._of_each(leaving) if leaving else {}
        before, self._served = self._served, {key: load.served for key, load in loads.items()}
        return [
            key
            for key, load in loads.items()
            if load.requests or load.tunnels or load.sessions or load.served > before.get(key, 0)
        ]

    def _of_each(self, backends: list[BackendId]) -> dict[BackendId, Load]:
        series = {backend: self._publisher.series.get(backend, 0) for backend in backends}
        totals = self._supervisor.tally.totals(
            {*series.values(), *(counters.QUEUE + n for n in series.values())}
        )
        return {
            backend: Load(
                requests=totals[number].words[counters.IN_FLIGHT]
                + totals[counters.QUEUE + number].words[counters.QUEUED],
                tunnels=totals[number].words[counters.TUNNELS],
                sessions=self.held(backend),
                served=totals[number].codes.total(),
                probes_passed=self._driver.probes.get(backend, (0, 0))[1],
            )
            for backend, number in series.items()
        }

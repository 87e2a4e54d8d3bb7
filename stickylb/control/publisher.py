"""From the cluster's views to the snapshots that workers serve by."""

import asyncio
from collections.abc import Callable, Mapping, Set
from itertools import count
from mmap import mmap
from typing import NamedTuple

from stickylb.cluster.node import Node
from stickylb.control.compiler import certificates
from stickylb.control.compiler.pools import LocalFacts, authorities_of, compile_pool
from stickylb.control.compiler.setup import compile_setup, key_headers
from stickylb.control.history import History
from stickylb.control.resolver import Resolver
from stickylb.control.supervisor import Supervisor, WorkerProcess
from stickylb.ipc.counters import BALANCER
from stickylb.ipc.memory import Memory
from stickylb.ipc.messages import Snapshot
from stickylb.ipc.snapshot import Pool, Setup
from stickylb.routing import layout, ring
from stickylb.routing.layout import Footprint
from stickylb.routing.ring import Ring
from stickylb.routing.router import Router
from stickylb.routing.view import View
from stickylb.settings import Settings

# Backends that arrive together are published together, if their first votes come this soon.
# Otherwise the first to pass would take everyone for a moment.
_FIRST_VOTES_WITHIN = 0.25


class _SharedRing(NamedTuple):
    footprints: dict[str, Footprint]
    ring: Ring
    memory: Memory | None


def _share(old: _SharedRing | None, wanted: dict[str, Footprint]) -> _SharedRing:
    built = (
        layout.build(wanted) if old is None else layout.rebuild(old.ring, old.footprints, wanted)
    )
    if not wanted:
        return _SharedRing(wanted, built, None)
    memory = Memory.holding(ring.to_bytes(built))
    return _SharedRing(wanted, ring.from_buffer(memoryview(memory.map())), memory)


class Publisher:
    _settings: Settings

    def __init__(
        self, node: Node, resolver: Resolver, supervisor: Supervisor, history: History
    ) -> None:
        self._node, self._resolver = node, resolver
        self._supervisor, self._history = supervisor, history
        self.routers: dict[str, Router] = {}
        self.series: dict[tuple[str, str], int] = {}  # by pool and backend, or pool and ""
        self.serving = False  # until then rings are built, but workers are told nothing
        self.on_publish: Callable[[], None] = lambda: None  # for new `routers` and `series`
        self._rings: dict[str, _SharedRing] = {}
        self._tables: dict[str, Memory] = {}
        self._serial, self._numbers = 0, count(BALANCER + 1)
        self._setup: Setup | None = None  # until the file or one of these changes:
        self._key_headers: dict[str, str] = {}
        self._stale = asyncio.Event()
        self._published = asyncio.Event()  # set, and replaced, by the next round to begin

    def configure(self, settings: Settings, loaded: certificates.Loaded) -> None:
        self._settings, self._certificates, self._setup = settings, loaded, None

    def allocate_table(self, pool: str, size: int) -> mmap:
        self._tables[pool] = Memory(size)
        self.refresh()
        return self._tables[pool].map()

    def keep_tables(self, pools: Set[str]) -> None:
        for gone in self._tables.keys() - pools:
            del self._tables[gone]
            self.refresh()

    def refresh(self) -> None:
        self._stale.set()

    def has_told(self, worker: WorkerProcess) -> bool:
        """Whether all that is known now is in a snapshot that has been sent to this worker."""
        return not self._stale.is_set() and worker.sent == self._serial

    async def flush(self) -> None:
        """Wait until all that is known now has been published."""
        self.refresh()
        await self._published.wait()

    async def run(self) -> None:
        while True:
            await self._stale.wait()
            await self._until(self._has_all_verdicts, _FIRST_VOTES_WITHIN)
            while await self._build_a_ring():
                pass  # the views may have changed meanwhile
            self._stale.clear()
            published, self._published = self._published, asyncio.Event()
            self._publish(self._node.derived.views)
            self.on_publish()
            published.set()

    def _has_all_verdicts(self) -> bool:
        return all(each.state != "unknown" for each in self._node.derived.verdicts.values())

    async def first_verdicts(self, within: float) -> None:
        await self._until(self._has_all_verdicts, within)

    @staticmethod
    async def _until(condition: Callable[[], bool], within: float) -> None:
        for _ in range(round(within / 0.01)):
            if condition():
                return
            await asyncio.sleep(0.01)

    async def _build_a_ring(self) -> bool:
        for pool, view in self._node.derived.views.items():
            wanted, old = layout.footprints(view.on_ring, view.ring), self._rings.get(pool)
            if old is None or old.footprints != wanted:
                self._rings[pool] = await asyncio.to_thread(_share, old, wanted)
                return True
        return False

    def _publish(self, views: Mapping[str, View]) -> None:
        self._rings = {pool: self._rings[pool] for pool in views}
        self.routers = {p: Router(p, view, self._rings[p].ring) for p, view in views.items()}
        keys = [(pool, name) for pool, view in views.items() for name in ("", *view.backends)]
        self.series = {key: self.series.get(key) or next(self._numbers) for key in keys}
        if not self.serving:
            return
        memories = [each.memory for each in self._rings.values() if each.memory]
        memories += [memory for pool, memory in self._tables.items() if pool in views]
        self._serial += 1
        pools = {name: self._compile_pool(name) for name in views}
        snapshot = Snapshot(
            serial=self._serial,
            setup=self._compile_setup(pools),
            pools=pools,
            authorities=authorities_of(pools.values()),
            has_peers=bool(self._node.membership.peers),
            descriptors=(),  # each worker is sent those that it lacks
        )
        self._supervisor.publish(snapshot, memories)
        verdicts = self._node.derived.verdicts
        self._history.record(self.routers, lambda pool, name: verdicts[pool, name].reason)

    def _compile_setup(self, pools: Mapping[str, Pool]) -> Setup:
        if self._setup is None or key_headers(pools) != self._key_headers:
            sockets, self._key_headers = self._supervisor.socket_numbers, key_headers(pools)
            self._setup = compile_setup(self._settings, self._certificates, sockets, pools)
        return self._setup

    def _compile_pool(self, pool: str) -> Pool:
        router, points, table = self.routers[pool], self._rings[pool].memory, self._tables.get(pool)
        local = LocalFacts(
            series={name: self.series[pool, name] for name in ("", *router.view.backends)},
            ips=self._resolver.one_of_each_family,
            relayed={name for of, name in self._node.paths.relayed if of == pool},
            ring=points.number if points else None,
            table=table.number if table else None,
            connect_timeout=self._settings.timeouts.connect,
        )
        return compile_pool(router, local)

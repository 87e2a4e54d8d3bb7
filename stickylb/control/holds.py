"""Control's care of held sessions: between the workers, the tables, the peers and the disk."""

import asyncio
from contextlib import suppress
from itertools import count
from random import SystemRandom
from time import monotonic

from stickylb.control.driver import Driver
from stickylb.control.hold_streams import HoldStreams, Spawn
from stickylb.control.publisher import Publisher
from stickylb.control.saver import Saver
from stickylb.control.state import State
from stickylb.control.supervisor import Supervisor, WorkerProcess
from stickylb.holds.feed import FLUSH
from stickylb.holds.replication import Replication
from stickylb.holds.rounds import Done
from stickylb.holds.store import HoldStore
from stickylb.holds.visits import Visit
from stickylb.ipc import counters
from stickylb.ipc.messages import CatchUp, Confirm, Visits, Waited
from stickylb.settings import Settings

SWEEP_EVERY = 0.5
SNAPSHOT_WITHIN = 0.7  # with the round trip before it, less than a worker waits


class HoldKeeper:
    def __init__(
        self,
        driver: Driver,
        publisher: Publisher,
        supervisor: Supervisor,
        state: State,
        spawn: Spawn,
    ) -> None:
        self._driver, self._node, self._spawn = driver, driver.node, spawn
        self._publisher, self._supervisor, self._rows = publisher, supervisor, supervisor.rows
        self.store = HoldStore(publisher.allocate_table, SystemRandom())
        self._replication = Replication(self.store, self._node.author.me.boot)
        self.streams = HoldStreams(self._replication, driver, spawn)
        self._saver = Saver(self.store, self._node, state)
        self._tickets = count()
        self._waiting: dict[int, tuple[WorkerProcess, Confirm | CatchUp]] = {}
        self._awaiting_snapshot: list[tuple[WorkerProcess, Waited]] = []
        self._fetched = asyncio.Event()
        self._recount_all = True
        self._counts: dict[int, counters.Row] = {}  # by series

    def configure(self, settings: Settings) -> None:
        """After any change of the views or of the file."""
        pools = settings.pools.items()
        capacities = {name: pool.sticky.capacity for name, pool in pools if pool.sticky.hold}
        self.store.configure(self._node.derived.views, capacities)
        self._tell_node()
        self.streams.wake()

    def recount(self) -> None:
        """After a new snapshot, which may have other backends, or another `sticky.place`."""
        self._recount_all = True
        self.streams.wake()

    def _tell_node(self) -> None:
        self._node.hold(self.store.holding())

    # Starting and stopping.

    async def gather(self) -> None:
        """Take the holds that the balancer must have to be ready: a peer's, and those on disk."""
        self._replication.fetch(self.streams.peers() * bool(self.store.tables), monotonic())
        self._spawn(self.streams.run(self._stepped))
        self._spawn(self._sweep())
        await self._fetched.wait()
        if not self._saver.can_load_later():
            await self._saver.load()
        self._driver.step()

    async def keep(self) -> None:
        """Once the balancer is ready: the bulk work that would have delayed it, and then saving."""
        await self._saver.load()
        self._replication.filled = True
        self.streams.wake()
        await self._saver.run()

    async def flush(self) -> None:
        """Give the last holds time to reach the peers."""
        if self.store.tables and self._node.membership.peers:
            await asyncio.sleep(2 * FLUSH)

    async def save(self) -> None:
        """For the last time. Raises CannotSave."""
        await self._saver.close()

    # Running.

    def hear(self, worker: WorkerProcess, message: Visits | Confirm | CatchUp) -> None:
        now = monotonic()
        if not isinstance(message, Visits):
            ticket = next(self._tickets)
            self._waiting[ticket] = worker, message
            if isinstance(message, Confirm):
                self._replication.confirm(ticket, now)
            else:
                self._replication.catch_up(ticket, now)
        elif router := self._publisher.routers.get(message.pool):
            visits = map(Visit._make, message.visits)
            self.store.visited(router, visits, now, self._node.clock.read(now))
        self.streams.wake()

    def _stepped(self, done: list[Done]) -> None:
        if not self._replication.fetching:
            self._fetched.set()
        self._count_sessions()
        over = [(*self._waiting.pop(ticket), by_all) for ticket, by_all in done]
        if any(isinstance(message, CatchUp) for _, message, _ in over):
            self._driver.step()  # for the gossip that has come meanwhile
        for worker, message, by_all in over:
            answer = Waited(message.ticket, by_all)
            if isinstance(message, Confirm) or self._publisher.has_told(worker):
                worker.channel.send(answer)
                continue
            if not self._awaiting_snapshot:
                self._spawn(self._answer_after_snapshot())
            self._awaiting_snapshot.append((worker, answer))

    async def _answer_after_snapshot(self) -> None:
        """A peer may already have pinned a session to a backend that our workers have yet to hear
        of, or to hear is back."""
        with suppress(TimeoutError):
            async with asyncio.timeout(SNAPSHOT_WITHIN):
                await self._publisher.flush()
                await self._supervisor.applied()
        answers, self._awaiting_snapshot = self._awaiting_snapshot, []
        for worker, answer in answers:
            worker.channel.send(answer)

    def _count_sessions(self) -> None:
        """Put each backend's sessions where the workers read them, for `least_sessions`."""
        routers, series = self._publisher.routers, self._publisher.series
        afresh, self._recount_all = self._recount_all, False
        if afresh:
            for gone in self._counts.keys() - series.values():
                self._rows.give_back(self._counts.pop(gone))
        for pool, table in self.store.tables.items():
            if not (afresh or table.recounted):
                continue
            router = routers.get(pool)
            if router is not None and router.view.sticky.place == "least_sessions":
                for token in router.named if afresh else table.recounted & router.named.keys():
                    number = series[pool, router.named[token]]
                    if number not in self._counts:
                        self._counts[number] = self._rows.take(number)
                    self._counts[number].words[counters.HELD] = table.held[token]
            table.recounted.clear()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_EVERY)
            while self.store.sweep(monotonic()):
                await asyncio.sleep(0)
            self._publisher.keep_tables(self.store.tables.keys())
            self._tell_node()
            self.streams.wake()  # Expiry changes the counts, and may have ended the last table.

"""Control's handling of holds: connecting the workers, the tables, the peers and the disk."""

import asyncio
import math
from contextlib import suppress
from functools import partial
from itertools import count
from random import SystemRandom
from time import monotonic

from stickylb.control import handover
from stickylb.control.driver import Driver
from stickylb.control.hold_streams import HoldStreams
from stickylb.control.publisher import Publisher
from stickylb.control.saver import Saver
from stickylb.control.state import State
from stickylb.control.supervisor import Supervisor
from stickylb.control.tasks import Tasks
from stickylb.control.worker_process import WorkerProcess
from stickylb.holds.clock import BEAT_EVERY, HoldClock
from stickylb.holds.feed import FLUSH
from stickylb.holds.replication import Replication
from stickylb.holds.rounds import Done
from stickylb.holds.store import HoldStore
from stickylb.holds.table import HoldTable
from stickylb.holds.visits import Visit
from stickylb.ipc import counters
from stickylb.ipc.messages import CatchUp, Confirm, Visits, Waited
from stickylb.routing.ring import Ring
from stickylb.routing.router import Router
from stickylb.settings import Settings

FOLLOWED_WITHIN = 1.0  # seconds to wait after a restart for the peers to follow our holds again
SNAPSHOT_WITHIN = 0.7  # with CATCH_UP_WITHIN before it, this is still less than a worker waits


class HoldKeeper:
    def __init__(
        self,
        driver: Driver,
        publisher: Publisher,
        supervisor: Supervisor,
        state: State,
        tasks: Tasks,
    ) -> None:
        self._driver, self._node, self._tasks = driver, driver.node, tasks
        self._publisher, self._supervisor = publisher, supervisor
        self._rows, self._clock = supervisor.tally.rows, HoldClock()
        self.store = HoldStore(publisher.allocate_table, SystemRandom())
        self._replication = Replication(self.store, self._node.author.me.boot)
        self.streams = HoldStreams(self._replication, driver, tasks)
        self.saver = Saver(self.store, self._node, state)
        self._tickets = count()
        self._waiting: dict[int, tuple[WorkerProcess, Confirm | CatchUp]] = {}
        self._awaiting_snapshot: list[tuple[WorkerProcess, Waited]] = []
        self._fetched = asyncio.Event()
        self._recount_all = True
        self._counts: dict[int, counters.Row] = {}  # by series
        self._capacities: dict[str, int] = {}
        self._lacks_a_table = False

    def configure(self, settings: Settings) -> None:
        """Call this after any change of the views or of the file."""
        pools = settings.pools.items()
        self._capacities = {name: pool.sticky.capacity for name, pool in pools if pool.sticky.hold}
        self._lacks_a_table = True
        with suppress(OSError, MemoryError):  # the publisher tries again, and says why
            self.make_tables()

    def make_tables(self) -> None:
        if self._lacks_a_table:
            self.store.configure(self._node.derived.views, self._capacities)
            self._lacks_a_table = False
            self._tell_node()
            self.streams.wake()

    def recount(self) -> None:
        """Recount after a new snapshot, which may have other backends or another `sticky.place`."""
        self._recount_all = True
        self.streams.wake()

    def _tell_node(self) -> None:
        self._node.hold(self.store.holding())

    # Restarting.

    def hand_over(self) -> handover.Holds:
        store = self.store
        return handover.Holds(
            learned_by=store.learned_by,
            journals=[(each.contents(), each.end) for each in (store.own, store.all)],
            places=self._replication.places(),
            moved=[(*key, count) for key, count in store.moved.items()],
            counts=[dict(each) for each in (store.learned, store.refused, store.evicted)],
        )

    def resume(self, past: handover.Holds, settings: Settings) -> None:
        """Take over the tables in place, so that the inherited workers can go on reading them."""
        store = self.store
        store.tables = {p: HoldTable(each.map()) for p, each in self._publisher.tables.items()}
        store.learned_by = past.learned_by
        store.moved.update({(pool, cause): count for pool, cause, count in past.moved})
        counts = store.learned, store.refused, store.evicted
        for counter, was in zip(counts, past.counts, strict=False):
            counter.update(was)
        if self._node.joined:
            for journal, contents in zip((store.own, store.all), past.journals, strict=True):
                journal.restore(*contents)
            self._replication.resume(past.places)
        self.configure(settings)
        for pool in store.tables.keys() & self._capacities.keys():
            with self._tasks.containing("holds"):
                store.resize(pool, monotonic())

    # Starting and stopping.

    async def gather(self) -> None:
        """Take the holds that the balancer must have to be ready: a peer's, and those on disk."""
        self._tasks.keep(
            "holds", partial(self.streams.run, self._supervisor.hear_all, self._stepped)
        )
        if self._replication.filled:
            return await self._await_followers()
        self._replication.fetch(self.streams.peers() * bool(self.store.tables), monotonic())
        await self._fetched.wait()
        if not self.saver.can_load_later():
            with self._tasks.containing("saver"):
                await self.saver.load()
        return self._driver.step()

    def is_filled(self) -> bool:
        return self._replication.filled

    async def _await_followers(self) -> None:
        """Wait for the peers to follow us again. Responses that issued keys during the restart are
        waiting for the peers to confirm those holds."""
        deadline, is_followed_by = monotonic() + FOLLOWED_WITHIN, self._replication.is_followed_by
        while self.store.learned_by and monotonic() < deadline:
            if all(map(is_followed_by, self.streams.peers())):
                return
            await asyncio.sleep(0.01)

    async def keep(self) -> None:
        """Run once the balancer is ready: finish loading the file, and then keep saving to it."""
        await self.saver.load()
        self._replication.filled = True
        self.streams.wake()
        await self.saver.run()

    async def flush(self) -> None:
        """Give the last holds time to reach the peers."""
        if self.store.tables and self._node.membership.peers:
            await asyncio.sleep(2 * FLUSH)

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
        elif router := self._router(message.pool):
            visits = map(Visit._make, message.visits)
            self._clock.observe(now, self._rows.control_ran)
            clock = self._node.clock.read(now)
            self.store.visited(router, visits, now, clock, self._clock.stopped_at)
        self.streams.wake()

    def _router(self, pool: str) -> Router | None:
        """The pool's router. Inherited workers may serve a pool whose ring is not built yet, so
        that pool gets an empty ring, which is enough for holds."""
        router, view = self._publisher.routers.get(pool), self._node.derived.views.get(pool)
        return Router(pool, view, Ring([])) if router is None and view is not None else router

    def _stepped(self, done: list[Done]) -> None:
        if not self._replication.fetching:
            self._fetched.set()
        self._count_sessions()
        over = [(*self._waiting.pop(ticket), by_all) for ticket, by_all in done]
        if any(isinstance(message, CatchUp) for _, message, _ in over):
            self._driver.step()  # apply the gossip that has arrived meanwhile
        for worker, message, by_all in over:
            answer = Waited(message.ticket, by_all)
            if isinstance(message, Confirm) or self._publisher.has_told(worker):
                worker.channel.send(answer)
                continue
            if not self._awaiting_snapshot:
                self._tasks.spawn("holds", self._answer_after_snapshot())
            self._awaiting_snapshot.append((worker, answer))

    async def _answer_after_snapshot(self) -> None:
        """Answer the workers' catch-ups once they have the latest snapshot. A peer may have pinned
        a session to a backend that our workers do not yet know is added or recovered."""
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

    async def sweep(self) -> None:
        """Free expired holds, and show the workers that control is running and can refresh
        holds."""
        while True:
            while self._beat() and self.store.sweep(monotonic()):
                await asyncio.sleep(0)
            self._publisher.keep_tables(self.store.tables.keys())
            self._tell_node()
            self.streams.wake()  # Expiry changes the counts, and may have ended the last table.
            await asyncio.sleep(BEAT_EVERY)

    def _beat(self) -> bool:
        """Record that control is running. Returns whether the holds' clock is running too."""
        self._clock.observe(now := monotonic(), self._rows.control_ran)
        self._rows.control_ran = now
        return self._clock.stopped_at == math.inf

"""One balancer as a whole: putting its parts together, starting them and stopping them."""

import asyncio
from functools import partial
from pathlib import Path

from stickylb import logs
from stickylb.cluster.messages import Frame, Inquiry, Relay
from stickylb.cluster.node import Changed
from stickylb.cluster.stream import Stream
from stickylb.control import applying, relaying, sockets
from stickylb.control.driver import Driver
from stickylb.control.history import History
from stickylb.control.holds import HoldKeeper
from stickylb.control.inquiries import Inquiries
from stickylb.control.loads import Loads
from stickylb.control.operations import Operations
from stickylb.control.overrides import Overrides
from stickylb.control.publisher import Publisher
from stickylb.control.reloading import Reloader
from stickylb.control.report import Readiness
from stickylb.control.reporting import Reporter
from stickylb.control.resolver import Resolver
from stickylb.control.sockets import CannotStart
from stickylb.control.state import CannotSave, State
from stickylb.control.supervisor import Supervisor, WorkerProcess
from stickylb.control.tasks import Tasks
from stickylb.control.warnings import Warnings
from stickylb.holds.messages import Follow
from stickylb.ipc.messages import CatchUp, Confirm, Failed, Message, OpenRelay, Troubled, Visits
from stickylb.settings import Settings


class Balancer:
    def __init__(self, path: Path, settings: Settings) -> None:
        """Takes the ports, or raises CannotStart."""
        self._readiness = Readiness()
        self._joined = asyncio.Event()
        self._supervising: asyncio.Task[object] | None = None
        self._tasks = Tasks()
        self.failure = self._tasks.failure

        sockets.raise_descriptor_limit(settings)
        bound = [sockets.listen(each, "listen", settings.workers) for each in settings.listeners]
        self._supervisor = supervisor = Supervisor(
            list(zip(*bound, strict=True)), self._hear_worker
        )
        self._history = history = History()
        self._resolver = resolver = Resolver(self._resolved)
        self._driver = driver = Driver(settings, resolver, history, self._node_changed)
        self._publisher = publisher = Publisher(driver.node, resolver, supervisor, history)
        self._state = state = State(settings)
        self._holds = holds = HoldKeeper(driver, publisher, supervisor, state, self._tasks.spawn)
        publisher.on_publish = holds.recount
        self._loads = loads = Loads(driver, holds.store, publisher, supervisor)
        self._warnings = warnings = Warnings(driver.node, holds.store, history)
        self._overrides = overrides = Overrides(driver.node, state)
        apply = partial(applying.apply, driver, publisher, supervisor)
        self._inquiries = inquiries = Inquiries(driver, overrides, loads, apply)
        self._reloader = reloader = Reloader(
            path, settings, resolver, driver, publisher, supervisor, holds, history, apply
        )
        publisher.configure(settings, reloader.certificates)
        self.operations = Operations(
            lambda: self._readiness,
            Reporter(
                driver, publisher, supervisor, holds.store, loads, history, warnings, reloader
            ),
            reloader,
            inquiries,
            overrides,
            publisher,
            driver.node.derived,
            holds.store,
            history,
            apply,
        )

    # Starting and stopping.

    async def start(self) -> None:
        """Returns once it is serving, with the cluster's state and its first verdicts."""
        settings, spawn = self._reloader.settings, self._tasks.spawn
        self._reloader.log_doubts()
        self._supervising = spawn(self._supervisor.run())
        for part in self._history, self._publisher, self._overrides, self._warnings, self._loads:
            spawn(part.run())
        self._resolver.want("file", Driver.hosts(settings))
        await self._resolver.tried()
        self._driver.start(self._serve_peer)
        await self._joined.wait()
        await self._holds.gather()
        await self._publisher.flush()
        slowest = max(pool.health.timeout for pool in settings.pools.values())
        await self._publisher.first_verdicts(within=slowest + 3)
        self._publisher.serving = True
        await self._publisher.flush()
        await self._supervisor.applied()
        await self._history.caught_up.wait()
        self._readiness = self._readiness._replace(started=True)
        spawn(self._holds.keep())

    async def stop(self) -> None:
        """Finish what is in flight. Gossip goes last, as those requests still need verdicts."""
        self._readiness = self._readiness._replace(stopping=True)
        started = self._readiness.started
        if started:
            await asyncio.sleep(self._reloader.settings.timeouts.shutdown_delay)
        self._supervisor.stop()
        if self._supervising is not None:
            within = self._reloader.settings.timeouts.shutdown + 2
            await asyncio.wait([self._supervising], timeout=within)
        self._supervisor.kill()
        if started:
            await self._holds.flush()
        self._driver.stop()
        try:
            await self._overrides.save()
            if started:
                await self._holds.save()
        except CannotSave as error:
            logs.log("error", "state is not saved", reason=str(error))
        self._state.close()

    def kill_workers(self) -> None:
        """Cut short a `stop` that is waiting for requests."""
        self._supervisor.kill()

    # Which part hears of what.

    def _resolved(self) -> None:
        self._driver.configure()
        self._publisher.refresh()

    def _node_changed(self, changed: Changed) -> None:
        if twin := changed.twin:
            problem = f"the balancer at {twin.address} already has the node name {twin.node!r}"
            self._tasks.fail(CannotStart(f"{problem}; give each its own `cluster.node`"))
        if changed.joined:
            self._joined.set()
        if changed.pools:
            self._overrides.unsaved.set()
        if changed.peers:
            self._holds.streams.wake()
        if changed.views:
            self._holds.configure(self._reloader.settings)
            self._warnings.review()
        if changed.views or changed.paths:
            self._publisher.refresh()

    def _hear_worker(self, worker: WorkerProcess, message: Message) -> None:
        match message:
            case Visits() | Confirm() | CatchUp():
                self._holds.hear(worker, message)
            case Troubled():
                self._warnings.troubled(message.pool, message.trouble)
            case Failed():
                self._driver.connection_failed((message.pool, message.backend))
            case OpenRelay():
                self._tasks.spawn(relaying.open_for_worker(self._driver, worker, message))

    async def _serve_peer(self, stream: Stream, frame: Frame) -> None:
        match frame:
            case Follow():
                await self._holds.streams.serve(stream, frame)
            case Relay():
                relaying.accept_from_peer(self._supervisor, stream, frame)
            case Inquiry():
                await self._inquiries.answer(stream, frame)

"""One balancer as a whole: how its parts start, hear of each other, reload and stop."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from time import monotonic

from stickylb import dialling, logs
from stickylb.cluster.changes import Change, Fields
from stickylb.cluster.messages import Frame, Inquiry, Load, Relay
from stickylb.cluster.node import Changed
from stickylb.cluster.records import BackendId
from stickylb.cluster.stream import Stream
from stickylb.config import warnings
from stickylb.config.faults import ConfigError
from stickylb.config.loading import load
from stickylb.control import peers, reloading, sockets
from stickylb.control.driver import Driver
from stickylb.control.history import Event, History
from stickylb.control.holds import HoldKeeper
from stickylb.control.loads import Loads
from stickylb.control.overrides import Overrides
from stickylb.control.publisher import Publisher
from stickylb.control.resolver import Resolver
from stickylb.control.sockets import CannotStart
from stickylb.control.state import CannotSave, State
from stickylb.control.supervisor import Supervisor, WorkerProcess
from stickylb.control.warnings import Warnings
from stickylb.holds.messages import Follow
from stickylb.ipc.messages import (
    CatchUp,
    Confirm,
    Detour,
    Detoured,
    Failed,
    Message,
    Relayed,
    Troubled,
    Visits,
)
from stickylb.settings import Settings

CHORES_EVERY = 0.5
APPLIED_WITHIN = 3.0  # by the workers, before a change is acknowledged all the same


class Balancer:
    def __init__(self, path: Path, settings: Settings) -> None:
        """Takes the ports, or raises CannotStart."""
        self._path, self.settings = path, settings
        self.server_names = reloading.server_names(settings)
        self.ready = self.stopping = False
        self.reloads: Counter[str] = Counter(success=0, failure=0)
        self.on_reload: Callable[[], None] = lambda: None
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        sockets.raise_descriptor_limit(settings)
        bound = [sockets.listen(each, "listen", settings.workers) for each in settings.listeners]
        self.supervisor = Supervisor(list(zip(*bound, strict=True)), self._hear_worker)
        self.history = History()
        self._resolver = Resolver(self._resolved)
        self.driver = Driver(settings, self._resolver, self.history, self._node_changed)
        self.node = self.driver.node
        self.publisher = Publisher(self.node, self._resolver, self.supervisor, self.history)
        self.publisher.configure(settings, self.server_names)
        self._state = State(settings)
        self._holds = HoldKeeper(
            self.driver, self.publisher, self.supervisor, self._state, self._spawn
        )
        self.hold_store = self._holds.hold_store
        self.loads = Loads(self.driver, self.hold_store, self.publisher, self.supervisor)
        self.warnings = Warnings(self.node, self.hold_store, self.history)
        self._overrides = Overrides(self.node, self._state)
        self.publisher.on_publish = self._holds.recount
        self._joined = asyncio.Event()
        self._reloading = asyncio.Lock()
        self._tasks: set[asyncio.Task[object]] = set()
        self._supervising: asyncio.Task[object] | None = None

    def _spawn(self, coroutine: Coroutine[None, None, object]) -> asyncio.Task[object]:
        """Half a balancer is worse than none, so an error in any part ends the whole."""

        def done(task: asyncio.Task[object]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._fail(error)

        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(done)
        return task

    def _fail(self, error: BaseException) -> None:
        if not self.failure.done():
            self.failure.set_exception(error)

    # Starting and stopping.

    async def start(self) -> None:
        """Returns once it is serving, with the cluster's state and its first verdicts."""
        self._log_doubts()
        self._supervising = self._spawn(self.supervisor.run())
        for part in self.history.run(), self.publisher.run(), self._overrides.run(), self._chores():
            self._spawn(part)
        self._resolver.want("file", Driver.hosts(self.settings))
        await self._resolver.tried()
        self.driver.start(self._serve_peer)
        await self._joined.wait()
        await self._holds.gather()
        await self.publisher.flush()
        slowest = max(pool.health.timeout for pool in self.settings.pools.values())
        await self.publisher.first_verdicts(within=slowest + 3)
        self.publisher.serving = True
        await self.publisher.flush()
        await self.supervisor.applied()
        await self.history.caught_up.wait()
        self.ready = True
        self._spawn(self._holds.keep())

    def _log_doubts(self) -> None:
        for doubt in warnings.about(self.settings):
            self.history.note(Event("warning", doubt, {"file": str(self._path)}))

    async def stop(self) -> None:
        """Finish what is in flight. Gossip goes last, as those requests still need verdicts."""
        was_ready, self.stopping = self.ready, True
        if was_ready:
            await asyncio.sleep(self.settings.timeouts.shutdown_delay)
        self.supervisor.stop()
        if self._supervising is not None:
            await asyncio.wait([self._supervising], timeout=self.settings.timeouts.shutdown + 2)
        self.supervisor.kill()
        if was_ready:
            await self._holds.flush()
        self.driver.stop()
        try:
            await self._overrides.save()
            if was_ready:
                await self._holds.save()
        except CannotSave as error:
            logs.log("error", "state is not saved", reason=str(error))
        self._state.close()

    # What the parts tell each other.

    def _resolved(self) -> None:
        self.driver.configure()
        self.publisher.refresh()

    def _node_changed(self, changed: Changed) -> None:
        if twin := changed.twin:
            problem = f"the balancer at {twin.address} already has the node name {twin.node!r}"
            self._fail(CannotStart(f"{problem}; give each its own `cluster.node`"))
        if changed.joined:
            self._joined.set()
        if changed.pools:
            self._overrides.unsaved.set()
        if changed.peers:
            self._holds.streams.wake()
        if changed.views:
            self._holds.configure(self.settings)
            self.warnings.review()
        if changed.views or changed.paths:
            self.publisher.refresh()

    def _hear_worker(self, worker: WorkerProcess, message: Message) -> None:
        match message:
            case Visits() | Confirm() | CatchUp():
                self._holds.hear(worker, message)
            case Troubled():
                self.warnings.troubled(message.pool, message.trouble)
            case Failed():
                self.driver.connection_failed((message.pool, message.backend))
            case Detour():
                self._spawn(self._detour(worker, message))

    async def _detour(self, worker: WorkerProcess, request: Detour) -> None:
        backend, transport = (request.pool, request.backend), self.driver.transport
        stream = await peers.open_relay(self.node, transport, backend) if transport else None
        if stream is None:
            worker.channel.send(Detoured(request.ticket))
            return
        with stream:
            worker.channel.send(Detoured(request.ticket), [stream.socket.fileno()])

    async def _serve_peer(self, stream: Stream, frame: Frame) -> None:
        match frame:
            case Follow():
                await self._holds.streams.serve(stream, frame)
            case Relay() if workers := [each for each in self.supervisor.workers if each.applied]:
                relayed = Relayed(frame.pool, frame.backend)
                random.choice(workers).channel.send(relayed, [stream.socket.fileno()])
            case Inquiry():
                self.node.learn(frame.records, monotonic())
                with suppress(CannotSave):  # it is logged, and whoever asks has saved them
                    await self._overrides.save()
                await self._applied()
                await stream.send(self.loads.of((frame.pool, frame.backend)))

    async def _chores(self) -> None:
        while True:
            await asyncio.sleep(CHORES_EVERY)
            self.warnings.review()
            for backend in self.loads.leaving_in_use():
                self.node.leaving.in_use(backend, monotonic())

    # What an operator can ask.

    async def change(self, backend: BackendId, request: Callable[[Change], Fields]) -> None:
        await self._overrides.make(backend, request)
        await self._applied()
        with suppress(TimeoutError):  # for the new shares, unless the ring is very large
            async with asyncio.timeout(1):
                await self.history.caught_up.wait()

    async def inquire(self, backend: BackendId) -> dict[str, Load | None]:
        """Each live member's load, once it has applied the backend's overrides as we have them."""
        loads: dict[str, Load | None] = {}
        if self.driver.transport is not None:
            inquiry = Inquiry(*backend, self._overrides.encoded(backend))
            loads = await peers.inquire(self.driver.transport, self.node.membership.peers, inquiry)
        return loads | {self.node.author.me.node: self.loads.of(backend)}

    async def _applied(self) -> None:
        self.driver.step()
        await self.publisher.flush()
        try:
            async with asyncio.timeout(APPLIED_WITHIN):
                await self.supervisor.applied()
        except TimeoutError:
            logs.log("warning", "a worker is slow to apply a change", waited=APPLIED_WITHIN)

    async def reload(self) -> list[str]:
        """Apply the file, and return the keys that need a restart. A bad file changes nothing."""
        async with self._reloading:
            try:
                loaded = await asyncio.to_thread(load, self._path)
            except ConfigError as error:
                self.reloads["failure"] += 1
                fields: dict[str, object] = {"reason": "; ".join(error.faults)}
                self.history.note(Event("error", "reload failed; nothing has changed", fields))
                raise
            settings, fixed = reloading.keep_fixed(self.settings, loaded)
            self._resolver.want("reload", Driver.hosts(settings))
            await self._resolver.tried()
            self.settings, self.server_names = settings, reloading.server_names(settings)
            logs.configure(settings.log)
            dialling.tls_context.cache_clear()
            pids = [worker.process.pid for worker in self.supervisor.workers]
            sockets.raise_descriptor_limit(settings, pids)
            self.publisher.configure(settings, self.server_names)
            self.driver.configure(settings)
            self._holds.configure(settings)
            fixed += [key for key in self._holds.needing_restart(settings) if key not in fixed]
            self._resolver.want("file", Driver.hosts(settings))
            self.on_reload()
            await self._applied()
            self.reloads["success"] += 1
            self._log_doubts()
            self.history.note(Event("info", "reloaded", {"file": str(self._path)}))
            if fixed:
                message = "some keys keep their old values until a restart"
                self.history.note(Event("warning", message, {"keys": ", ".join(fixed)}))
            return fixed

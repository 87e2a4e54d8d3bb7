"""Restarting in place: this process becomes the code that is now on disk.

    trial -> take the new ports -> bring everything to rest -> exec ... -> conclude

Until the exec nothing has changed, and any failure leaves the balancer as it was. Workers serve
throughout. They are this process's children before and after, and their channels stay open.
"""

import asyncio
import os
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from pathlib import Path
from typing import NoReturn

import msgspec

from stickylb import __version__, dialling, logs
from stickylb.config.faults import ConfigError
from stickylb.control import handover, trial
from stickylb.control.driver import Driver, name_is_taken
from stickylb.control.handover import Handover, Plan
from stickylb.control.history import Event, History
from stickylb.control.reloading import Reloader
from stickylb.control.report import RestartReport
from stickylb.control.resolver import Resolver
from stickylb.control.sockets import CannotStart, Ports, wanted_by
from stickylb.control.state import CannotSave, require_writable
from stickylb.control.supervisor import TOO_MANY_FORMER, Supervisor
from stickylb.control.tasks import Tasks, describe
from stickylb.control.trial import CannotRestart, Command
from stickylb.ipc.memory import Memory

WORKERS_WITHIN = 30.0

Rest = Callable[[], AbstractAsyncContextManager[None]]


class Busy(CannotRestart):
    pass


class Attempt:
    """One attempt to restart. It ends only by failing, as a successful exec never returns."""

    def __init__(self, caller: int | None) -> None:
        self.caller = caller  # the descriptor of a connection that awaits the outcome
        self.tried, self.ended = asyncio.Event(), asyncio.Event()  # `tried` is also set at the end
        self.failure: ConfigError | CannotRestart | None = None


class Restarter:
    def __init__(
        self,
        ports: Ports,
        resolver: Resolver,
        driver: Driver,
        supervisor: Supervisor,
        reloader: Reloader,
        history: History,
        tasks: Tasks,
        hand_over: Callable[[Plan, int | None], Handover],
    ) -> None:
        self._ports, self._resolver, self._driver = ports, resolver, driver
        self._supervisor, self._reloader, self._history = supervisor, reloader, history
        self._tasks, self._hand_over = tasks, hand_over
        self._command = Command.ours()
        self._task: asyncio.Task[object] | None = None
        self.rests: list[Rest] = []  # each is entered just before the exec, in this order
        self.results: Counter[str] = Counter(success=0, failure=0)
        self.last = RestartReport("none")
        self.idle = asyncio.Event()
        self.idle.set()

    # In the old process.

    def begin(self, caller: int | None = None) -> Attempt:
        """Raises Busy."""
        if not self.idle.is_set():
            raise Busy("a restart is under way")
        self._mark_running()
        self._task = self._tasks.spawn("restart", self._try(attempt := Attempt(caller)))
        return attempt

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def _mark_running(self) -> None:
        self.idle.clear()
        self.last = RestartReport("running")

    async def _try(self, attempt: Attempt) -> None:
        try:
            async with self._reloader.turn:
                await self._restart(attempt)
        except asyncio.CancelledError:
            attempt.failure = CannotRestart("the balancer is stopping")
            raise
        except (ConfigError, CannotRestart) as error:
            attempt.failure = error
        except (CannotStart, CannotSave) as error:
            attempt.failure = CannotRestart(str(error))
        except Exception as error:
            attempt.failure = CannotRestart(describe(error))
            raise
        finally:
            self._ports.close_all_but(wanted_by(self._reloader.settings))
            self._resolver.want("restart", {})
            reason = "; ".join(str(attempt.failure).splitlines())
            self._end("restart failed; nothing has changed", reason)
            attempt.tried.set()
            attempt.ended.set()

    async def _restart(self, attempt: Attempt) -> NoReturn:
        if not self._supervisor.has_room_for_former:
            raise Busy(TOO_MANY_FORMER)
        logs.log("info", "restarting")
        plan = await trial.run(self._command)
        self._require_free_name(plan)
        if plan.broken_engine and self._reloader.engine.name == "native":
            # Half an upgrade must not cost a running balancer its HTTP/2 and most of its speed.
            raise CannotRestart(f"{plan.broken_engine}, or write `engine: aiohttp`")
        if plan.state_dir != str(self._reloader.settings.state_dir):
            await asyncio.to_thread(require_writable, Path(plan.state_dir))
        self._ports.open(plan.ports)
        self._resolver.want("restart", plan.hosts)
        await self._resolver.tried()
        attempt.tried.set()
        async with AsyncExitStack() as resting:
            for rest in self.rests:
                await resting.enter_async_context(rest())
            self._ports.open(plan.ports)  # a snapshot may have closed the new ones meanwhile
            trial.require_same_code(plan)
            self._replace_process(plan, attempt.caller)
        raise AssertionError("unreachable")

    def _require_free_name(self, plan: Plan) -> None:
        """Refuse a node name that a live peer has, as the younger of two such balancers stops."""
        if (cluster := self._reloader.settings.cluster) is None:
            return
        for peer in self._driver.node.store.members.values():
            if peer.live and peer.node != cluster.node and (cluster.name, peer.node) == plan.member:
                raise CannotRestart(name_is_taken(peer))

    def _replace_process(self, plan: Plan, caller: int | None) -> NoReturn:
        """Nothing here awaits, so nothing changes between the handover and the exec."""
        descriptors: list[int] = []
        leaves = plan.identity != handover.identity(self._reloader.settings)
        has_left = False
        try:
            state = self._hand_over(plan, caller)
            memory = Memory.holding(msgspec.msgpack.encode(state))
            for each in (descriptors := [memory.descriptor, *state.descriptors()]):
                os.set_inheritable(each, True)
            logs.flush()
            if has_left := leaves:
                self._driver.leave()
            else:
                self._driver.announce_restart()
            environment = {**os.environ, handover.VARIABLE: str(memory.descriptor)}
            os.execve(self._command.program, self._command.arguments, environment)
        except OSError as error:
            failure = f"cannot run {self._command.program}: {dialling.describe(error)}"
            if has_left:
                self._tasks.end_process(CannotStart(f"{failure}, having left the cluster"))
            raise CannotRestart(failure) from error
        finally:
            for each in descriptors:
                os.set_inheritable(each, False)
            self._supervisor.take_back()

    # In the new process.

    def resume(self, results: dict[str, int]) -> None:
        self.results.update(results)
        self._mark_running()

    async def conclude(self, former_release: str) -> RestartReport:
        """Wait for the new workers. Until they serve, the former ones go on accepting."""
        with suppress(TimeoutError):
            async with asyncio.timeout(WORKERS_WITHIN):
                await self._supervisor.staffed()
                await self._supervisor.applied(even_if_hung=False)
                self.results["success"] += 1
                self.last = RestartReport("succeeded")
                fields: dict[str, object] = {"version": __version__, "was": former_release}
                fields["engine"] = self._reloader.engine.name
                self._history.note(Event("info", "restarted", fields))
                self.idle.set()
                return self.last
        failing = [f"{task}: {why}" for task, why in self._tasks.failing().items()]
        cause = self._supervisor.trouble or "; ".join(failing) or "they are slow to start"
        message = "restart failed; control is new, but its workers do not serve"
        self._end(message, f"the new workers do not serve, so the former ones go on: {cause}")
        return self.last

    def _end(self, message: str, reason: str) -> None:
        self.results["failure"] += 1
        self.last = RestartReport("failed", reason)
        self._history.note(Event("error", message, {"reason": reason}))
        self.idle.set()


def inherited() -> Handover | None:
    """What the process before this one has left, if it was replaced by a restart."""
    if (descriptor := os.environ.pop(handover.VARIABLE, None)) is None:
        return None
    state = msgspec.msgpack.decode(Memory(inherited=int(descriptor)).read(), type=Handover)
    for each in state.descriptors():
        os.set_inheritable(each, False)
    return state

"""The workers: starting them, replacing the dead, and keeping each on the latest snapshot.

One loop compares the workers that exist with those that are wanted, and corrects the difference.
All its state is in the workers' records, so it can be started again at any point.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from msgspec.structs import replace

from stickylb import __version__, dialling, logs, shortages
from stickylb.control import handover
from stickylb.control.sockets import Listening
from stickylb.control.tally import Tally
from stickylb.control.worker_process import Receive, WorkerProcess, describe_exit
from stickylb.control.worker_program import WorkerProgram
from stickylb.ipc import counters, messages
from stickylb.ipc.memory import Memory
from stickylb.ipc.messages import CONTRACT, Applied, Hello, Message, Snapshot

LOOK_EVERY = 0.25
HUNG_AFTER = 12  # checks with no pulse, after which other workers take its new connections
FROZEN_AFTER = 120  # checks with no pulse, after which the worker is killed
MOST_GENERATIONS = 24  # of former workers
TOO_MANY_FORMER = (
    f"the workers of {MOST_GENERATIONS} restarts still have connections; wait for some to finish, "
    "or shorten `timeouts.handover` and reload"
)
_REFUSALS: dict[int, str] = {
    counters.Lack.ROOM: "at its share of `limits.connections`",
    counters.Lack.DESCRIPTORS: "out of descriptors",
}
_EXIT_WITHIN = 2.0  # once its channel has closed, or it has been told to end at once
_YOUNG = 5.0  # a worker that dies within this many seconds is replaced after a pause
_LONGEST_PAUSE = 5.0  # that pause doubles up to this


class Supervisor:
    def __init__(
        self, program: WorkerProgram, receive: Receive, past: handover.Workers | None = None
    ) -> None:
        self._program, self._deliver, self.tally = program, receive, Tally(past)
        self.workers = [
            WorkerProcess.inherit(self.tally.take(each.seat), self._receive, each)
            for each in (past.running if past else ())
        ]
        self._unheard = list(self.workers)  # until `hear_inherited`
        self.replaced = past.deaths if past else 0
        self.wanted, self.handover_timeout = 1, 0.0
        self.trouble = ""  # what last went wrong with a current worker, until all serve again
        self._snapshot: Snapshot | None = None
        self._memories: Sequence[Memory] = ()
        self._listening: Sequence[Sequence[Listening]] = ()  # by listener
        self._pauses: defaultdict[int, float] = defaultdict(float)  # by index
        self._start_at: defaultdict[int, float] = defaultdict(float)
        self._kill_at: dict[WorkerProcess, float] = {}
        self._woken, self._progress = asyncio.Event(), asyncio.Event()
        self._next_look = 0.0
        self._stopping = self._has_served = False

    def configure(self, workers: int, handover_timeout: float) -> None:
        self.wanted, self.handover_timeout = workers, handover_timeout
        self._woken.set()

    def hear_inherited(self) -> None:
        """Begin to read what the inherited workers have said since the restart began."""
        while self._unheard:
            worker = self._unheard.pop()
            worker.channel.open()
            worker.channel.send(messages.Resume())
        self._woken.set()

    def hear_all(self) -> None:
        """Deliver what the workers have said, without waiting for the event loop to notice it."""
        for worker in list(self.workers):
            if worker not in self._unheard:
                worker.channel.read()

    def hand_over(self) -> handover.Workers:
        for worker in self.workers:
            worker.channel.send(messages.Pause())
        running = [each.hand_over() for each in self.workers]
        tally = self.tally
        return handover.Workers(
            running, tally.memory.descriptor, tally.of_the_dead(), self.replaced
        )

    def take_back(self) -> None:
        """Resume the workers, because the restart has failed after `hand_over`."""
        for worker in self.workers:
            worker.channel.send(messages.Resume())

    # The workers' state.

    def having(self, *roles: handover.Role) -> list[WorkerProcess]:
        return [worker for worker in self.workers if worker.role in roles]

    def accepting(self) -> list[WorkerProcess]:
        """The workers that would serve a new connection."""
        return [each for each in self.having("current", "outgoing") if _is_well(each)]

    def refusal(self) -> str | None:
        """Why every worker that accepts would refuse a new connection."""
        causes = {_REFUSALS.get(counters.lack(each.counters), "") for each in self.accepting()}
        return " or ".join(sorted(causes)) if causes and all(causes) else None

    @property
    def is_staffed(self) -> bool:
        well = {each.index for each in self.having("current") if _is_well(each)}
        return well.issuperset(range(self.wanted))

    @property
    def has_room_for_former(self) -> bool:
        return len({each.since for each in self.having("former")}) < MOST_GENERATIONS

    # The supervising loop.

    async def run(self) -> None:
        """Supervise until `stop` has been called and the last worker has ended."""
        while self.workers or not self._stopping:
            self._woken.clear()
            self._review(monotonic())
            self._progress.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_EVERY / (10 if self._kill_at else 2)):
                    await self._woken.wait()

    def _review(self, now: float) -> None:
        if now >= self._next_look:
            self._next_look = now + LOOK_EVERY
            for worker in self.workers:
                self._look_at(worker)
        for worker in list(self.workers):
            self._bury_if_dead(worker, now)
        if self.is_staffed:
            self.trouble, self._has_served = "", True
            surplus = [each for each in self.having("current") if each.index >= self.wanted]
            for worker in (*surplus, *self.having("outgoing")):
                worker.role, worker.since = "former", now
        present = {worker.index for worker in self.having("current")}
        for index in () if self._stopping else range(self.wanted):
            if index not in present and now >= self._start_at[index]:
                self._start(index, now)
        for worker in self.workers:
            self._order_to_end(worker, now)
        self._offer_all()

    def _look_at(self, worker: WorkerProcess) -> None:
        worker.look(expected=worker.serves or not worker.hello or self._snapshot is not None)
        if worker.still_for == HUNG_AFTER and worker.role == "current":
            self.trouble = f"worker {worker.process.pid} has stopped running"
        if worker.still_for >= FROZEN_AFTER and worker not in self._kill_at:
            logs.log("error", "a worker is frozen, and is killed", pid=worker.process.pid)
            self._kill_at[worker] = 0.0

    def _start(self, index: int, now: float) -> None:
        seat = None
        try:
            seat = self.tally.take()
            worker = WorkerProcess.start(seat, self._receive, self._program.command())
        except OSError as error:
            if seat is not None:
                self.tally.give_back(seat)
            shortages.note(error)
            self.trouble = f"cannot start a worker: {dialling.describe(error)}"
            logs.log("error", "cannot start a worker", reason=dialling.describe(error))
            return self._wait_to_start(index, 0.0, now)
        worker.index, worker.since = index, now
        self.workers.append(worker)
        return worker.channel.open()

    def _wait_to_start(self, index: int, lived: float, now: float) -> None:
        pause = 0.0 if lived > _YOUNG else min(self._pauses[index] * 2 + 0.05, _LONGEST_PAUSE)
        self._pauses[index], self._start_at[index] = pause, now + pause

    def _bury_if_dead(self, worker: WorkerProcess, now: float) -> None:
        """Remove a dead worker, but only once its channel has been read to the end, so that its
        last visits are not lost."""
        if worker.channel.closed.is_set():
            self._kill_at.setdefault(worker, now + _EXIT_WITHIN)
        if now >= self._kill_at.get(worker, float("inf")):
            worker.process.kill()
        if not worker.channel.closed.is_set() or (status := worker.process.poll()) is None:
            return
        self.tally.give_back(worker.seat)
        self.workers.remove(worker)
        del self._kill_at[worker]
        pid, reason = worker.process.pid, describe_exit(status)
        if self._stopping:
            return
        if worker.role == "former" and status == 0:
            logs.log("info", "a former worker has finished", pid=pid)
            return
        self.replaced += 1
        if worker.role != "current":
            logs.log("error", "a former worker died", pid=pid, reason=reason)
            return
        logs.log("error", "a worker died, and is replaced", pid=pid, reason=reason)
        self.trouble = f"a worker died ({reason}){_mend(worker)}"
        self._wait_to_start(worker.index, now - worker.since, now)

    def _order_to_end(self, worker: WorkerProcess, now: float) -> None:
        """Tell a worker to retire or stop, if it is due to. If its channel is full, the next review
        sends the order again."""
        order: Message
        if worker.role == "former" and now >= worker.since + self.handover_timeout:
            order = messages.Stop(at_once=True)
        elif self._stopping:
            order = messages.Stop(at_once=False)
        elif worker.role == "former":
            order = messages.Retire()
        else:
            return
        if order == worker.ordered or worker in self._kill_at or not worker.channel.send(order):
            return
        worker.ordered = order
        if order == messages.Stop(at_once=True):
            self._kill_at[worker] = now + _EXIT_WITHIN
            message = "closing a former worker's connections at timeouts.handover"
            logs.log("warning", message, pid=worker.process.pid)

    # Snapshots.

    def publish(
        self,
        snapshot: Snapshot,
        memories: Sequence[Memory],
        listening: Sequence[Sequence[Listening]],
    ) -> None:
        self._snapshot, self._memories, self._listening = snapshot, memories, listening
        pools = snapshot.pools.values()
        self.tally.forget_all_but(
            {p.series for p in pools} | {b.series for p in pools for b in p.backends}
        )
        self._offer_all()

    def _offer_all(self) -> None:
        """Offer each worker the latest snapshot. If it cannot take it now, the next review
        retries."""
        if (snapshot := self._snapshot) is None:
            return
        stand_ins = self._stand_ins()
        for worker in self.workers:
            if worker in self._unheard or (self._stopping and not worker.serves):
                continue
            own = [] if self._stopping else self._sockets_of(worker, stand_ins)
            sockets = {each.number: listener for listener, each in own}
            if worker.lacks(snapshot.serial, sockets) and not self._is_ending(worker):
                descriptors = {memory.number: memory.descriptor for memory in self._memories}
                descriptors |= {each.number: each.socket.fileno() for _, each in own}
                worker.offer(replace(snapshot, sockets=sockets), descriptors)

    def _is_ending(self, worker: WorkerProcess) -> bool:
        """Whether a worker must get no more snapshots. At a stop it must first get its order, or a
        snapshot would take its sockets away before it had accepted their waiting connections."""
        return worker in self._kill_at or (self._stopping and worker.ordered is None)

    def _stand_ins(self) -> dict[int, WorkerProcess]:
        """Who accepts in place of each worker that is dead, hung or still starting."""
        well = self.accepting()
        if not well or not (self._has_served or self.having("outgoing")):
            return {}
        lacking = set(range(self.wanted)) - {worker.index for worker in well}
        return {index: well[index % len(well)] for index in lacking}

    def _sockets_of(
        self, worker: WorkerProcess, stand_ins: dict[int, WorkerProcess]
    ) -> list[tuple[int, Listening]]:
        """The sockets that a worker accepts on, each with its listener's number. Spare sockets,
        left from when there were more workers, are shared by all."""
        if worker.role == "former":
            return []
        indexes = [worker.index, *(i for i, other in stand_ins.items() if other is worker)]
        return [
            (listener, each)
            for listener, copies in enumerate(self._listening)
            for each in (*(copies[i % len(copies)] for i in indexes), *copies[self.wanted :])
        ]

    def _receive(self, worker: WorkerProcess, message: Message) -> None:
        match message:
            case Hello() if message.contract != CONTRACT:
                problem = "a worker speaks another version of the contract; restart the balancer"
                logs.log("error", problem, ours=CONTRACT, its=message.contract)
                worker.channel.close()
            case Hello():
                worker.hello = message
                self._woken.set()
            case Applied():
                worker.answered(message)
                if message.done:
                    self._woken.set()
            case _:
                self._deliver(worker, message)

    async def applied(self, even_if_hung: bool = True) -> None:
        """Wait until some worker serves by the latest snapshot, and none by an earlier one."""
        # Snapshots of the former process do not count, so wait for at least our first.
        serial = self._snapshot.serial if self._snapshot else 1
        while not self._stopping:
            serving = [w for w in self.workers if w.serves and w not in self._kill_at]
            serving = [w for w in serving if even_if_hung or _is_well(w)]
            if serving and all(worker.applied >= serial for worker in serving):
                return
            await self._next_review()

    async def staffed(self) -> None:
        """Wait until the workers that are wanted accept, and no others."""
        while not (self._stopping or (self.is_staffed and self._only_wanted_accept())):
            await self._next_review()

    def _only_wanted_accept(self) -> bool:
        return not self.having("outgoing") and len(self.having("current")) == self.wanted

    async def _next_review(self) -> None:
        self._progress.clear()
        await self._progress.wait()

    # Ending.

    def stop(self) -> None:
        """Have the workers finish what is in flight. `run` returns when they have."""
        self._stopping = True
        self.hear_inherited()

    def kill(self) -> None:
        self._stopping = True
        for worker in self.workers:
            worker.process.kill()


def _is_well(worker: WorkerProcess) -> bool:
    return worker.serves and worker.still_for < HUNG_AFTER and not worker.channel.closed.is_set()


def _mend(worker: WorkerProcess) -> str:
    """Advice for a worker that died while starting. A new worker runs the code that is on disk now,
    which may differ from control's."""
    if worker.serves:
        return ""
    if worker.hello is not None and worker.hello.release != __version__:
        return f" of release {worker.hello.release}, under {__version__}; run `stickylb restart`"
    return " as it started; if the package has changed on disk, mend it and run `stickylb restart`"

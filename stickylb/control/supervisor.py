"""The workers: starting them, replacing the dead, and keeping each on the latest snapshot."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from msgspec.structs import replace

from stickylb import dialling, logs
from stickylb.ipc import channel, counters
from stickylb.ipc.channel import Channel
from stickylb.ipc.counters import Total
from stickylb.ipc.memory import Memory, descriptor_numbers
from stickylb.ipc.messages import CONTRACT, Applied, Hello, Message, Snapshot, Stop
from stickylb.ipc.snapshot import Setup

AIOHTTP_ENGINE = (sys.executable, "-P", "-m", "stickylb.runtime.worker")
_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
LOOK_EVERY = 1.0
FROZEN_AFTER = 30  # looks
_RESEND_AFTER = 0.1
_YOUNG = 5.0  # a worker that dies sooner is replaced after a pause,
_LONGEST_PAUSE = 5.0  # which doubles up to this


class Seat(NamedTuple):
    """What passes from a worker to the one that replaces it."""

    number: int
    sockets: Mapping[int, socket.socket]  # its own listening ones, by their numbers
    memory: Memory  # of all counters
    counters: memoryview  # its own region of that


class _Held(NamedTuple):
    """What a worker keeps of one snapshot for the next."""

    setup: Setup | None
    descriptors: frozenset[int]


class WorkerProcess:
    def __init__(
        self,
        seat: Seat,
        receive: Callable[["WorkerProcess", Message], None],
        program: Sequence[str] = AIOHTTP_ENGINE,
        stderr: int | None = None,
    ) -> None:
        ours, theirs = channel.pair()
        self.seat, self.counters = seat, seat.counters
        self.channel = Channel(ours, lambda message, _: receive(self, message))
        self.sent = self.applied = 0  # serials of snapshots
        self.hello: Hello | None = None
        self._holding = self._offered = _Held(None, frozenset())
        passed = [*(sock.fileno() for sock in theirs), seat.memory.descriptor]
        # It inherits the blocked signals, and so cannot be interrupted before it ignores them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            self.process = subprocess.Popen(
                [*program, *map(str, [seat.number, *passed])],
                stdin=subprocess.DEVNULL,
                stderr=stderr,
                pass_fds=passed,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for sock in theirs:
                sock.close()

    def offer(self, snapshot: Snapshot, descriptors: Mapping[int, int]) -> bool:
        """Send a snapshot, less its setup and its descriptors where the worker has them already."""
        setup, new = snapshot.setup, sorted(descriptors.keys() - self._holding.descriptors)
        shortened = None if setup is self._holding.setup else setup
        message = replace(snapshot, setup=shortened, descriptors=tuple(new))
        if not self.channel.send(message, [descriptors[number] for number in new]):
            return False
        self.sent, self._offered = snapshot.serial, _Held(setup, frozenset(descriptors))
        return True

    def answered(self, answer: Applied) -> None:
        if answer.done:
            self.applied, self._holding = answer.serial, self._offered
        else:
            self.sent = self.applied

    async def end_if_frozen(self) -> None:
        """Its share of new connections would wait for ever. We count our own looks, not the time,
        so that a pause of the whole machine convicts nobody."""
        last, unchanged = 0, 0
        while unchanged < FROZEN_AFTER:
            await asyncio.sleep(LOOK_EVERY)
            last, before = counters.pulse(self.counters), last
            unchanged = unchanged + 1 if last and last == before else 0
        logs.log("error", "a worker is frozen, and is killed", pid=self.process.pid)
        self.process.kill()

    async def reap(self) -> int:
        with suppress(subprocess.TimeoutExpired):
            return await asyncio.to_thread(self.process.wait, 2)
        self.process.kill()
        return await asyncio.to_thread(self.process.wait)


class Supervisor:
    def __init__(
        self,
        sockets: Sequence[Sequence[socket.socket]],
        receive: Callable[[WorkerProcess, Message], None],
    ) -> None:
        """`sockets` has each worker's own."""
        self._deliver = receive
        memory = Memory((len(sockets) + 1) * counters.SIZE)
        mapped = memory.map()
        self.socket_numbers = [next(descriptor_numbers) for _ in sockets[0]]  # by listener
        numbered = (dict(zip(self.socket_numbers, own, strict=True)) for own in sockets)
        self._seats = [
            Seat(number, own, memory, counters.region(mapped, number))
            for number, own in enumerate(numbered)
        ]
        self.rows = counters.Rows(mapped, len(sockets))  # control's own, for workers to read
        self.workers: list[WorkerProcess] = []
        self.replaced = 0
        self._snapshot: Snapshot | None = None
        self._memories: Sequence[Memory] = ()
        self._of_the_dead: defaultdict[int, Total] = defaultdict(Total)
        self._progress = asyncio.Event()
        self._stopping = False

    async def run(self) -> None:
        """Until `stop`."""
        await asyncio.gather(*map(self._keep_one, self._seats))

    async def _keep_one(self, seat: Seat) -> None:
        pause = 0.0
        while not self._stopping:
            started = monotonic()
            try:
                worker = WorkerProcess(seat, self._receive)
            except OSError as error:
                logs.log("error", "cannot start a worker", reason=dialling.describe(error))
            else:
                await self._attend(worker)
            pause = 0.0 if monotonic() - started > _YOUNG else min(pause * 2 + 0.05, _LONGEST_PAUSE)
            await asyncio.sleep(0 if self._stopping else pause)

    async def _attend(self, worker: WorkerProcess) -> None:
        await worker.channel.open()
        self.workers.append(worker)
        if self._stopping:
            worker.channel.close()
        watching = asyncio.create_task(worker.end_if_frozen())
        await worker.channel.closed.wait()
        watching.cancel()
        status = await worker.reap()
        for series, row in counters.read(worker.counters):
            self._of_the_dead[series].add_row(row)
            self._of_the_dead[series].zero_gauges()
        counters.clear(worker.counters)
        self.workers.remove(worker)
        self._progress.set()
        if not self._stopping:
            self.replaced += 1
            reason = f"killed by signal {-status}" if status < 0 else f"exit status {status}"
            logs.log(
                "error", "a worker died, and is replaced", pid=worker.process.pid, reason=reason
            )

    def publish(self, snapshot: Snapshot, memories: Sequence[Memory]) -> None:
        self._snapshot, self._memories = snapshot, memories
        pools = snapshot.pools.values()
        current = {p.series for p in pools} | {b.series for p in pools for b in p.backends}
        for series in self._of_the_dead.keys() - current - {counters.BALANCER}:
            del self._of_the_dead[series]
        for worker in self.workers:
            self._offer(worker)

    def _offer(self, worker: WorkerProcess) -> None:
        """One snapshot at a time, so that a busy worker skips those that are already old."""
        snapshot = self._snapshot
        if not (snapshot and worker.hello and worker.applied == worker.sent < snapshot.serial):
            return
        descriptors = {memory.number: memory.descriptor for memory in self._memories}
        if not self._stopping:
            descriptors |= {number: sock.fileno() for number, sock in worker.seat.sockets.items()}
        elif not worker.applied:
            return  # the listening sockets are closed, and it has nothing to finish
        if not worker.offer(snapshot, descriptors) and not worker.channel.closed.is_set():
            asyncio.get_running_loop().call_later(_RESEND_AFTER, self._offer, worker)

    def _receive(self, worker: WorkerProcess, message: Message) -> None:
        match message:
            case Hello() if message.contract != CONTRACT:
                problem = "a worker speaks another version of the contract; restart the balancer"
                logs.log("error", problem, ours=CONTRACT, its=message.contract)
                worker.channel.close()
            case Hello():
                worker.hello = message
                self._offer(worker)
            case Applied(done=True):
                worker.answered(message)
                self._progress.set()
                self._offer(worker)
            case Applied():
                worker.answered(message)
                asyncio.get_running_loop().call_later(_RESEND_AFTER, self._offer, worker)
            case _:
                self._deliver(worker, message)

    async def applied(self) -> None:
        """Wait until every worker serves by the latest snapshot."""
        serial = self._snapshot.serial if self._snapshot else 0
        while sum(worker.applied >= serial for worker in self.workers) < len(self._seats):
            if self._stopping:
                return
            self._progress.clear()
            await self._progress.wait()

    def totals(self, only: Container[int] | None = None) -> defaultdict[int, Total]:
        """The counters of each series, summed over the workers, living and dead."""
        totals: defaultdict[int, Total] = defaultdict(Total)
        for series, total in self._of_the_dead.items():
            totals[series].add(total)
        for worker in self.workers:
            for series, row in counters.read(worker.counters):
                if only is None or series in only:
                    totals[series].add_row(row)
        return totals

    def stop(self) -> None:
        """Have the workers finish what is in flight. `run` returns when they have."""
        self._stopping = True
        self._progress.set()
        for seat in self._seats:
            for sock in seat.sockets.values():
                sock.close()
        for worker in self.workers:
            worker.channel.send(Stop())

    def kill(self) -> None:
        self._stopping = True
        for worker in self.workers:
            worker.process.kill()

"""The workers: starting them, replacing the dead, and keeping each on the latest snapshot."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from stickylb import dialling, logs
from stickylb.ipc import channel, counters
from stickylb.ipc.channel import Channel
from stickylb.ipc.counters import Total
from stickylb.ipc.memory import Memory
from stickylb.ipc.messages import Applied, Message, Snapshot, Stop

_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
LOOK_EVERY = 1.0
FROZEN_AFTER = 30  # looks
_RESEND_AFTER = 0.1
_LONGEST_PAUSE = 5.0  # before replacing a worker that keeps dying young


class Seat(NamedTuple):
    """What passes from a worker to the one that replaces it."""

    number: int
    sockets: Sequence[socket.socket]
    memory: Memory  # of all counters
    counters: memoryview  # its own region of that


class WorkerProcess:
    def __init__(
        self,
        seat: Seat,
        receive: Callable[["WorkerProcess", Message], None],
    ) -> None:
        ours, theirs = channel.pair()
        number, sockets, memory, self.counters = seat
        self.channel = Channel(ours, lambda message, _: receive(self, message))
        self.sent = self.applied = 0  # serials of snapshots
        passed = [*(s.fileno() for s in theirs), memory.descriptor, *(s.fileno() for s in sockets)]
        # It inherits the blocked signals, and so cannot be interrupted before it ignores them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "stickylb.runtime.worker",
                    *map(str, [number, *passed]),
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=passed,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for sock in theirs:
                sock.close()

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
        self._seats = [
            Seat(number, own, memory, counters.region(mapped, number))
            for number, own in enumerate(sockets)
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
            pause = 0.0 if monotonic() - started > _LONGEST_PAUSE else min(pause * 2 + 0.05, 5)
            await asyncio.sleep(0 if self._stopping else pause)

    async def _attend(self, worker: WorkerProcess) -> None:
        await worker.channel.open()
        self.workers.append(worker)
        if self._stopping:
            worker.channel.close()
        self._offer(worker)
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
        current = {s for pool in snapshot.pools.values() for s in pool.series.values()}
        for series in self._of_the_dead.keys() - current - {counters.BALANCER}:
            del self._of_the_dead[series]
        for worker in self.workers:
            self._offer(worker)

    def _offer(self, worker: WorkerProcess) -> None:
        """One snapshot at a time, so that a busy worker skips those that are already old."""
        snapshot = self._snapshot
        if snapshot is None or not worker.applied == worker.sent < snapshot.serial:
            return
        if worker.channel.send(snapshot, [memory.descriptor for memory in self._memories]):
            worker.sent = snapshot.serial
        elif not worker.channel.closed.is_set():
            asyncio.get_running_loop().call_later(_RESEND_AFTER, self._offer, worker)

    def _receive(self, worker: WorkerProcess, message: Message) -> None:
        if not isinstance(message, Applied):
            self._deliver(worker, message)
        elif message.done:
            worker.applied = message.serial
            self._progress.set()
            self._offer(worker)
        else:
            worker.sent = worker.applied
            asyncio.get_running_loop().call_later(_RESEND_AFTER, self._offer, worker)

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
            for sock in seat.sockets:
                sock.close()
        for worker in self.workers:
            worker.channel.send(Stop())

    def kill(self) -> None:
        self._stopping = True
        for worker in self.workers:
            worker.process.kill()

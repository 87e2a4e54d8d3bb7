"""A real worker process, driven only by the contract in docs/internals/workers.md."""

import asyncio
import json
import os
import queue
import resource
import signal
import tempfile
import threading
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from stickylb.control.tally import Tally
from stickylb.control.worker_process import WorkerProcess
from stickylb.control.worker_program import AIOHTTP_ENGINE, Command
from stickylb.ipc import counters
from stickylb.ipc.messages import CONTRACT, Applied, Hello
from tests.harness import native
from tests.harness.wire import PATIENCE, eventually

# The command that starts each engine's worker.
ENGINES = {"aiohttp": AIOHTTP_ENGINE}
if native.IS_TESTED:
    ENGINES["native"] = (str(native.PROGRAM),)


def cap_memory(pid, headroom):
    """Let a process on Linux map only so many more bytes of private memory."""
    used = int(Path(f"/proc/{pid}/status").read_text().split("VmData:")[1].split()[0]) << 10
    resource.prlimit(pid, resource.RLIMIT_DATA, (used + headroom,) * 2)


class Worker:
    """One process serves test after test, each by a snapshot of its own, so that they are quick."""

    def __init__(self, program):
        self.messages = []  # to control, but for those that applying a snapshot takes
        self._answers, self._serials = queue.Queue(), count(1)
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._logged = 0
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.tally = Tally()
        seat = self.tally.take()

        async def start():
            command = Command(program)
            self._worker = WorkerProcess.start(seat, self._receive, command, self._log.fileno())
            self._worker.channel.open()

        self._run(start())
        self.process = self._worker.process
        self.hello = self._answers.get(timeout=PATIENCE)
        assert self.hello.contract == CONTRACT

    def _receive(self, worker, message):
        if isinstance(message, Applied):
            worker.answered(message)
        if isinstance(message, Applied | Hello):
            self._answers.put(message)
        else:
            self.messages.append(message)

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(PATIENCE)

    def offer(self, snapshot, descriptors):
        """Says whether the worker applied it."""
        numbered = replace(snapshot, serial=next(self._serials))
        self._loop.call_soon_threadsafe(self._worker.offer, numbered, descriptors)
        answer = self._answers.get(timeout=PATIENCE)
        assert answer.serial == numbered.serial
        return answer.done

    def send(self, message, descriptors=()):
        async def send():
            assert self._worker.channel.send(message, descriptors)

        self._run(send())

    def rows(self):
        return dict(counters.read(self._worker.counters))

    def pulse(self):
        return counters.pulse(self._worker.counters)

    def lack(self):
        return counters.lack(self._worker.counters)

    def beats(self, number):
        """Wait until it has checked its deadlines so many more times, at ten a second."""
        target = self.pulse() + number
        eventually(lambda: self.pulse() >= target)

    def new_lines(self):
        """What it has logged since the last call. A line that is not JSON is kept as its text."""
        data = os.pread(self._log.fileno(), 1 << 26, self._logged)
        whole = data[: data.rfind(b"\n") + 1]
        self._logged += len(whole)
        lines = whole.decode().splitlines()
        return [json.loads(x) if x.startswith("{") else {"message": x, "level": "?"} for x in lines]

    @contextmanager
    def frozen(self):
        """So that all that happens meanwhile is waiting for it at once."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def close(self):
        self.process.kill()
        self.process.wait()
        self._run(self._worker.channel.closed.wait())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._log.close()

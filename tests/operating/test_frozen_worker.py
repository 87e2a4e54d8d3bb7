import asyncio
import signal

from stickylb.control import supervisor
from stickylb.control.compiler.setup import compile_setup
from stickylb.ipc import counters
from stickylb.ipc.messages import Snapshot
from stickylb.settings import Settings
from tests.harness.waiting import until


async def test_a_frozen_worker_is_replaced(monkeypatch):
    workers = supervisor.Supervisor([[]], lambda worker, message: None)
    setup = compile_setup(Settings({}, "", listeners=()), {}, [], {})
    workers.publish(Snapshot(1, setup, {}, {}, False, ()), [])
    monkeypatch.setattr(supervisor, "LOOK_EVERY", 0.02)
    monkeypatch.setattr(supervisor, "FROZEN_AFTER", 10**9)
    running = asyncio.create_task(workers.run())
    try:
        await workers.applied()
        (first,) = workers.workers
        await until(lambda: counters.pulse(first.counters) > 2)
        first.process.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(supervisor, "FROZEN_AFTER", 3)

        await until(lambda: workers.replaced)
        monkeypatch.setattr(supervisor, "FROZEN_AFTER", 10**9)
        await workers.applied()
        assert first.process.returncode == -signal.SIGKILL
        assert workers.workers[0] is not first
    finally:
        workers.kill()
        workers.stop()
        await running

"""The supervisor by itself, with real workers that freeze or speak another contract."""

import asyncio
import signal
import sys

import pytest

from stickylb.config.engines import Engine
from stickylb.control import supervisor
from stickylb.control.compiler.setup import compile_setup
from stickylb.control.worker_program import Command, WorkerProgram
from stickylb.ipc import counters
from stickylb.ipc.messages import Snapshot
from stickylb.settings import Settings
from tests.harness.waiting import until

OF_ANOTHER_VERSION = """
import runpy
from stickylb.ipc import messages
messages.CONTRACT += 1
runpy.run_module("stickylb.runtime.worker", run_name="__main__")
"""


@pytest.fixture
async def supervise(monkeypatch):
    program = WorkerProgram(Engine())
    workers, running = supervisor.Supervisor(program, lambda worker, message: None), []
    setup = compile_setup(Settings({}, "", listeners=()), {}, {}, b"")
    workers.publish(Snapshot(1, setup, {}, {}, False, {}, ()), [], [])
    monkeypatch.setattr(supervisor, "LOOK_EVERY", 0.02)
    monkeypatch.setattr(supervisor, "FROZEN_AFTER", 10**9)

    def start(script=None):
        if script:
            monkeypatch.setattr(program, "command", lambda: Command((sys.executable, "-c", script)))
        running.append(asyncio.create_task(workers.run()))
        return workers

    yield start
    workers.kill()
    await asyncio.gather(*running)


async def test_a_frozen_worker_is_replaced(supervise, monkeypatch):
    workers = supervise()
    await workers.applied()
    (first,) = workers.workers
    await until(lambda: counters.pulse(first.counters) > 2)
    first.process.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(supervisor, "FROZEN_AFTER", 3)

    await until(lambda: first.process.poll() is not None)
    monkeypatch.setattr(supervisor, "FROZEN_AFTER", 10**9)
    await until(lambda: workers.replaced)
    await workers.applied()
    assert first.process.returncode == -signal.SIGKILL
    assert workers.workers[0] is not first


async def test_so_is_one_that_hangs_before_its_first_pulse(supervise, monkeypatch):
    monkeypatch.setattr(supervisor, "FROZEN_AFTER", 3)
    workers = supervise("import time; time.sleep(600)")
    (first,) = await until(lambda: list(workers.workers))
    await until(lambda: workers.replaced)
    assert first.process.returncode == -signal.SIGKILL


async def test_a_worker_of_another_version_is_ended_with_the_reason(supervise, caplog):
    workers = supervise(OF_ANOTHER_VERSION)
    (first,) = await until(lambda: list(workers.workers))
    await until(lambda: workers.replaced)
    assert first.sent == 0
    assert "another version of the contract" in caplog.text

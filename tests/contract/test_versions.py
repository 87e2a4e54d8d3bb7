"""A worker that speaks another version of the contract is given nothing."""

import asyncio
import sys
from functools import partial

from stickylb.control import supervisor
from stickylb.control.compiler.setup import compile_setup
from stickylb.ipc.messages import Snapshot
from stickylb.settings import Settings
from tests.harness.waiting import until

OF_ANOTHER_VERSION = """
import runpy
from stickylb.ipc import messages
messages.CONTRACT += 1
runpy.run_module("stickylb.runtime.worker", run_name="__main__")
"""


async def test_a_worker_of_another_version_is_ended_with_the_reason(monkeypatch, caplog):
    program = sys.executable, "-c", OF_ANOTHER_VERSION
    monkeypatch.setattr(
        supervisor, "WorkerProcess", partial(supervisor.WorkerProcess, program=program)
    )
    workers = supervisor.Supervisor([[]], lambda worker, message: None)
    setup = compile_setup(Settings({}, "", listeners=()), {}, [], {})
    workers.publish(Snapshot(1, setup, {}, {}, False, ()), [])
    running = asyncio.create_task(workers.run())
    try:
        (first,) = await until(lambda: workers.workers)
        await until(lambda: workers.replaced)
    finally:
        workers.kill()
        workers.stop()
        await running
    assert first.sent == 0
    assert "another version of the contract" in caplog.text

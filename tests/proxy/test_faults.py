"""This engine's own faults, which no client can cause, and so are put into a real worker."""

import sys

import pytest

from stickylb.settings import Timeouts
from tests.harness.stage import OK, Stage
from tests.harness.workers import Worker

BROKEN = """
import runpy
from stickylb.proxy.exchange import Exchange
Exchange.expire = lambda *_: 1 / 0
runpy.run_module("stickylb.runtime.worker", run_name="__main__")
"""


@pytest.fixture
def stage():
    stage = Stage(Worker((sys.executable, "-c", BROKEN)))
    yield stage
    stage.worker.close()
    stage.clear()


def test_a_fault_in_one_connections_timeout_ends_that_connection(stage):
    broken, _ = stage.start(timeouts=Timeouts(response=0.01)).ask()
    broken.expect_reset()
    (line,) = stage.logged("closing a connection on an internal error")
    assert "ZeroDivisionError" in line["traceback"]
    assert stage.gauges()[0] == 0
    client, backend = stage.change(timeouts=Timeouts()).ask()
    backend.send(OK)
    client.expect(OK)

"""The conformance suite: what a worker does, seen only through sockets and the contract."""

import pytest

from tests.harness.stage import Stage
from tests.harness.workers import ENGINES, Worker


@pytest.fixture(scope="session", params=ENGINES)
def engine(request):
    return ENGINES[request.param]


@pytest.fixture(scope="session")
def spare_workers(engine):
    spare = []
    yield spare
    for worker in spare:
        worker.close()


@pytest.fixture
def stage(engine, spare_workers):
    """A worker that a test has left in any disorder serves no other."""
    stage = Stage(spare_workers.pop() if spare_workers else Worker(engine))
    yield stage
    try:
        stage.close()
    except BaseException:
        stage.worker.close()
        raise
    if stage.tables:  # it may still be gathering visits, which the next test would be told of
        stage.worker.close()
    else:
        spare_workers.append(stage.worker)


@pytest.fixture
def last_stage(engine):
    """For a test that ends its worker, or leaves it unfit for another."""
    stage = Stage(Worker(engine))
    yield stage
    stage.worker.close()
    stage.clear()

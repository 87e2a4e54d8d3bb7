import gc
import os
import shutil

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.harness")

from tests.harness import releases  # noqa: E402
from tests.harness.authority import Authority  # noqa: E402
from tests.harness.engines import MIXES  # noqa: E402
from tests.harness.rig import Rig  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--engine", choices=MIXES, help="for the tests that do not choose their own")


def pytest_configure(config):
    """Linux shares the CPU equally among sessions, and each balancer has a session of its own. In
    one session, all of pytest's workers, with the backends and clients that run in them, would get
    no more than a single balancer."""
    if hasattr(config, "workerinput"):
        os.setsid()


def pytest_runtest_logfinish():
    """Backends run in this process. A collection that went through all that earlier tests have left
    would stall them for longer than some probes wait."""
    gc.collect()
    gc.freeze()


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture
def rig_engine(request):
    """The marks in tests/harness/engines.py give it other values."""
    usual = MIXES[-1] if request.node.get_closest_marker("mixed") else None
    return request.config.getoption("--engine") or usual


@pytest.fixture
async def rig(tmp_path, rig_engine):
    rig = Rig(tmp_path, rig_engine)
    yield rig
    await rig.close()


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    return releases.install_commit(releases.FIRST, tmp_path_factory.mktemp("first-release"))


@pytest.fixture(scope="session")
def this_release(tmp_path_factory):
    return releases.install_tree(tmp_path_factory.mktemp("this-release") / "installed")


@pytest.fixture
def installed(this_release, tmp_path):
    """An install of this release, which the test may upgrade or break."""
    return shutil.copytree(this_release, tmp_path / "installed")

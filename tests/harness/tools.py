"""Other programs that tests run. .ci/run installs them, and lets no test skip for lack of one."""

import os
import shutil

import pytest


def unavailable(reason):
    if os.environ.get("STICKYLB_REQUIRE_TOOLS"):
        pytest.fail(reason)
    pytest.skip(reason)


def tool(name):
    """The program's path."""
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    return path or unavailable(f"{name} is not installed")

"""Real installs of stickylb, each in a directory of its own, for `Balancer.release`."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from stickylb import __version__
from tests.harness.balancers import ROOT
from tests.harness.tools import tool, unavailable

FIRST = "b86537c"


def _pip_install(source, target):
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--upgrade"
    subprocess.run([*pip, *offline, "--target", target, source], check=True)
    return target


def install_commit(commit, directory):
    source = directory / "source.tar"
    archive = [tool("git"), "archive", "--prefix=stickylb/", "-o", source, commit]
    if subprocess.run(archive, cwd=ROOT).returncode:
        unavailable(f"this checkout's history lacks {commit}")
    return _pip_install(source, directory / "installed")


def install_tree(target, version=__version__):
    """The working tree, under this version number, in place of whatever is installed there."""
    with tempfile.TemporaryDirectory() as source:
        package = Path(source, "stickylb")
        shutil.copytree(ROOT / "stickylb", package, ignore=shutil.ignore_patterns("__pycache__"))
        for name in "pyproject.toml", "README.md":
            shutil.copy(ROOT / name, source)
        edit(package / "__init__.py", f'"{__version__}"', f'"{version}"')
        return _pip_install(source, target)


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new, 1))


def gate_rings(installed, directory):
    """Each build of a ring touches `reached`, and then waits for as long as `gate` exists."""
    gate, reached = directory / "gate", directory / "reached"
    start = "        old = self.built.get(pool) or"
    waiting = f"""\
        open({str(reached)!r}, "w").close()
        while __import__("os").path.exists({str(gate)!r}):
            await asyncio.sleep(0.01)
"""
    edit(installed / "stickylb/control/rings.py", start, waiting + start)
    return gate, reached

"""Commits from git's history, each installed in an environment of its own."""

import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.rig import CHECKOUT, Fault

CACHE = CHECKOUT / ".venv-releases"


def resolve(name: str) -> str:
    """The full hash, since a branch or a tag can move and the cache must not follow it."""
    git = ["git", "-C", CHECKOUT, "rev-parse", "--verify", "--quiet", "--end-of-options"]
    return _run([*git, f"{name}^{{commit}}"], f"{name!r} is no commit of this repository").strip()


def install(commit: str) -> Path:
    """Returns an environment that has the commit and the requirements that it pins."""
    home = CACHE / f"{commit}-{platform.python_version()}"
    finished = home / "installed"
    if finished.exists():
        return home
    print(f"installing {commit[:7]} in {home}", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="stickylb-release-") as source:
        archive, pins = Path(source, "source.tar"), Path(source, "requirements.txt")
        failure = f"cannot install {commit[:7]}"
        _run(["git", "-C", CHECKOUT, "archive", "-o", archive, commit], failure)
        _run(["tar", "-xf", archive, "-C", source], failure)
        if not pins.exists():
            raise Fault(f"{failure}: it has no {pins.name}")
        _run([sys.executable, "-m", "venv", "--clear", home], failure)
        # Without -I, pip would take whatever PYTHONPATH offers to be installed already.
        _run([home / "bin/python", "-I", "-m", "pip", "install", "-q", "-r", pins, source], failure)
    finished.touch()
    return home


def _run(command: list[str | Path], failure: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True)
    except OSError as error:
        raise Fault(f"{failure}: {error}") from error
    if result.returncode:
        raise Fault(": ".join(filter(None, [failure, result.stderr[-800:].strip()])))
    return result.stdout

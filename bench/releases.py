"""Commits from git's history, each installed in an environment of its own."""

import platform
import sys
import tempfile
from pathlib import Path

from bench import environments
from bench.environments import run
from bench.rig import CHECKOUT

CACHE = CHECKOUT / ".venv-releases"


def resolve(name: str) -> str:
    """The full hash, since a branch or a tag can move and the cache must not follow it."""
    git = ["git", "-C", CHECKOUT, "rev-parse", "--verify", "--quiet", "--end-of-options"]
    return run([*git, f"{name}^{{commit}}"], f"{name!r} is no commit of this repository").strip()


def install(commit: str) -> Path:
    """Returns an environment that has the commit and the requirements that it pins."""
    home = CACHE / f"{commit}-{platform.python_version()}"
    finished = home / "installed"
    if finished.exists():
        return home
    print(f"installing {commit[:7]} in {home}", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="stickylb-release-") as source:
        archive = Path(source, "source.tar")
        failure = f"cannot install {commit[:7]}"
        run(["git", "-C", CHECKOUT, "archive", "-o", archive, commit], failure)
        run(["tar", "-xf", archive, "-C", source], failure)
        environments.create(home, failure)
        environments.install(home, Path(source), failure)
    finished.touch()
    return home

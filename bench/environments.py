"""Virtual environments, and stickylb installed into them by pip."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from bench.rig import CHECKOUT, Fault


def create(home: Path, failure: str) -> None:
    run([sys.executable, "-m", "venv", "--clear", home], failure)


def install(home: Path, source: Path, failure: str) -> None:
    """Installs a source tree, with the requirements that it pins."""
    pins = source / "requirements.txt"
    if not pins.exists():
        raise Fault(f"{failure}: it has no {pins.name}")
    # Without -I, pip would take whatever PYTHONPATH offers to be installed already.
    run([home / "bin/python", "-I", "-m", "pip", "install", "-q", "-r", pins, source], failure)


def copy_checkout(source: Path, version: str) -> None:
    """Fills an empty directory with what pip needs of the checkout, under this version number."""
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(CHECKOUT / "stickylb", source / "stickylb", ignore=caches)
    for name in "pyproject.toml", "README.md", "requirements.txt":
        shutil.copy(CHECKOUT / name, source)
    file = source / "stickylb/__init__.py"
    file.write_text(
        re.sub(r"(?m)^__version__ = .*", f'__version__ = "{version}"', file.read_text())
    )


def run(command: list[str | Path], failure: str) -> str:
    """Returns the command's output. `failure` opens the Fault that is raised if it fails."""
    try:
        result = subprocess.run(command, capture_output=True, text=True)
    except OSError as error:
        raise Fault(f"{failure}: {error}") from error
    if result.returncode:
        raise Fault(": ".join(filter(None, [failure, result.stderr[-800:].strip()])))
    return result.stdout

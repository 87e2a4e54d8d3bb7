"""Finding the native engine's program, and saying how to install it."""

import json
import os
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from stickylb import __version__, dialling

NAME = "stickylb-native"  # of the distribution, and of its program
_ANSWERS_WITHIN = 10.0


class Unusable(Exception):
    """The message gives the cause and the command that fixes it."""


class NotInstalled(Unusable):
    pass


def find() -> str:
    """The path of a program that runs, and is of our own release. Raises Unusable."""
    try:
        distribution = metadata.distribution(NAME)
    except metadata.PackageNotFoundError:
        raise NotInstalled(f"the native engine is not installed; {_mend()}") from None
    program = _program_of(distribution)
    if program is None:
        raise Unusable(f"{NAME} is installed, but its program is missing; {_mend(again=True)}")
    if (release := _release_of(program)) != __version__:
        problem = f"{NAME} is release {release}, and stickylb is {__version__}"
        raise Unusable(f"{problem}; {_mend(again=True)}")
    return program


def _program_of(distribution: metadata.Distribution) -> str | None:
    """PATH is not searched, as a service seldom has its environment's programs on it."""
    # With --target, pip puts programs in bin, but records the path that they had while it worked.
    places = [f"bin/{NAME}"]
    places += (str(each) for each in distribution.files or () if each.name == NAME)
    # The directory is resolved first, as `..` must leave the real one and not a link to it.
    root = os.path.realpath(str(distribution.locate_file("")))
    paths = (os.path.normpath(os.path.join(root, each)) for each in places)
    return next(filter(os.path.isfile, paths), None)


def _release_of(program: str) -> str:
    try:
        ran = subprocess.run(
            [program, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ANSWERS_WITHIN,
        )
    except OSError as error:
        reason = dialling.describe(error)
    except subprocess.TimeoutExpired:
        reason = f"no answer in {_ANSWERS_WITHIN:g}s"
    else:
        name, _, release = ran.stdout.strip().partition(" ")
        if ran.returncode == 0 and name == NAME:
            return release
        reason = ran.stderr.strip().rpartition("\n")[2] or "it does not give its version"
    raise Unusable(f"{program} does not run ({reason}); {_mend(again=True)}")


def _mend(again: bool = False) -> str:
    if Path(sys.prefix, "pipx_metadata.json").exists():
        command = ["pipx", "inject", *["--force"] * again, "stickylb"]
    else:
        command = [sys.executable, "-m", "pip", "install", *["--force-reinstall"] * again]
    if source := _source():
        return f"run `{shlex.join([*command, source])}`"
    return f"run `{shlex.join([*command, './native'])}` in a checkout of stickylb {__version__}"


def _source() -> str | None:
    """The engine's source, beside that from which stickylb itself was installed (PEP 610)."""
    checkout = Path(__file__).parents[2]
    try:
        origin = json.loads(metadata.distribution("stickylb").read_text("direct_url.json") or "{}")
    except (metadata.PackageNotFoundError, ValueError):
        origin = {}
    if git := origin.get("vcs_info"):
        return f"{git['vcs']}+{origin['url']}@{git['commit_id']}#subdirectory=native"
    return str(checkout / "native") if (checkout / "native/Cargo.toml").exists() else None

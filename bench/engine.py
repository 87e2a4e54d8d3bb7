"""The native engine as a contestant."""

import shutil
import sys
from pathlib import Path

from bench.rig import NATIVE, Proxy
from stickylb import __version__
from stickylb.config import native


def contestant(program: Path | None, packages: Path) -> Proxy:
    """Runs `program`, or else the engine that is installed. Raises `native.Unusable`.

    A copy is laid out in `packages` as `pip install --target` would. Any environment can then run
    it, and a build that ends during the measuring changes nothing.
    """
    copy = packages / "bin" / native.NAME
    info = packages / f"stickylb_native-{__version__}.dist-info"
    for directory in copy.parent, info:
        directory.mkdir(parents=True)
    shutil.copy(program or native.find(), copy)
    (info / "METADATA").write_text(f"Name: {native.NAME}\nVersion: {__version__}\n")
    return Proxy("stickylb", NATIVE, sys.executable, __version__, engine="native", worker=copy)

"""The native engine that the tests run: what `make test` has built, or STICKYLB_NATIVE."""

import os
from pathlib import Path

from stickylb import __version__
from tests.harness.tools import unavailable

_TARGET = Path(os.environ.get("CARGO_TARGET_DIR") or Path(__file__).parents[2] / "native/target")
PROGRAM = Path(os.environ.get("STICKYLB_NATIVE") or _TARGET / "release/stickylb-native").absolute()
# Without cargo there is only one engine to test, unless the other has been asked for.
IS_TESTED = PROGRAM.exists() or any(
    map(os.environ.get, ("STICKYLB_NATIVE", "STICKYLB_REQUIRE_TOOLS"))
)


def program():
    return PROGRAM if PROGRAM.exists() else unavailable(f"{PROGRAM} is not built; it needs cargo")


def install(target, source=None):
    """Lay the engine out as `pip install --target` does, for a process with `target` on its path.

    Like pip, it puts a new file in the place of an old one. `source` is another program to install.
    """
    info = target / f"stickylb_native-{__version__}.dist-info"
    script = target / "bin/stickylb-native"
    for directory in info, script.parent:
        directory.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Name: stickylb-native\nVersion: {__version__}\n")
    (info / "RECORD").write_text(f"../../bin/{script.name},,\n")
    script.unlink(missing_ok=True)
    script.symlink_to(source or program())
    return target

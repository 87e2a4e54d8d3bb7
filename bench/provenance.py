"""Proof that a stickylb row runs the code that its name says."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from bench.rig import CHECKOUT, Fault, Proxy
from bench.usage import tree
from stickylb.config.native import NAME

WHERE = "import stickylb; print(stickylb.__file__)"


def check_code(proxy: Proxy, pid: int) -> None:
    """Asks each process's own interpreter, with that process's PYTHONPATH, where stickylb is.

    A native worker has no interpreter, and must instead be running the row's own program.
    """
    expected = proxy.release or CHECKOUT / "stickylb"
    for member in tree(pid):
        with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            program = Path(os.readlink(f"/proc/{member}/exe"))
            if member != pid and (proxy.worker or program.name == NAME):
                if not proxy.worker or program != proxy.worker.resolve():
                    raise Fault(f"worker {member} runs {program}, which is not this row's engine")
                continue
            found = _found_by(Path(f"/proc/{member}"))
            if found and not Path(found).resolve().is_relative_to(expected.resolve()):
                raise Fault(f"process {member} runs {found}, which is not under {expected}")


def _found_by(process: Path) -> str | None:
    python, *_ = os.fsdecode((process / "cmdline").read_bytes()).split("\0")
    if not python:
        return None
    variables = os.fsdecode((process / "environ").read_bytes()).split("\0")
    env = dict(each.split("=", 1) for each in variables if each.startswith("PYTHON"))
    result = subprocess.run(
        [python, "-c", WHERE], env=env, cwd=process / "cwd", capture_output=True, text=True
    )
    if result.returncode:
        raise Fault(f"{python} cannot import stickylb: {result.stderr[-200:].strip()}")
    return result.stdout.strip()

"""Builds the bench's two C programs, once in each run."""

from pathlib import Path

from bench.environments import run
from bench.rig import Rig


def compiled(rig: Rig, name: str, *options: str) -> Path:
    """The file built from bench/NAME.c."""
    built, source = rig.scratch / name, Path(__file__).with_name(f"{name}.c")
    if not built.exists():
        failure = f"cannot build {source.name}, which needs cc and, for TLS, OpenSSL's headers"
        run(["cc", "-O2", "-Wall", "-o", built, source, *options], failure)
    return built

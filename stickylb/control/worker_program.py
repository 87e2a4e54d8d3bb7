"""The program that a control's workers run.

Control keeps the native engine's file open. So a worker that replaces a dead one runs the same code
as the others, even if pip has since upgraded or removed that file. Only a restart takes a new one.
"""

import os
import sys
from contextlib import suppress
from typing import NamedTuple

from stickylb import dialling, logs
from stickylb.config.engines import Engine
from stickylb.control.sockets import CannotStart


class Command(NamedTuple):
    arguments: tuple[str, ...]
    descriptor: int | None = None  # of the file to run, if that is not what the arguments name


AIOHTTP_ENGINE = (sys.executable, "-P", "-m", "stickylb.runtime.worker")


class WorkerProgram:
    def __init__(self, engine: Engine) -> None:
        """Raises CannotStart."""
        self._native: tuple[str, int] | None = None
        if path := engine.program:
            try:
                self._native = path, os.open(path, os.O_RDONLY)
            except OSError as error:
                raise CannotStart(f"cannot open {path}: {dialling.describe(error)}") from None

    def command(self) -> Command:
        if self._native is None:
            return Command(AIOHTTP_ENGINE)
        path, descriptor = self._native
        # A process that is run by descriptor is named after that number, so prefer the path.
        with suppress(OSError):
            if os.path.samestat(os.stat(path), os.fstat(descriptor)):
                return Command((path,))
        message = "the native engine has changed on disk; workers run the old one until a restart"
        logs.log("warning", message, file=path)
        return Command((path,), descriptor)

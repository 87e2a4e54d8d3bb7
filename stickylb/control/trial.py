"""Having the code that is now on disk try the file, before anything is handed over to it."""

import asyncio
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

import msgspec

from stickylb import dialling
from stickylb.config.faults import ConfigError
from stickylb.control import handover
from stickylb.control.handover import Plan
from stickylb.control.worker_process import describe_exit
from stickylb.ipc.memory import Memory
from stickylb.ipc.messages import CONTRACT

TRIAL_WITHIN = 60.0
_START_AFRESH = "stop this balancer, and start that release"


class CannotRestart(Exception):
    pass


class Command(NamedTuple):
    program: str
    arguments: list[str]

    @classmethod
    def ours(cls) -> "Command":
        """The command that started this process.

        A script is run directly, so that its first line chooses the interpreter. That may have
        changed, if the script is a link that now leads to another install.
        """
        script = sys.argv[0]
        if sys.orig_argv[1:] == sys.argv and os.access(script, os.X_OK):
            return cls(os.path.abspath(script), list(sys.argv))
        return cls(sys.executable, [sys.executable, *sys.orig_argv[1:]])


async def run(command: Command) -> Plan:
    """Raises ConfigError for a bad file, and CannotRestart for anything else."""
    try:
        answer, errors = Memory(), Memory()
        status = await _run(command, answer, errors)
        written, said = answer.read(), errors.read()[-4096:].decode(errors="replace")
    except TimeoutError:
        raise CannotRestart(f"the new code has not started within {TRIAL_WITHIN:g}s") from None
    except OSError as error:
        raise CannotRestart(f"cannot run {command.program}: {dialling.describe(error)}") from error
    if "No such option" in said and "--trial" in said:
        raise CannotRestart(f"the installed release cannot restart in place; {_START_AFRESH}")
    if status or not written:
        last_words = said.strip().rpartition("\n")[2].strip() or describe_exit(status)
        if places := re.findall(r'File "(.+)", line (\d+)', said):
            last_words += " (at {}:{})".format(*places[-1])
        raise CannotRestart(f"the installed code does not start: {last_words}")
    versions = msgspec.msgpack.decode(written, type=handover.Versions)
    if handover.VERSION not in versions.handovers or versions.contract != CONTRACT:
        problem = f"release {versions.release} cannot take over from this one"
        raise CannotRestart(f"{problem}; {_START_AFRESH}")
    plan = msgspec.msgpack.decode(written, type=Plan)
    if plan.faults:
        raise ConfigError(plan.faults)
    return plan


def require_same_code(plan: Plan) -> None:
    """An install that is under way could leave the exec with code that was never tried."""
    for path, stamp in plan.code.items():
        if handover.stamp(path) != stamp:
            raise CannotRestart(f"{path} has changed since its trial; let the install finish")


async def _run(command: Command, answer: Memory, errors: Memory) -> int:
    process = subprocess.Popen(
        [*command.arguments, f"--trial={answer.descriptor}"],
        executable=command.program,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=errors.descriptor,
        pass_fds=[answer.descriptor],
        process_group=0,  # so that its worker can be ended with it
    )
    try:
        async with asyncio.timeout(TRIAL_WITHIN):
            while (status := process.poll()) is None:
                await asyncio.sleep(0.02)
        return status
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            with suppress(ChildProcessError):  # as process 1, we inherit its worker
                os.waitpid(-process.pid, 0)

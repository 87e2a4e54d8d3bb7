"""What every scenario works with: the options, two cores, a scratch directory and processes."""

import os
import random
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from bench import usage

CHECKOUT = Path(__file__).resolve().parent.parent
NATIVE = "stickylb native"  # the name of that engine's row, and the start of its variants' names


class Fault(Exception):
    """Something that makes a run's figures worthless."""


@dataclass(frozen=True)
class Proxy:
    kind: str  # stickylb, haproxy, nginx, traefik or caddy
    name: str  # of its row
    program: str  # for stickylb, the interpreter
    version: str
    python: tuple[int, ...] = ()  # for stickylb, the interpreter's version
    release: Path | None = None  # for a stickylb that is not the checkout, its environment
    engine: str | None = None  # for stickylb; a release has none, as it may not know the key
    worker: Path | None = None  # for the native engine, its program, in the bin of its packages

    @property
    def is_native(self) -> bool:
        return self.engine == "native"

    @property
    def settings(self) -> dict[str, object]:
        """The keys of lb.yaml that make a stickylb this row's."""
        return {"engine": self.engine} if self.engine else {}

    @property
    def env(self) -> dict[str, str]:
        """The rig puts the checkout on PYTHONPATH, where it would hide a release's own code."""
        path = [] if self.release else [CHECKOUT]
        if self.worker:
            path.append(self.worker.parent.parent)
        return {"PYTHONPATH": os.pathsep.join(map(str, path))}


@dataclass(frozen=True)
class Process:
    popen: subprocess.Popen[bytes]
    log: Path  # its stdout and stderr

    def check(self) -> None:
        if self.popen.poll() is not None:
            raise Fault(f"exited with status {self.popen.returncode}: {self.last_words()}")

    def last_words(self) -> str:
        return " ".join(self.log.read_text(errors="replace")[-400:].split())

    def wait_until(self, condition: Callable[[], object], what: str, seconds: float = 60) -> None:
        start = time.monotonic()
        reason = ""
        while (waited := time.monotonic() - start) < seconds:
            self.check()
            try:
                if condition():
                    return
            except (OSError, Fault) as error:
                reason = f" ({error})"
            time.sleep(0.001 + min(waited / 10, 0.1))
        raise Fault(f"waited {seconds:g} s for {what}{reason}: {self.last_words()}")


@dataclass
class Rig:
    proxies: list[Proxy]
    rounds: int
    seconds: float
    soak_seconds: float
    keep_running: bool  # a race starts each proxy once, and not once a round
    proxy_core: int
    load_core: int
    spare_core: int  # a third one, or else the load's
    scratch: Path
    left_out: list[str] = field(default_factory=list)  # notes for the present scenario's report
    _ports: set[int] = field(default_factory=set)
    _running: list[subprocess.Popen[bytes]] = field(default_factory=list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for popen in self._running:  # only those whose ending was itself interrupted
            _end(popen)

    @property
    def stickylbs(self) -> list[Proxy]:
        return [proxy for proxy in self.proxies if proxy.kind == "stickylb"]

    @property
    def releases(self) -> list[Proxy]:
        return [proxy for proxy in self.proxies if proxy.release]

    def directory(self) -> Path:
        path = Path(tempfile.mkdtemp(dir=self.scratch))
        path.chmod(0o755)  # under root, nginx's worker runs as nobody
        return path

    def free_port(self) -> int:
        """A port not used before, so that no run inherits another's TIME_WAIT sockets.

        It lies below Linux's ephemeral range, where the load's own connections could take it.
        """
        while True:
            port = random.randrange(10_000, 32_000)
            with socket.socket() as trial, suppress(OSError):
                trial.bind(("127.0.0.1", port))
                if port not in self._ports:
                    self._ports.add(port)
                    return port

    @contextmanager
    def start(
        self, command: Sequence[object], core: int, env: Mapping[str, str] | None = None
    ) -> Iterator[Process]:
        """Runs a command on one core for the length of the block, then ends its whole tree."""
        directory = self.directory()
        log = directory / "log"
        # The parent-death signal covers the one exit that runs no code of ours: SIGKILL.
        pinned = ["setpriv", "--pdeathsig", "TERM", "taskset", "-c", core, *command]
        with log.open("wb") as output:
            popen = subprocess.Popen(
                [str(word) for word in pinned],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=directory,
                env={**os.environ, "PYTHONPATH": str(CHECKOUT), **(env or {})},
                start_new_session=True,
            )
        self._running.append(popen)
        try:
            yield Process(popen, log)
        finally:
            _end(popen)
            self._running.remove(popen)


def _end(popen: subprocess.Popen[bytes]) -> None:
    descendants = usage.tree(popen.pid)[1:] if popen.poll() is None else []
    popen.terminate()
    with suppress(subprocess.TimeoutExpired):
        popen.wait(2)
    with suppress(ProcessLookupError):
        os.killpg(popen.pid, signal.SIGKILL)
    for pid in descendants:  # some may lead groups of their own
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    popen.wait()

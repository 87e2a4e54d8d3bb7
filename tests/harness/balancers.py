"""`stickylb run` as a real process, and the other commands."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from tests.harness import native
from tests.harness.clients import fetch
from tests.harness.ports import free_port
from tests.harness.waiting import until

ROOT = Path(__file__).parents[2]
COMMAND = (sys.executable, "-m", "stickylb")
# Compiling the source afresh for each process would double the time that the tests take.
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}
# No balancer needs the public authorities, and aiohttp reads them twice when it is imported.
_OF_A_BALANCER = ENVIRONMENT | {"SSL_CERT_FILE": os.devnull}
# Quick to notice a failure, and yet not misled by a busy machine.
QUICK_HEALTH = {"path": "/healthz", "interval": "100ms", "timeout": "5s"}


class Finished(NamedTuple):
    status: int
    out: str
    err: str


async def command(*arguments, stdin="", cwd=None, **environment):
    process = await asyncio.create_subprocess_exec(
        *COMMAND,
        *map(str, arguments),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd=cwd,
        env=_OF_A_BALANCER | environment,
    )
    try:
        out, err = await process.communicate(stdin.encode())
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    return Finished(process.returncode, out.decode(), err.decode())


class Balancer:
    """`config` is lb.yaml as a dictionary. Its ports, state and log format are filled in.

    The native engine is installed for it if `config` has `engine: native`, or by `install_native`.
    """

    def __init__(self, directory, **config):
        self.directory = directory
        self.file, self._log = directory / "lb.yaml", directory / "log"
        self.port, self.admin_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.admin = f"http://127.0.0.1:{self.admin_port}"
        self.process = None
        self.release = None  # where another release is installed, to run that instead
        self.program = COMMAND
        self.packages = directory / "packages"  # on its path, for the native engine
        self.may_log_tracebacks = False
        self.config = {
            "listen": f"127.0.0.1:{self.port}",
            "state_dir": str(directory / "state"),
            **config,
            "admin": {"listen": f"127.0.0.1:{self.admin_port}", **config.get("admin", {})},
            "log": {"format": "json", **config.get("log", {})},
        }

    def install_native(self, source=None):
        native.install(self.packages, source)

    def write(self, **changes):
        self.config |= changes
        if self.release and not (self.release / "stickylb/config/engines.py").exists():
            self.config.pop("engine", None)  # that release has one engine, and no such key
        if self.config.get("engine") == "native" and not self.packages.exists():
            self.install_native()
        new = self.file.with_suffix(".new")
        new.write_text(json.dumps(self.config, indent=1))
        new.replace(self.file)

    def launch(self, prefix=(), **environment):
        """`prefix` is a command to run it under, such as `prlimit --nofile=64`."""
        self.write()
        program = self.program
        if self.release is not None:
            program = sys.executable, self.release / "bin" / "stickylb"
            environment["PYTHONPATH"] = str(self.release)
        path = (ENVIRONMENT | environment)["PYTHONPATH"]
        environment["PYTHONPATH"] = f"{path}{os.pathsep}{self.packages}"
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                [*prefix, *program, "run", "-c", self.file],
                stdin=subprocess.DEVNULL,
                stderr=log,
                env=_OF_A_BALANCER | environment,
                start_new_session=True,
            )

    async def start(self, prefix=(), **environment):
        """Until it is ready, or has started and says why it is not."""

        def verdicts():
            return len(self.logged("ready", level="info") + self.logged("cannot serve requests"))

        def has_started():
            assert self.process.poll() is None, self.log_text()
            return verdicts() > before

        before = verdicts()
        self.launch(prefix, **environment)
        await until(has_started, within=60)
        return self

    def signal_all(self, number):
        """Control and its workers."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    async def exited(self):
        await until(lambda: self.process.poll() is not None, within=60)
        return self.process.returncode

    async def stop(self):
        self.process.terminate()
        return await self.exited()

    def kill(self):
        if self.process is not None and self.process.returncode is None:
            self.signal_all(signal.SIGKILL)
            self.process.wait()

    def workers(self):
        listed = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,stat="], text=True)
        rows = map(str.split, listed.splitlines())
        return [
            int(p) for p, parent, stat in rows if int(parent) == self.process.pid and stat != "Z"
        ]

    def descriptors(self):
        """How many control has open."""
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def log_text(self):
        return self._log.read_text() if self._log.exists() else ""

    def logged(self, message, **fields):
        """The log's lines whose message contains `message`, and that have these fields."""
        lines = self.log_text().split("\n")[:-1]
        events = (json.loads(line) for line in lines if line.startswith("{"))
        return [e for e in events if message in e["message"] and fields.items() <= e.items()]

    async def until_logged(self, message, **fields):
        """A thread writes the log, so a line may come after the effects of what it tells."""
        return await until(lambda: self.logged(message, **fields))

    async def api(self, method, path, body=None, expect=200):
        token = self.config["admin"].get("token")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        reply = await fetch(f"{self.admin}/api{path}", method=method, json=body, headers=headers)
        assert reply.status == expect, reply.body
        return json.loads(reply.body)

    async def status(self):
        return await self.api("GET", "/status")

    async def former_workers(self):
        return (await self.status())["former_workers"]

    async def until_no_former_workers(self):
        async def have_ended():
            return not await self.former_workers()

        await until(have_ended)

    async def backends(self, pool="default"):
        """Each backend's entry in the status, by name."""
        return {each["name"]: each for each in (await self.status())["pools"][pool]["backends"]}

    async def until_backend(self, name, pool="default", **fields):
        async def matches():
            backend = (await self.backends(pool)).get(name, {})
            return fields.items() <= backend.items() and backend

        return await until(matches)

    async def change(self, method, name, body=None, expect=200, pool="default"):
        return await self.api(method, f"/pools/{pool}/backends/{name}", body, expect)

    async def reload(self, **changes):
        self.write(**changes)
        return await self.api("POST", "/reload")

    async def restart(self, expect=200, **changes):
        self.write(**changes)
        return await self.api("POST", "/restart", expect=expect)

    async def readyz(self):
        reply = await fetch(f"{self.admin}/readyz")
        return reply.status, reply.body.decode().strip()

    async def until_readyz(self, status, words=""):
        async def answers_so():
            got, reason = await self.readyz()
            return got == status and words in reason and reason

        return await until(answers_so)

    async def metric(self, name, **labels):
        """The sum of the samples that have these labels, or None if there is none."""
        text = (await fetch(f"{self.admin}/metrics")).body.decode()
        values = [
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == f"stickylb_{name}" and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    async def until_metric(self, name, value, **labels):
        """A worker counts a request after it has answered, and tells control later still."""
        seen = None

        async def has_it():
            nonlocal seen
            return (seen := await self.metric(name, **labels)) == value

        try:
            await until(has_it)
        except AssertionError:
            raise AssertionError(f"{name} {labels} is {seen}, not {value}") from None


async def agreed(balancers):
    """Wait until these balancers all call each other alive, and route alike."""

    async def alike():
        try:
            statuses = [await balancer.status() for balancer in balancers]
        except aiohttp.ClientError:
            return False
        names = {status["node"] for status in statuses}
        return len({status["routing_digest"] for status in statuses}) == 1 and all(
            names <= {member["name"] for member in status["members"] if member["state"] == "alive"}
            for status in statuses
        )

    await until(alike, every=0.05)


async def all_hold(balancers, count):
    """Wait until each of these balancers has so many sessions in its default pool."""

    async def held():
        counts = [(await b.status())["pools"]["default"]["sessions"] for b in balancers]
        return counts == [count] * len(balancers)

    await until(held)

"""Runs an example's app.py, lb.yaml and check.py, with free ports in place of its own."""

import asyncio
import re
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import aiohttp
from ruamel.yaml import YAML

from tests.harness.balancers import ENVIRONMENT, ROOT, agreed
from tests.harness.clients import fetch
from tests.harness.ports import free_port
from tests.harness.waiting import until

APP_PORTS = 9001, 9002, 9003, 9004  # The last is for the backend that joins.


class Outcome(NamedTuple):
    status: int
    lost: int
    sessions: int
    early: dict  # How many sessions began on each backend before the changes.
    late: dict  # The same, after them.


class Example:
    def __init__(self, name):
        self._directory, self._ports = ROOT / "examples" / name, defaultdict(free_port)
        self._apps = []

    @contextmanager
    def _running(self, script, *arguments, **options):
        command = [sys.executable, self._directory / script, *map(str, arguments)]
        environment = ENVIRONMENT | {"OTEL_SDK_DISABLED": "true"}
        with subprocess.Popen(command, env=environment, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    @contextmanager
    def apps(self, prefix):
        with ExitStack() as stack:
            for number, port in enumerate(APP_PORTS, 1):
                running = self._running("app.py", f"{prefix}-{number}", self._ports[port])
                self._apps.append(stack.enter_context(running))
            yield self

    async def _apps_answer(self):
        assert [app.poll() for app in self._apps] == [None] * len(APP_PORTS)
        with suppress(aiohttp.ClientConnectionError):
            urls = [f"http://127.0.0.1:{self._ports[port]}/healthz" for port in APP_PORTS]
            return {(await fetch(url)).status for url in urls} == {200}

    def _prepare(self, rig, number, changes):
        text = (self._directory / "lb.yaml").read_text().replace("${N:-1}", str(number))
        text = re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda port: str(self._ports[int(port[0])]), text)
        config = YAML(typ="safe").load(text) | changes
        balancer = rig.prepare(**config)
        balancer.url = f"http://{config['listen']}"
        balancer.admin = f"http://{config['admin']['listen']}"
        return balancer

    async def balancers(self, rig, size, **changes):
        """`changes` replace whole sections of the example's file."""
        await until(self._apps_answer, within=120, every=0.1)
        balancers = [self._prepare(rig, number, changes) for number in range(1, size + 1)]
        await asyncio.gather(*(balancer.start() for balancer in balancers))
        for balancer in balancers:
            for backend in balancer.config["backends"]:
                await balancer.until_backend(backend["name"], usable=True)
        await agreed(balancers)
        return balancers

    async def check(self, balancers):
        arguments = (
            *("--balancers", *(balancer.config["listen"] for balancer in balancers)),
            *("--admin", balancers[0].config["admin"]["listen"]),
            *("--joining", f"127.0.0.1:{self._ports[APP_PORTS[-1]]}"),
        )
        with self._running("check.py", *arguments, stdout=subprocess.PIPE, text=True) as process:
            out, _ = await asyncio.to_thread(process.communicate, timeout=300)
        print(out)
        ((lost, sessions),) = re.findall(r"^(\d+) of (\d+) sessions were lost$", out, re.M)
        early, late = (
            {name: int(number) for name, number in map(str.split, spread.split(", "))}
            for spread in re.findall(r"^\d+ (?:sessions began|users logged in): (.*)", out, re.M)
        )
        return Outcome(process.returncode, int(lost), int(sessions), early, late)

"""The processes of one run, and how each fault is done to them and undone."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import aiohttp

from tests.chaos.history import (
    BACKENDS,
    BALANCERS,
    BY_APP_COOKIE,
    BY_HEADER,
    BY_OUR_COOKIE,
    GRACE,
    POOLS,
    Delivery,
)
from tests.harness.balancers import agreed
from tests.harness.namespaces import port_of
from tests.harness.ports import free_port
from tests.harness.rig import Rig
from tests.harness.waiting import until

_OUTAGES = "kill balancer", "restart balancer", "freeze balancer"
# A balancer that has only just come back cannot be the one that is spared: it lacks some holds.
_CATCHES_UP_IN = 2.0
# Each pool also inherits the `sticky` section of the pool that goes by address.
_STICKY = {
    BY_HEADER: {"by": "header:Mcp-Session-Id", "learn": True},
    BY_APP_COOKIE: {"by": "cookie:SID", "learn": True, "place": "least_sessions"},
    BY_OUR_COOKIE: {"by": "cookie"},
}


@contextmanager
def _frozen(process):
    """The shell thaws the group when its input closes, even if we are killed meanwhile."""
    script = f"kill -STOP -{process.pid}; read line; kill -CONT -{process.pid}"
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, start_new_session=True):
        yield


class Cluster:
    def __init__(self, directory, network):
        self._directory, self._network = directory, network
        self._ports = {name: free_port() for name in BACKENDS}
        self._listed, self._backends, self._blocks = set(BACKENDS[:-1]), {}, []
        balancers = Rig(directory).prepare_cluster(
            len(BALANCERS),
            **self._pools(),
            routes=[{"host": pool, "pool": pool} for pool in _STICKY],
            health={"path": "/healthz"},
            sticky={"hold": "10m", "grace": GRACE, "capacity": 1000},
        )
        balancers[0].config["workers"] = 2
        self.balancers = dict(zip(BALANCERS, balancers, strict=True))
        self._absent = set()  # balancers that are stopping, starting or dead
        # A restart may take longer than the schedule allows for.
        self._turns, self._spare_one = defaultdict(asyncio.Lock), asyncio.Semaphore(2)

    def _pools(self):
        """The keys of a file that list backends."""
        backends = [
            {"name": name, "address": f"127.0.0.1:{self._ports[name]}"}
            for name in sorted(self._listed)
        ]
        pools = {pool: {"backends": backends, "sticky": keys} for pool, keys in _STICKY.items()}
        return {"backends": backends, "pools": pools}

    async def start(self):
        await asyncio.gather(*map(self._start_backend, BACKENDS))
        await self._start_balancers()

    async def _start_balancers(self):
        await asyncio.gather(*map(self._network.start, self.balancers.values()))
        await agreed(self.balancers.values())

    async def _start_backend(self, name):
        script, record = Path(__file__).with_name("backend.py"), self._directory / f"{name}.record"
        with (self._directory / f"{name}.log").open("a") as log:
            self._backends[name] = process = subprocess.Popen(
                [sys.executable, "-P", script, name, str(self._ports[name]), record],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
        assert await asyncio.to_thread(process.stdout.readline) == b"listening\n"

    def _kill_backend(self, name):
        with self._backends.pop(name) as process:
            process.kill()

    def close(self):
        for balancer in self.balancers.values():
            balancer.kill()
        for name in list(self._backends):
            self._kill_backend(name)

    def logs(self):
        logs = {path.stem: path.read_text() for path in self._directory.glob("*.log")}
        return logs | {name: balancer.log_text() for name, balancer in self.balancers.items()}

    def files(self):
        paths = self._directory.glob("*/state/*/*")
        return {str(path.relative_to(self._directory)): path.read_bytes() for path in paths}

    def deliveries(self, epoch):
        records = (path.read_text().splitlines() for path in self._directory.glob("*.record"))
        lines = (json.loads(line) for record in records for line in record)
        return sorted(Delivery(**line | {"time": line["time"] - epoch}) for line in lines)

    # Faults.

    @asynccontextmanager
    async def turn(self, fault):
        """Wait until the fault's process is there to suffer it."""
        async with AsyncExitStack() as stack:
            if fault.kind.startswith(("kill", "freeze", "restart")):
                await stack.enter_async_context(self._turns[fault.subjects])
            if fault.kind in _OUTAGES:
                await self._spare_one.acquire()
                later = asyncio.get_running_loop().call_later
                stack.callback(later, _CATCHES_UP_IN, self._spare_one.release)
            yield

    async def suffer(self, fault):
        seconds = fault.end - fault.start
        match fault.kind, *fault.subjects:
            case "kill backend", name:
                self._kill_backend(name)
                await asyncio.sleep(seconds)
                await self._start_backend(name)
            case "freeze backend", name:
                with _frozen(self._backends[name]):
                    await asyncio.sleep(seconds)
            case "freeze balancer", name:
                with _frozen(self.balancers[name].process):
                    await asyncio.sleep(seconds)
            case (("kill balancer" | "restart balancer") as kind, name):
                await self._restart(name, seconds, gracefully=kind == "restart balancer")
            case "kill worker", name:
                workers = await until(self.balancers[name].workers)
                os.kill(workers[0], signal.SIGKILL)
                await asyncio.sleep(seconds)
            case "isolate", name:
                await self._block([self._link(name, b) for b in BALANCERS if b != name], seconds)
            case "cut link", one, other:
                await self._block([self._link(one, other)], seconds)
            case "cut path", balancer, backend:
                await self._block([[(self.balancers[balancer], self._ports[backend])]], seconds)
            case "drain", name:
                await asyncio.gather(*(self._set_draining(pool, name, True) for pool in POOLS))
                await asyncio.sleep(seconds)
                await asyncio.gather(*(self._set_draining(pool, name, False) for pool in POOLS))
            case (("reload" | "add backend" | "remove backend"), *names):
                self._listed ^= set(names)
                for name in BALANCERS:
                    self._reload(name)
                    await asyncio.sleep(seconds / len(BALANCERS))
            case _:
                raise ValueError(f"no such fault: {fault}")

    async def black_out(self):
        """Kill every balancer, and start them again with only what is on their disks."""
        for balancer in self.balancers.values():
            balancer.signal_all(signal.SIGKILL)
        for balancer in self.balancers.values():
            balancer.kill()
        await self._start_balancers()

    async def _restart(self, name, seconds, gracefully):
        balancer = self.balancers[name]
        self._absent.add(name)
        if gracefully:
            assert await balancer.stop() == 0, f"{name} did not stop cleanly"
        balancer.kill()
        await asyncio.sleep(seconds)
        started_with = balancer.config["backends"]
        await self._network.start(balancer)
        self._absent.remove(name)
        if balancer.config["backends"] != started_with:
            self._reload(name)

    def _reload(self, name):
        self.balancers[name].write(**self._pools())
        if name not in self._absent:
            self.balancers[name].process.send_signal(signal.SIGHUP)

    def _link(self, one, other):
        one, other = self.balancers[one], self.balancers[other]
        return [(one, port_of(other)), (other, port_of(one))]

    async def _block(self, links, seconds):
        blocks = [block for link in links for block in link]
        self._blocks += blocks
        for block in blocks:
            self._network.block(*block)
        await asyncio.sleep(seconds)
        for block in blocks:
            self._blocks.remove(block)
        self._network.heal()
        for block in self._blocks:
            self._network.block(*block)

    async def _set_draining(self, pool, backend, draining):
        """At the first balancer that is running and still has this backend."""
        for name, balancer in self.balancers.items():
            if not self._turns[name,].locked():
                url = f"{balancer.admin}/api/pools/{pool}/backends/{backend}"
                with suppress(aiohttp.ClientError):
                    async with aiohttp.request("PATCH", url, json={"draining": draining}) as reply:
                        assert reply.status in (200, 404), await reply.text()
                        if reply.status == 200:
                            return

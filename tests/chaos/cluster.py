"""The processes of one run, and how each fault is done to them and undone."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from datetime import datetime
from pathlib import Path

import aiohttp

from tests.chaos.history import (
    AILMENTS,
    BACKENDS,
    BALANCERS,
    BY_APP_COOKIE,
    BY_HEADER,
    BY_OUR_COOKIE,
    GRACE,
    MAX_REQUESTS,
    OUTAGES,
    POOLS,
    QUEUE_SIZE,
    QUEUE_TIMEOUT,
    RENEWALS,
    RESPONSE_TIMEOUT,
    Death,
    Delivery,
)
from tests.harness.balancers import agreed
from tests.harness.namespaces import port_of
from tests.harness.ports import free_port
from tests.harness.rig import Rig
from tests.harness.waiting import until

# A balancer that has only just come back cannot be the one that is spared: it lacks some holds.
_CATCHES_UP_IN = 2.0
_RENEWED_WITHIN = 90  # it only ends a run that has failed
# Each pool also inherits the `sticky` section of the pool that goes by address.
_STICKY = {
    BY_HEADER: {"by": "header:Mcp-Session-Id", "learn": True},
    BY_APP_COOKIE: {"by": "cookie:SID", "learn": True, "place": "least_sessions"},
    BY_OUR_COOKIE: {"by": "cookie"},
}
_CAPPED = {
    "queue": {"size": QUEUE_SIZE, "timeout": QUEUE_TIMEOUT},
    "timeouts": {"response": RESPONSE_TIMEOUT},  # so that requests time out within a hang
}
_EVENED_OUT = {"max_load": 1.25, "slow_start": "5s"}


@contextmanager
def _frozen(process):
    """The shell thaws the group when its input closes, even if we are killed meanwhile."""
    script = f"kill -STOP -{process.pid}; read line; kill -CONT -{process.pid}"
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, start_new_session=True):
        yield


async def _current_workers(balancer):
    former = {worker["pid"] for worker in (await balancer.status())["former_workers"]}
    return set(balancer.workers()) - former


@asynccontextmanager
async def _restarting(balancer):
    """The block asks for a restart in place, which must then succeed and replace every worker."""

    def outcomes():
        return balancer.logged("restart failed"), balancer.logged("restarted", level="info")

    before, workers = outcomes(), await _current_workers(balancer)
    yield
    await until(lambda: outcomes() != before, within=_RENEWED_WITHIN, every=0.1)
    assert not balancer.logged("restart failed"), balancer.logged("restart failed")
    assert not workers & await _current_workers(balancer), "a restart kept a worker"


async def _change_workers(balancer):
    """From one to three, and otherwise one fewer, so that a short run sees both directions."""
    wanted = {1: 3, 3: 2, 2: 1}[balancer.config["workers"]]

    async def has_them():
        return len(await _current_workers(balancer)) == wanted

    await balancer.reload(workers=wanted)
    await until(has_them, within=_RENEWED_WITHIN, every=0.1)


class Cluster:
    def __init__(self, directory, network, capped, engine):
        self._directory, self._network = directory, network
        self._is_mixed = engine == "mixed"
        self._cap = {"max_requests": MAX_REQUESTS} if capped else {}
        sticky = {"hold": "10m", "grace": GRACE, "capacity": 1000}
        self._ports = {name: free_port() for name in BACKENDS}
        self._listed, self._backends, self._blocks = set(BACKENDS[:-1]), {}, []
        balancers = Rig(directory, engine).prepare_cluster(
            len(BALANCERS),
            **self._pools(),
            routes=[{"host": pool, "pool": pool} for pool in _STICKY],
            health={"path": "/healthz"},
            sticky=sticky | (_EVENED_OUT if capped else {}),
            **(_CAPPED if capped else {}),
        )
        for balancer, workers in zip(balancers, (2, 1, 1), strict=True):
            balancer.config["workers"] = workers
        self.balancers = dict(zip(BALANCERS, balancers, strict=True))
        self._absent = set()  # balancers that are stopping, starting or dead
        self._renewing = set()  # those that serve on while they replace their processes
        # A restart may take longer than the schedule allows for.
        self._turns, self._spare_one = defaultdict(asyncio.Lock), asyncio.Semaphore(2)
        self._carrying = defaultdict(asyncio.Lock)

    def _pools(self):
        """The keys of a file that list backends."""
        backends = [
            {"name": name, "address": f"127.0.0.1:{self._ports[name]}", **self._cap}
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

    async def _make_backend(self, name, state):
        process, line = self._backends[name], f"{state}\n".encode()
        process.stdin.write(line)
        process.stdin.flush()
        assert await asyncio.to_thread(process.stdout.readline) == line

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

    def deaths(self, epoch):
        start = time.time() - (time.monotonic() - epoch)  # logs go by the wall clock
        return sorted(
            Death(datetime.fromisoformat(line["time"]).timestamp() - start, name, line["member"])
            for name, balancer in self.balancers.items()
            for line in balancer.logged("member is dead") + balancer.logged("member has left")
        )

    # Faults.

    @asynccontextmanager
    async def turn(self, fault):
        """Wait until the fault's process is there to suffer it."""
        async with AsyncExitStack() as stack:
            if fault.kind.startswith(("kill", "freeze", *OUTAGES, *RENEWALS, *AILMENTS)):
                await stack.enter_async_context(self._turns[fault.subjects])
            if fault.kind in RENEWALS:
                self._renewing.add(*fault.subjects)
                stack.callback(self._renewing.remove, *fault.subjects)
            for lock in self._needs(fault):
                await lock.acquire()
                later = asyncio.get_running_loop().call_later
                stack.callback(later, _CATCHES_UP_IN, lock.release)
            yield

    def _needs(self, fault):
        """What keeps apart the faults that together would lose holds.

        Control neither hears nor passes on news while it is replaced. So a balancer that restarts
        in place cannot be the one that is spared, or the one that joins the ends of a cut link.
        """
        if fault.kind == "cut link":
            (third,) = set(BALANCERS) - set(fault.subjects)
            return [self._carrying[third]]
        if fault.kind.startswith("restart in place"):
            return [self._carrying[fault.subjects[0]], self._spare_one]
        return [self._spare_one] if fault.kind in OUTAGES else []

    def _change_engine(self, balancer):
        """In a cluster that mixes the engines, each restart in place is also to the other one."""
        if self._is_mixed:
            balancer.write(engine="aiohttp" if balancer.config["engine"] == "native" else "native")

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
            case kind, name if kind in AILMENTS:
                await self._make_backend(name, kind.removesuffix(" backend"))
                await asyncio.sleep(seconds)
                await self._make_backend(name, "well")
            case "freeze balancer", name:
                with _frozen(self.balancers[name].process):
                    await asyncio.sleep(seconds)
            case (("kill balancer" | "restart balancer") as kind, name):
                await self._restart(name, seconds, gracefully=kind == "restart balancer")
            case "kill worker", name:
                workers = await until(lambda: _current_workers(self.balancers[name]))
                os.kill(min(workers), signal.SIGKILL)
                await asyncio.sleep(seconds)
            case "restart in place by API", name:
                self._change_engine(self.balancers[name])
                async with _restarting(self.balancers[name]):
                    await self.balancers[name].restart()
            case "restart in place by signal", name:
                self._change_engine(self.balancers[name])
                async with _restarting(self.balancers[name]):
                    self.balancers[name].process.send_signal(signal.SIGUSR2)
            case "change workers", name:
                await _change_workers(self.balancers[name])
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
            if name in self._renewing or not self._turns[name,].locked():
                url = f"{balancer.admin}/api/pools/{pool}/backends/{backend}"
                with suppress(aiohttp.ClientError):
                    async with aiohttp.request("PATCH", url, json={"draining": draining}) as reply:
                        assert reply.status in (200, 404), await reply.text()
                        if reply.status == 200:
                            return

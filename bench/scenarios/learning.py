"""Sessions whose ids the backends issue: how many are lost, and what confirming them costs."""

import asyncio
import http.client
import json
import os
import re
import signal
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

from bench import usage
from bench.abilities import able
from bench.configs import Setup
from bench.issuing import STICKY, Trio, Users, issuing_origin
from bench.report import Report, Run, Runs, medians
from bench.rig import Fault, Rig

SESSIONS = 10_000
LOSSES = {
    "lost": ("Lost of 10,000 (target 0)", ".0f"),
    "lost_in_changes": ("Through a join, a drain and a kill (target 0)", ".0f"),
    "spread_percent": ("Spread, % from the mean (target 5)", ".2f"),
}
COSTS = {
    "added_ms": ("Added to an issuing response, median ms (target 5)", ".2f"),
    "frozen_ms": ("With a peer frozen, longest ms (target 250)", ".0f"),
    "frozen_slow": ("Responses over 150 ms then", ".0f"),
    "rate": ("New sessions/s on one (target 3,000)", ",.0f"),
    "rate_on_both": ("If it may also use the load's core", ",.0f"),
    "unconfirmed": ("Of those, unconfirmed", ".0f"),
}


def learning(rig: Rig) -> Report:
    runs: Runs = {}
    proxies = [proxy for proxy in rig.proxies if proxy.kind in ("stickylb", "haproxy")]
    with issuing_origin(rig) as backends:
        proxies = able(rig, proxies, Setup(backends, sticky=STICKY))
        for _ in range(rig.rounds):
            for proxy in proxies:
                try:
                    with ExitStack() as stack:
                        trio = Trio(rig, proxy, backends[:3], stack)
                        run = _measure(rig, trio, backends, proxy.kind == "stickylb")
                except (Fault, OSError) as error:
                    run = Run(faults=[str(error)])
                runs.setdefault(proxy.name, []).append(run)
    title = (
        "Three balancers of two workers (HAProxy: peers of two threads, with a stick table), and"
        " 16 clients at one address. Each request goes to the next balancer."
    )
    notes = ["HAProxy places at random, waits for no peer, and is not put through the changes."]
    return Report(title, [medians(runs, LOSSES), medians(runs, COSTS)], notes, runs)


def _measure(rig: Rig, trio: Trio, backends: list[str], ours: bool) -> Run:
    time.sleep(3 if ours else 12)  # HAProxy's peers take up to 10 s to finish their first sync
    users = Users(trio.listen)
    asyncio.run(users.arrive(SESSIONS))
    figures: dict[str, float] = {"lost": len(users.lost)}
    figures["spread_percent"] = max(abs(n * 3 / SESSIONS - 1) for n in users.spread.values()) * 100

    plain, issuing = (_times(trio, path, rig.seconds) for path in ("/plain", "/issue"))
    figures["added_ms"] = statistics.median(issuing) - statistics.median(plain)
    before = trio.unconfirmed() if ours else 0
    figures["rate"] = _rate(rig, trio)
    _pin(trio, {rig.proxy_core, rig.load_core})
    figures["rate_on_both"] = _rate(rig, trio)
    _pin(trio, {rig.proxy_core})
    if ours:
        figures["unconfirmed"] = trio.unconfirmed() - before
        figures["lost_in_changes"] = asyncio.run(_through_changes(trio, backends))
        time.sleep(3)

    os.killpg(trio.processes[1].popen.pid, signal.SIGSTOP)
    try:
        frozen = _times(trio, "/issue", rig.seconds)
    finally:
        os.killpg(trio.processes[1].popen.pid, signal.SIGCONT)
    figures |= {"frozen_ms": max(frozen), "frozen_slow": sum(ms > 150 for ms in frozen)}
    return Run(figures)


def _pin(trio: Trio, cores: set[int]) -> None:
    for pid in usage.tree(trio.processes[0].popen.pid):
        for thread in os.listdir(f"/proc/{pid}/task"):
            os.sched_setaffinity(int(thread), cores)


def _times(trio: Trio, path: str, seconds: float) -> list[float]:
    """Of one request after another to the first balancer, in milliseconds."""
    times, end = [], time.perf_counter() + seconds
    with closing(http.client.HTTPConnection(trio.listen[0], timeout=10)) as connection:
        while (start := time.perf_counter()) < end:
            connection.request("GET", path)
            with connection.getresponse() as response:
                if response.status != 204:
                    raise Fault(f"GET {path}: status {response.status}")
            times.append((time.perf_counter() - start) * 1000)
    return times


def _rate(rig: Rig, trio: Trio) -> float:
    command = ["wrk", "-t1", "-c64", f"-d{max(1, round(rig.seconds))}s"]
    with rig.start([*command, f"http://{trio.listen[0]}/issue"], rig.load_core) as process:
        process.popen.wait()
        output = process.log.read_text()
    rate = re.search(r"Requests/sec: +(\S+)", output)
    if rate is None or "errors" in output or "Non-2xx" in output:
        raise Fault(f"wrk: {' '.join(output.split())}")
    return float(rate[1])


async def _through_changes(trio: Trio, backends: list[str]) -> int:
    """Sessions keep beginning while each change is made, and at the end all come back."""
    users = Users(trio.listen)

    def change(balancer: int, method: str, backend: str, body: object) -> None:
        with closing(http.client.HTTPConnection(trio.admin[balancer], timeout=10)) as connection:
            path, headers = (
                f"/api/pools/default/backends/{backend}",
                {"Content-Type": "application/json"},
            )
            connection.request(method, path, json.dumps(body), headers)
            if (status := connection.getresponse().status) != 200:
                raise Fault(f"{method} {backend}: status {status}")

    def kill() -> None:
        os.killpg(trio.processes[2].popen.pid, signal.SIGKILL)
        users.addresses = trio.listen[:2]

    def restart() -> None:
        trio.restart(2)
        users.addresses = trio.listen

    steps: list[Callable[[], None]] = [
        lambda: change(0, "PUT", backends[3], {"address": backends[3]}),
        lambda: change(1, "PATCH", backends[0], {"draining": True}),
        kill,
        restart,
        lambda: None,
    ]
    for step in steps:
        arriving = asyncio.create_task(users.arrive(SESSIONS // len(steps)))
        await asyncio.sleep(0.2)
        # A process that a thread starts gets its parent-death signal when that thread ends.
        await asyncio.get_running_loop().run_in_executor(trio.thread, step)
        await arriving
    await users.come_back()
    if len(users.spread) != 4:
        raise Fault("the backend that joined got no session")
    return len(users.lost)

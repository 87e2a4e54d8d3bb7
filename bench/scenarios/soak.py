"""A long mixed load with aborts and reloads, to show whether memory or descriptors leak."""

import asyncio
import itertools
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import aiohttp
import uvloop

from bench import usage
from bench.abilities import able
from bench.compare import Entry, interleave
from bench.configs import Setup
from bench.habits import Clients
from bench.instance import Instance, running
from bench.origin import echo_origin, http_origin
from bench.report import Report, Run, Runs, outcome
from bench.rig import Fault, Rig
from bench.wrk import Wrk

SAMPLES = 100
WARM_UP = 20  # samples in which pools and allocators fill
WINDOW = 20  # samples at each end of the rest, whose medians are compared
FLAT = {"memory_mb": ("Memory, MB", 0.05), "descriptors": ("Descriptors", 0.10)}  # growth allowed
HOLDING: dict[str, object] = {"hold": "20s", "capacity": 50_000}
RELOADS = 'stickylb_reloads_total{result="success"}'
STEADY = Wrk(connections=16, clients=20_000)


def soak(rig: Rig) -> Report:
    with echo_origin(rig) as echoes, http_origin(rig, 5, echoes[0]) as (spare, *backends):
        setup = Setup(backends, trust_forwarded=True)
        proxies = able(rig, rig.stickylbs, setup)
        entries = {p.name: Entry(p, setup, partial(_soak, spare)) for p in proxies}
        runs = interleave(rig, entries, rounds=1)
    return _report(f"{rig.soak_seconds:g} s of mixed load with aborts and reloads.", runs)


def soak_cluster(rig: Rig) -> Report:
    """Each engine is a member, and all have the load at once. The last one does the reloads."""
    proxies = [proxy for proxy in rig.stickylbs if not proxy.release]
    if len({proxy.engine for proxy in proxies}) < 2:
        return Report("Not run, as it needs both engines.")
    peers = [f"127.0.0.1:{rig.free_port()}" for _ in proxies]
    with ExitStack() as stack:
        echoes = stack.enter_context(echo_origin(rig))
        spare, *backends = stack.enter_context(http_origin(rig, 5, echoes[0]))
        members = []
        for number, (proxy, own) in enumerate(zip(proxies, peers, strict=True)):
            cluster = {"node": f"lb-{number}", "listen": own, "peers": peers}
            setup = Setup(backends, trust_forwarded=True, sticky=HOLDING, cluster=dict(cluster))
            members.append(stack.enter_context(running(rig, proxy, setup)))
        threads = ThreadPoolExecutor(len(members))
        stack.callback(threads.shutdown, wait=False)
        results = list(threads.map(_soak, [*[None] * (len(members) - 1), spare], members))
        for member, run in zip(members, results, strict=True):
            if member.metric('stickylb_cluster_members{state="alive"}') != len(members):
                run.faults.append("it does not call every member alive")
    runs = {proxy.name: [run] for proxy, run in zip(proxies, results, strict=True)}
    return _report(f"The soak for {rig.soak_seconds:g} s, on a cluster with `hold`.", runs)


def _report(title: str, runs: Runs) -> Report:
    report = Report(title, runs=runs)
    trends = [["Proxy", "Figure", "First", "Last", "Slope a minute", "Target", "Result"]]
    for name, (run,) in runs.items():
        if not run.series:
            continue
        seconds = run.series["seconds"]
        course = [[f"{name}, at second", *(f"{second:.0f}" for second in seconds[9::10])]]
        for figure, (heading, allowed) in FLAT.items():
            course.append([heading, *(f"{value:.4g}" for value in run.series[figure][9::10])])
            values = run.series[figure][WARM_UP:]
            first, last = statistics.median(values[:WINDOW]), statistics.median(values[-WINDOW:])
            slope = statistics.linear_regression(seconds[WARM_UP:], values).slope * 60
            judged = [f"flat: within {allowed:.0%}", outcome(last <= first * (1 + allowed), [run])]
            trends.append([name, heading, f"{first:.1f}", f"{last:.1f}", f"{slope:+.2f}", *judged])
        report.tables.append(course)
        done = ", ".join(f"{count:,.0f} {habit}" for habit, count in run.figures.items())
        report.notes.append(f"{name} served: {done}.")
    report.tables.append(trends)
    report.notes.append(
        f"Of {SAMPLES} samples, the first {WARM_UP} are a warm-up. First and last are the medians"
        f" of {WINDOW} at each end of the rest."
    )
    return report


def _soak(spare: str | None, instance: Instance) -> Run:
    run = Run()
    steady = STEADY.during(instance, lambda: uvloop.run(_mix(instance, spare, run)))
    run.figures["small"] = steady.figures["requests"]
    run.faults += steady.faults
    return run


async def _mix(instance: Instance, spare: str | None, run: Run) -> None:
    """Reloads add and remove `spare`, if there is one."""
    done: Counter[str] = Counter()
    failed: Counter[str] = Counter()

    async def repeat(habit: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                async with asyncio.timeout(10):
                    await habit()
                done[habit.__name__] += 1
            except (OSError, EOFError, aiohttp.ClientError, Fault) as error:
                failed[f"{habit.__name__} ({type(error).__name__})"] += 1
            await asyncio.sleep(0.02)

    async def reload(spare: str) -> None:
        plain = instance.setup
        for setup in itertools.cycle([replace(plain, backends=[*plain.backends, spare]), plain]):
            instance.reload(setup)
            for _ in range(8):
                await asyncio.sleep(2)
                # With holds, a backend that is removed stays for as long as it has sessions.
                is_pool_right = setup.sticky or instance.has_its_backends()
                if is_pool_right and instance.metric(RELOADS) > done["reload"]:
                    done["reload"] += 1
                    break
            else:
                failed["reload (not applied)"] += 1

    async with (
        aiohttp.ClientSession(instance.url, raise_for_status=True) as session,
        asyncio.TaskGroup() as group,
    ):
        tasks = [group.create_task(repeat(habit)) for habit in Clients(instance, session).habits()]
        tasks += [group.create_task(reload(spare))] if spare else []
        run.series = await _sample(instance, run)
        for task in tasks:
            task.cancel()
    run.figures.update(sorted(done.items()))
    run.faults += [f"{count} failures of {habit}" for habit, count in failed.items()]
    if spare and not done["reload"]:
        run.faults.append("no reload was applied")


async def _sample(instance: Instance, run: Run) -> dict[str, list[float]]:
    series: dict[str, list[float]] = {"seconds": [], "memory_mb": [], "descriptors": []}
    processes = usage.tree(instance.pid)
    start = time.monotonic()
    for _ in range(SAMPLES):
        await asyncio.sleep(instance.rig.soak_seconds / SAMPLES)
        series["seconds"].append(time.monotonic() - start)
        series["memory_mb"].append(usage.megabytes(instance.pid))
        series["descriptors"].append(usage.descriptors(instance.pid))
    if not set(processes) <= set(usage.tree(instance.pid)):
        run.faults.append("a process was replaced, which would hide a leak")
    return series

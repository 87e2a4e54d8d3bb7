"""What a cluster of real balancers achieves at the defaults, in a network namespace of its own.

A time runs from a fault until the last balancer's status shows the outcome. Polling adds to it.
"""

import asyncio
import io
import os
import random
import re
import signal
import statistics
import subprocess
from collections import defaultdict
from contextlib import asynccontextmanager, redirect_stdout
from time import monotonic

from bench.origin import http_origin
from bench.report import Report, Run
from bench.rig import Fault, Rig
from tests.harness.balancers import agreed
from tests.harness.clients import addresses, placement
from tests.harness.members import until_called
from tests.harness.namespaces import own_network
from tests.harness.rig import Rig as Processes
from tests.harness.waiting import until

POLL = 0.1
CLIENTS = 400
COUNT_PROBES_FOR = 3
SATURATE_FOR = 30
HEALTH = {"path": "/healthz"}
# Each figure's heading, its target, and the most that meets the target.
FIGURES = {
    "probes": ("Probes a second on a backend", "3", 3.2),
    "failing": ("A failing health endpoint, until all avoid it (s)", "3", 3),
    "frozen": ("A frozen backend, until all avoid it (s)", "5", 5),
    "frozen_no_path": ("The same without `health.path` (s)", "5", 5),
    "killed": ("A killed balancer, until all others call it dead (s)", "10", 10),
    "healed": ("A healed partition, until one view (s)", "10", 10),
    "called_down": (f"Members or backends called down in {SATURATE_FOR} s of wrk", "0", 0),
    "lost_path": ("Clients on two backends, one of 3 balancers cut from one (%)", "0", 0),
    "fifth": ("Clients on two backends, one of 3 files with a fifth (%)", "0", 0),
}


def cluster(rig: Rig) -> Report:
    measured, notes = defaultdict(list), []
    pinned, load = os.sched_getaffinity(0), os.getloadavg()[0]
    os.sched_setaffinity(0, {rig.proxy_core, rig.load_core})
    try:
        with own_network(_refuse) as network, http_origin(rig) as origins:
            asyncio.run(_seven(rig, network, origins, measured, notes))
            asyncio.run(_three(rig, network, measured))
    except AssertionError as error:
        raise Fault(str(error)) from error
    finally:
        os.sched_setaffinity(0, pinned)
    table = [["Figure", "Median", "Worst", "Target", "Outcome"]]
    for key, (heading, target, most) in FIGURES.items():
        median, worst = statistics.median(measured[key]), max(measured[key])
        outcome = "met" if worst <= most else "missed"
        table.append([heading, f"{median:.1f}", f"{worst:.1f}", target, outcome])
    notes.append(f"Load average: {load:.1f} before, {os.getloadavg()[0]:.1f} after.")
    title = f"7 balancers unless stated, at the defaults, on two cores. Rounds: {rig.rounds}."
    return Report(title, [table], notes, {"cluster": [Run(series=dict(measured))]})


def _refuse(reason):
    raise Fault(reason)


@asynccontextmanager
async def _processes(rig):
    processes = Processes(rig.directory(), "aiohttp")
    try:
        yield processes
    finally:
        with redirect_stdout(io.StringIO()):  # the logs
            await processes.close()


async def _start(network, balancers):
    await asyncio.gather(*map(network.start, balancers))
    await agreed(balancers)


async def _until_all(balancers, backend, state, pool="default"):
    """The seconds until every balancer has this verdict."""
    start = monotonic()

    async def wait(balancer):
        async def has_it():
            return (await balancer.backends(pool)).get(backend.name, {}).get("state") == state

        await until(has_it, within=90, every=POLL)

    await asyncio.gather(*map(wait, balancers))
    return monotonic() - start


async def _seven(rig, network, origins, measured, notes):
    async with _processes(rig) as processes:
        steady, flaky = await processes.apps("AB")
        frozen, frozen_bare = await processes.apps("CD", process=True)
        balancers = processes.prepare_cluster(
            7,
            [steady, flaky, frozen],
            health=HEALTH,
            pools={
                "bare": {"backends": [frozen_bare.entry()], "health": {"path": None}},
                # nginx, so that the workers are the bottleneck.
                "small": {"backends": origins, "health": {"path": "/health"}},
            },
            routes=[{"path": f"/{pool}", "pool": pool} for pool in ("bare", "small")],
        )
        await _start(network, balancers)
        await _saturate(balancers, measured, notes)

        async def freeze(figure, backend, pool):
            backend.process.send_signal(signal.SIGSTOP)
            measured[figure].append(await _until_all(balancers, backend, "down", pool))
            backend.process.send_signal(signal.SIGCONT)
            await _until_all(balancers, backend, "up", pool)

        async def fail():
            flaky.healthy = False
            measured["failing"].append(await _until_all(balancers, flaky, "down"))
            flaky.healthy = True
            await _until_all(balancers, flaky, "up")

        for _ in range(rig.rounds):
            before = steady.probes
            await asyncio.sleep(COUNT_PROBES_FOR)
            measured["probes"].append((steady.probes - before) / COUNT_PROBES_FOR)
            await asyncio.sleep(random.random())  # to any point between two probes
            await asyncio.gather(
                fail(),
                freeze("frozen", frozen, "default"),
                freeze("frozen_no_path", frozen_bare, "bare"),
            )

        for _ in range(rig.rounds):
            victim, *rest = random.sample(balancers, len(balancers))
            victim.kill()
            start = monotonic()
            await until_called("dead", [victim], by=rest)
            measured["killed"].append(monotonic() - start)
            await network.start(victim)
            await agreed(balancers)

            few, many = rest[:3], [victim, *rest[3:]]
            network.partition(few, many)
            await until_called("dead", few, by=many)
            await until_called("dead", many, by=few)
            network.heal()
            start = monotonic()
            await agreed(balancers)
            measured["healed"].append(monotonic() - start)


async def _saturate(balancers, measured, notes):
    def alarms():
        news = "member is suspect", "member is dead", "backend is down"
        return sum(len(balancer.logged(each)) for balancer in balancers for each in news)

    before = alarms()
    options = "-t1", "-c64", f"-d{SATURATE_FOR}s"
    loads = [
        await asyncio.create_subprocess_exec(
            "wrk", *options, f"{balancer.url}/small", stdout=subprocess.PIPE
        )
        for balancer in balancers
    ]
    reports = [(await load.communicate())[0].decode() for load in loads]
    measured["called_down"].append(alarms() - before)
    rates = [re.search(r"Requests/sec: *([\d.]+)", report) for report in reports]
    if not all(rates) or any("Non-2xx" in report for report in reports):
        raise Fault(f"wrk was not served: {' '.join(' '.join(reports).split())}")
    total = sum(float(rate[1]) for rate in rates)
    notes.append(f"wrk kept 64 connections to each balancer, for {total:,.0f} requests a second.")


async def _split(balancers, clients):
    """The percentage of clients that do not get the same backend from every balancer."""
    seen = await asyncio.gather(*(placement(balancer.url, clients) for balancer in balancers))
    return 100 * sum(len({each[client] for each in seen}) > 1 for client in clients) / len(clients)


async def _three(rig, network, measured):
    async with _processes(rig) as processes:
        *four, fifth = await processes.apps("ABCDE")
        entries, clients = [app.entry() for app in four], addresses(CLIENTS)
        balancers = processes.prepare_cluster(3, entries, health=HEALTH)
        await _start(network, balancers)
        for turn in range(rig.rounds):
            odd, backend = balancers[turn % 3], four[turn % 4]
            network.block(odd, backend.port)
            measured["lost_path"].append(await _split(balancers, clients))
            network.heal()

            await odd.reload(backends=[*entries, fifth.entry()])
            await _until_all([odd], fifth, "up")
            measured["fifth"].append(await _split(balancers, clients))
            await odd.reload(backends=entries)
            await agreed(balancers)

"""`max_load` in a cluster of three, as a pool doubles while sessions come and go."""

import asyncio
import io
import os
import random
from collections import Counter
from contextlib import redirect_stdout
from itertools import count
from time import monotonic

import uvloop

from bench.report import Report, Run, medians
from bench.rig import Fault, Rig
from bench.slots import ask, slotted_origin, source
from tests.harness.rig import Rig as Processes

MAX_LOAD, HOLD = 1.25, 20
NEWCOMERS = 50  # a second
LIFE, PAUSE = (5, 25), 3  # seconds: of a session, and between its requests
BEFORE, AFTER = 45, 60  # seconds of traffic, before and after the pool grows
COLUMNS = {
    "at_growth": ("Most held, of a fair share: as it grows", ".2f"),
    "within_s": ("Seconds until all are within bound", ".1f"),
    "worst": ("Most held from one `hold` on", ".3f"),
    "moved": ("Live sessions moved", ".0f"),
    "newcomers": ("Newcomers", ",.0f"),
    "split": ("Split, %", ".3f"),
}


def growth(rig: Rig) -> Report:
    pinned = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {rig.proxy_core, rig.load_core})
    try:
        with slotted_origin(rig, 6) as backends:
            runs = {
                engine: [uvloop.run(_round(rig, engine, backends)) for _ in range(rig.rounds)]
                for engine in dict.fromkeys(each.engine for each in rig.proxies if each.engine)
            }
    except AssertionError as error:
        raise Fault(str(error)) from error
    finally:
        os.sched_setaffinity(0, pinned)
    title = (
        f"Three balancers with `max_load: {MAX_LOAD}` and `hold: {HOLD}s`, from 3 backends to 6."
        f" {NEWCOMERS} sessions begin each second, each with a request to all three at once, and"
        f" last {LIFE[0]} to {LIFE[1]} s. The targets: all within bound after one `hold`, no live"
        " session moved, and under 0.1% of newcomers split."
    )
    return Report(title, [medians(runs, COLUMNS)], runs=runs)


async def _round(rig, engine, backends):
    processes, seen = Processes(rig.directory(), engine), Counter()
    try:
        sticky = {"hold": f"{HOLD}s", "max_load": MAX_LOAD}
        balancers = await processes.cluster(
            3, backends[:3], sticky=sticky, health={"path": "/health"}
        )
        arrivals = asyncio.create_task(_arrive([f"127.0.0.1:{lb.port}" for lb in balancers], seen))
        await asyncio.sleep(BEFORE)
        for lb in balancers:
            await lb.reload(backends=backends)
        grown, loads = monotonic(), []
        while (elapsed := monotonic() - grown) < AFTER:
            held = [each["sessions"] for each in (await balancers[0].backends()).values()]
            loads.append((elapsed, max(held) * len(backends) / sum(held)))
            await asyncio.sleep(0.5)
        arrivals.cancel()
    finally:
        with redirect_stdout(io.StringIO()):  # the logs
            await processes.close()
    figures = {
        "at_growth": loads[0][1],
        "within_s": max((when for when, load in loads if load > MAX_LOAD), default=0),
        "worst": max(load for when, load in loads if when >= HOLD),
        "moved": seen["moved"],
        "newcomers": seen["newcomers"],
        "split": 100 * seen["split"] / seen["newcomers"],
    }
    return Run(figures, [f"{seen['failed']} requests failed"] * bool(seen["failed"]))


async def _arrive(balancers, seen):
    async with asyncio.TaskGroup() as sessions:
        due = monotonic()
        for number in count():
            sessions.create_task(_session(balancers, source(number), seen))
            due += random.expovariate(NEWCOMERS)
            await asyncio.sleep(due - monotonic())


async def _session(balancers, client, seen):
    async def backend(balancer):
        status, _, body = await ask(balancer, "/", client)
        seen["failed"] += status != 200
        return body

    first = set(await asyncio.gather(*map(backend, balancers)))
    seen["newcomers"] += 1
    seen["split"] += len(first) > 1
    for _ in range(round(random.uniform(*LIFE) / PAUSE)):
        await asyncio.sleep(PAUSE)
        if await backend(random.choice(balancers)) not in first:
            seen["moved"] += 1
            return

"""More requests than a pool has slots for: in one burst, and for a minute."""

import asyncio
import json
import random
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import monotonic

import uvloop

from bench import usage
from bench.abilities import able
from bench.compare import Entry, interleave
from bench.configs import Setup
from bench.instance import Instance
from bench.origin import http_origin
from bench.report import Report, Run, clean, medians, outcome, ratios, spread
from bench.rig import Fault, Proxy, Rig
from bench.slots import SLOTS, ask, slotted_origin, source

BACKENDS = 3
BURST, BURSTS = 60, 5
FLOOD_FOR, CALM_FOR, WORK, CLIENTS = 60, 15, 0.2, 300
CAPACITY = BACKENDS * SLOTS / WORK  # requests a second


def _with_queues(rig: Rig, setup: Setup) -> list[Proxy]:
    return able(rig, [each for each in rig.proxies if each.kind in ("stickylb", "haproxy")], setup)


def burst(rig: Rig) -> Report:
    entries, judged = {}, [["Of", "To", "Ratio of times", "Target", "Result"]]
    with slotted_origin(rig, BACKENDS) as backends:
        by_address = Setup(backends, max_requests=SLOTS, workers=2)
        setups = {
            "by cookie": replace(by_address, sticky={"by": "cookie"}),
            "by address": by_address,
        }
        proxies = _with_queues(rig, by_address)
        for name, setup in setups.items():
            entries |= {f"{each.name}, {name}": Entry(each, setup, _bursts) for each in proxies}
        runs = interleave(rig, entries)
    for ours in runs:
        theirs = f"HAProxy, {ours.rpartition(', ')[2]}"
        if ours != theirs and theirs in runs:
            times = ratios(runs, ours, theirs, "s")
            met = bool(times) and statistics.median(times) <= 1.15
            result = outcome(met, runs[ours] + runs[theirs])
            judged.append([ours, theirs, spread(times, ".2f"), "1.15 or less", result])
    title = (
        f"{BURST} requests of 0.3 s at once from new clients, at {BACKENDS} backends of {SLOTS}"
        f" slots. A run is the mean of {BURSTS} bursts, and counts only if all are served."
    )
    return Report(title, [medians(runs, {"s": ("Seconds", ".2f")}), judged], runs=runs)


def _bursts(instance: Instance) -> Run:
    async def one() -> float:
        clients, start = map(source, random.sample(range(1_000_000), BURST)), monotonic()
        replies = await asyncio.gather(
            *(ask(instance.place.address, "/work/0.3", c) for c in clients)
        )
        if (statuses := Counter(status for status, _, _ in replies)) != {200: BURST}:
            raise Fault(f"the statuses were {dict(statuses)}")
        return monotonic() - start

    return Run({"s": statistics.mean(uvloop.run(one()) for _ in range(BURSTS))})


_FLOOD_COLUMNS = {
    "served": ("Served, of capacity", ".3f"),
    "growth": ("Memory growth after the first third, MB", ".1f"),
    "moved": ("Sessions moved", ".0f"),
    "calm_ms": ("Other pool's usual p99, ms", ".2f"),
    "flood_ms": ("In the flood", ".2f"),
    "slowed": ("Ratio", ".2f"),
}


def flood(rig: Rig) -> Report:
    with slotted_origin(rig, BACKENDS) as backends, http_origin(rig, 1) as others:
        routes, pools = [{"path": "/small", "pool": "other"}], {"other": others}
        setup = Setup(
            backends,
            max_requests=SLOTS,
            workers=2,
            sticky={"hold": "30m"},
            pools=pools,
            routes=routes,
        )
        proxies = _with_queues(rig, setup)
        runs = interleave(rig, {each.name: Entry(each, setup, _flooded) for each in proxies})
    targets = [["Of", "Target", "Result"]]
    for name in (each.name for each in proxies if each.kind == "stickylb"):
        for target, figure, least, most in (
            ("Served at 0.9 of capacity or more", "served", 0.9, 1.01),
            ("Memory grows by under 5 MB", "growth", -1000, 5),
            ("No session moves", "moved", 0, 0),
            ("The other pool's p99 is within twice its usual", "slowed", 0, 2),
        ):
            values = clean(runs[name], figure)
            met = bool(values) and least <= statistics.median(values) <= most
            targets.append([name, target, outcome(met, runs[name])])
    title = (
        f"{10 * CAPACITY:.0f} requests a second for {FLOOD_FOR} s, from {CLIENTS} clients, at a"
        f" pool that can serve {CAPACITY:.0f}. Meanwhile one client asks another pool every 5 ms."
    )
    return Report(title, [medians(runs, _FLOOD_COLUMNS), targets], runs=runs)


@contextmanager
def _bystander(
    instance: Instance, seconds: float, figures: dict[str, float], key: str
) -> Iterator[None]:
    command = [sys.executable, "-m", "bench.bystander", instance.place.address, "/small", seconds]
    with instance.rig.start(command, instance.rig.load_core) as process:
        yield
        if process.popen.wait():
            raise Fault(f"the other pool failed: {process.last_words()}")
    figures[key] = 1000 * statistics.quantiles(json.loads(process.log.read_text()), n=100)[98]


def _flooded(instance: Instance) -> Run:
    run = Run()
    with _bystander(instance, CALM_FOR, run.figures, "calm_ms"):
        pass
    with _bystander(instance, FLOOD_FOR, run.figures, "flood_ms"):
        uvloop.run(_flood(instance, run))
    run.figures["slowed"] = run.figures["flood_ms"] / run.figures["calm_ms"]
    return run


async def _flood(instance: Instance, run: Run) -> None:
    """Requests are sent by the clock, whether or not earlier ones have been answered."""
    reached, outcomes, waiting = defaultdict(set), Counter[str](), set()

    async def request(client: str, path: str) -> None:
        status, head, body = await ask(instance.place.address, path, client)
        if status == 200:
            reached[client].add(body)
        refused = status == 503 and not body.isdigit()
        told = b"Retry-After" in head or b"<html>" in body  # HAProxy's page has no such header
        outcomes["served" if status == 200 else "refused" if refused and told else str(status)] += 1

    for number in range(CLIENTS):
        await request(source(number), "/")
    outcomes.clear()
    start, sent, early = monotonic(), 0, 0.0
    while (elapsed := monotonic() - start) < FLOOD_FOR:
        while sent < elapsed * 10 * CAPACITY:
            task = asyncio.create_task(request(source(random.randrange(CLIENTS)), f"/work/{WORK}"))
            waiting.add(task)
            task.add_done_callback(waiting.discard)
            sent += 1
        if not early and elapsed >= FLOOD_FOR / 3:
            early = usage.megabytes(instance.pid)
        await asyncio.sleep(0.001)
    run.figures |= {
        "served": outcomes["served"] / elapsed / CAPACITY,
        "growth": usage.megabytes(instance.pid) - early,
        "moved": sum(len(each) > 1 for each in reached.values()),
    }
    if unexpected := {k: n for k, n in outcomes.items() if k not in ("served", "refused")}:
        run.faults.append(f"neither served nor plainly refused, by status: {unexpected}")

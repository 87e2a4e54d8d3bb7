"""Restarts in place under load, one of them an upgrade by pip, which no client may notice."""

import asyncio
import json
import shutil
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import uvloop

from bench import environments, usage
from bench.compare import Entry, interleave
from bench.configs import Setup
from bench.events import event_origin
from bench.instance import Instance
from bench.origin import ask, echo_origin, get, http_origin
from bench.report import Report, Run, Table, spread
from bench.rig import Fault, Proxy, Rig
from bench.witnesses import Witnesses
from stickylb.proxy.http.backend import IDLE_FOR
from stickylb.routing.ring import position

RESTARTS, WEBSOCKETS, HOLDS, WORKERS = 20, 2_000, 100_000, 2
NEWCOMERS = 1_000
APART = 1.0  # seconds from the end of one restart to the next
# Seconds between a client's requests. The longest leaves a connection idle through a restart.
PAUSES = 0.02, 0.2, 7.0
RESTART_WITHIN = 120.0  # longer than the balancer itself allows
FINISH_WITHIN = 30.0  # for former workers, once their last client has gone
MEMORY_MAY_GROW = 0.05
HARMS = {
    "failed": "Failed requests",
    "refused": "Refused connections",
    "closed": "Closed WebSockets",
    "cut": "Cut event streams",
    "moved": "Moved holds",
    "died": "Workers that died",
}
USES = {"control": "Control", "workers": "Workers"}


def restarts(rig: Rig) -> Report:
    if not (checkouts := [proxy for proxy in rig.stickylbs if not proxy.release]):
        raise Fault("it needs stickylb or native in --only")
    engines = {proxy.engine: proxy for proxy in reversed(checkouts)}  # the first of each
    report = Report(
        f"{RESTARTS} restarts in place of {WORKERS} workers, one across a `pip install`, with"
        f" {HOLDS:,} holds and {WEBSOCKETS:,} WebSockets."
    )
    for proxy in rig.stickylbs:
        if proxy not in engines.values():
            rig.left_out.append(f"{proxy.name} is left out, as only the checkout is run.")
            continue
        run = _run(rig, proxy)
        report.runs[proxy.name] = [run]
        if run.figures:
            report.tables += _tables(proxy.name, run)
    return report


def _run(rig: Rig, checkout: Proxy) -> Run:
    home, events = rig.directory(), f"127.0.0.1:{rig.free_port()}"
    environments.create(home, "cannot make an environment")
    _install(rig, home, checkout.version)
    proxy = replace(checkout, program=f"{home}/bin/python", release=home)
    with echo_origin(rig) as echoes, http_origin(rig, 5, echoes[0], events) as (spare, *backends):
        setup = Setup(backends, trust_forwarded=True, sticky={"hold": "2h"}, workers=WORKERS)

        def measure(instance: Instance) -> Run:
            return uvloop.run(_measure(instance, home, spare, events))

        runs = interleave(rig, {proxy.name: Entry(proxy, setup, measure)}, rounds=1)
    return runs[proxy.name][0]


def _install(rig: Rig, home: Path, version: str) -> None:
    environments.copy_checkout(source := rig.directory(), version)
    environments.install(home, source, f"cannot install {version}")


async def _measure(instance: Instance, home: Path, spare: str, events: str) -> Run:
    run, clients = Run(), Witnesses(instance)
    clients.homes = await clients.visit(range(HOLDS))
    await asyncio.to_thread(_turn_newcomers_to, spare, instance)
    await _check_holds(clients, spare, range(HOLDS, HOLDS + NEWCOMERS), run)
    run.figures |= await asyncio.to_thread(_at_rest, instance, "before")

    async with event_origin(events), asyncio.TaskGroup() as group:
        group.create_task(clients.keep_listening())
        for method, keep_alive, pause in product(("GET", "POST"), (True, False), PAUSES):
            group.create_task(clients.keep_asking(method, keep_alive, pause))
        try:
            await _restart_under_load(instance, home, clients, group, run)
        except (Fault, OSError) as error:
            run.faults.append(str(error))
        finally:
            clients.leaving.set()

    try:
        await asyncio.to_thread(_await_former_workers, instance)
    except Fault as fault:
        run.faults.append(str(fault))
    await _check_holds(clients, spare, range(HOLDS + NEWCOMERS, HOLDS + 2 * NEWCOMERS), run)
    run.figures |= await asyncio.to_thread(_at_rest, instance, "after")
    _judge(instance, clients, run)
    return run


# The holds.


def _turn_newcomers_to(spare: str, instance: Instance) -> None:
    """A backend joins and the rest are drained, so that any client without a hold goes to it."""
    drained = instance.setup.backends
    instance.reload(replace(instance.setup, backends=[*drained, spare]))
    instance.process.wait_until(instance.has_its_backends, "the further backend to be up")
    for backend in drained:
        path = f"/api/pools/default/backends/{backend}"
        ask(instance.place.admin, "PATCH", path, {"draining": True})


async def _check_holds(clients: Witnesses, spare: str, newcomers: range, run: Run) -> None:
    run.figures["checked"] = len(await clients.visit(range(HOLDS)))
    # An address that hashes like a held one shares its hold, and so is no newcomer.
    held, reached = set(map(position, clients.homes)), await clients.visit(newcomers)
    if {backend for client, backend in reached.items() if position(client) not in held} != {spare}:
        run.faults.append("not every newcomer reached the further backend, so a loss could hide")


# The restarts.


async def _restart_under_load(
    instance: Instance, home: Path, clients: Witnesses, group: asyncio.TaskGroup, run: Run
) -> None:
    version = (await asyncio.to_thread(_status, instance))["version"]
    versions = {version}
    ways: dict[str, Callable[[], object]] = {
        "POST /api/restart": partial(
            ask, instance.place.admin, "POST", "/api/restart", timeout=RESTART_WITHIN
        ),
        "SIGUSR2": partial(instance.process.popen.send_signal, signal.SIGUSR2),
        "stickylb restart": partial(_restart_by_command, instance, home),
    }
    # Half of the WebSockets see every restart. The rest keep each later generation of workers.
    later = WEBSOCKETS // 2 // (RESTARTS - 1)
    for number in range(RESTARTS):
        for _ in range(later if number else WEBSOCKETS - later * (RESTARTS - 1)):
            group.create_task(clients.keep_echoing(tried := asyncio.Event()))
            await tried.wait()
        await asyncio.sleep(APART)
        if number == RESTARTS // 2:
            version = await asyncio.to_thread(_upgrade, instance, home, version)
            versions.add(version)
        way = list(ways)[number % len(ways)]
        seconds = await asyncio.to_thread(_restart, instance, ways[way], version)
        run.series.setdefault(way, []).append(seconds)
    await asyncio.sleep(max(PAUSES))
    former = (await asyncio.to_thread(_status, instance))["former_workers"]
    run.figures["former"] = len(former)
    run.figures["peak_mb"] = usage.megabytes(instance.pid)
    if (carried := sum(worker["tunnels"] for worker in former)) != WEBSOCKETS:
        run.faults.append(f"the status has {carried:,} WebSockets at former workers")
    if (releases := {worker["release"] for worker in former}) != versions:
        run.faults.append(f"the former workers are of {sorted(releases)}, not {sorted(versions)}")


def _upgrade(instance: Instance, home: Path, version: str) -> str:
    """Installs anew, and returns the version.

    The native engine has its version compiled in, and control must match it. So that number
    stays, and a new file takes the program's place, as it would under pip.
    """
    if worker := instance.place.proxy.worker:
        Path(shutil.copy(worker, worker.with_suffix(".new"))).replace(worker)
    else:
        version += "+upgraded"
    _install(instance.rig, home, version)
    return version


def _restart_by_command(instance: Instance, home: Path) -> None:
    # Without -I, the command would be the checkout's, which is in the working directory.
    command = [home / "bin/python", "-I", "-m", "stickylb", "restart"]
    environments.run([*command, "--admin", f"http://{instance.place.admin}"], "stickylb restart")


def _restart(instance: Instance, begin: Callable[[], object], version: str) -> float:
    """Returns the seconds until the status says that it has ended, with other workers serving."""

    def has_ended() -> bool:
        time.sleep(0.02)  # a status costs the core that the restart is working on
        status = _status(instance)
        outcome = status["restart"]["state"]
        return outcome == "failed" or (outcome == "succeeded" and not old & current(status))

    def current(status: dict[str, Any]) -> set[int]:
        former = {worker["pid"] for worker in status["former_workers"]}
        return set(usage.tree(instance.pid)[1:]) - former

    old, began = current(_status(instance)), time.monotonic()
    begin()
    instance.process.wait_until(has_ended, "the restart to replace the workers", RESTART_WITHIN)
    seconds, status = time.monotonic() - began, _status(instance)
    if reason := status["restart"]["reason"]:
        raise Fault(f"a restart failed: {reason}")
    if status["version"] != version:
        raise Fault(f"after a restart the status has version {status['version']}, not {version}")
    return seconds


def _status(instance: Instance) -> dict[str, Any]:
    return json.loads(get(instance.place.admin, "/api/status"))


def _await_former_workers(instance: Instance) -> None:
    def have_ended() -> bool:
        alone = len(usage.tree(instance.pid)) == 1 + WORKERS
        return alone and not _status(instance)["former_workers"]

    instance.process.wait_until(have_ended, "the former workers to end", FINISH_WITHIN)


# What it has cost.


def _at_rest(instance: Instance, when: str) -> dict[str, float]:
    """Waits until the idle backend connections have closed, so that the count can be exact."""
    time.sleep(IDLE_FOR + 2)
    control, *workers = usage.tree(instance.pid)
    figures = {}
    for part, pids in ("control", [control]), ("workers", workers):
        samples = []
        for _ in range(20):
            time.sleep(0.07)
            samples.append(sum(usage.descriptors(pid, descendants=False) for pid in pids))
        # Probes, scrapes and saves each have one open for a moment.
        figures[f"{part}_descriptors_{when}"] = min(samples)
        figures[f"{part}_mb_{when}"] = sum(usage.megabytes(pid, descendants=False) for pid in pids)
    return figures


def _judge(instance: Instance, clients: Witnesses, run: Run) -> None:
    figures = run.figures
    figures |= {kind: clients.done[kind] for kind in ("requests", "echoes", "events")}
    figures |= {harm: clients.harms[harm].total() for harm in HARMS}
    figures["moved"] = len(clients.moved)
    figures["died"] = instance.metric("stickylb_worker_deaths_total")
    figures["longest_request_ms"] = clients.longest_request * 1000
    figures["longest_echo_ms"] = clients.longest_echo * 1000
    for harm, heading in HARMS.items():
        if figures[harm]:
            reasons = "".join(f", {n:,} as {why}" for why, n in clients.harms[harm].most_common(3))
            run.faults.append(f"{heading}: {figures[harm]:,.0f}{reasons}")
    for part, heading in USES.items():
        for use, unit, allowed in ("mb", "MB", MEMORY_MAY_GROW), ("descriptors", "descriptors", 0):
            before, after = (figures[f"{part}_{use}_{when}"] for when in ("before", "after"))
            if after > before * (1 + allowed):
                run.faults.append(f"{heading} went from {before:.4g} to {after:.4g} {unit}")


def _tables(name: str, run: Run) -> list[Table]:
    def rows(headings: dict[str, str]) -> Table:
        known = (figure for figure in headings if figure in run.figures)
        return [[headings[figure], f"{run.figures[figure]:,.0f}"] for figure in known]

    work = {
        "requests": "Steady requests answered",
        "echoes": "Echoes",
        "events": "Events",
        "checked": "Holds checked at the end",
        "longest_request_ms": "The longest request, ms",
        "longest_echo_ms": "The longest echo, ms",
        "former": "Former workers after the last restart",
        "peak_mb": "Memory with them, MB",
    }
    times = [[way, str(len(own)), spread(own, ".2f")] for way, own in run.series.items()]
    uses = [
        [
            heading,
            *(f"{run.figures[f'{part}_mb_{when}']:.1f}" for when in ("before", "after")),
            *(f"{run.figures[f'{part}_descriptors_{when}']:.0f}" for when in ("before", "after")),
        ]
        for part, heading in USES.items()
    ]
    return [
        [[f"Harm on {name}", "Count (target 0)"], *rows(HARMS)],
        [["Figure", "Value"], *rows(work)],
        [["Restart by", "Times", "Seconds"], *times],
        [["At rest", "MB before", "MB after", "Descriptors before", "Descriptors after"], *uses],
    ]

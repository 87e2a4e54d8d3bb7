"""A pool of 1,000 backends: what it costs a worker, and how long a change stalls either process."""

import http.client
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

from bench.abilities import able
from bench.compare import Entry, interleave, throughput, warmed
from bench.configs import Setup
from bench.instance import Instance
from bench.origin import http_origin
from bench.report import Report, Run, Runs, Table, clean, outcome, spread
from bench.rig import Fault, Rig
from bench.scenarios.variants import LOAD, WARM_UP, WORK

STALL_MS = 50
ASKS_EVERY = 0.002
STEADY_FOR = 3.0
CHANGED_WITHIN = 180.0  # at nice 10 beside the load, control has little time to spare
_ACCOUNT = "stickylb_ring_moved_share_total"


def backends(rig: Rig) -> Report:
    entries, pairs = {}, []
    with http_origin(rig, 1001) as (spare, *addresses):
        many = Setup(addresses, trust_forwarded=True)
        few = replace(many, backends=addresses[:4])
        for proxy in able(rig, rig.stickylbs, few):
            base, ours = f"{proxy.name}, 4 backends", f"{proxy.name}, 1,000 backends"
            entries[base] = Entry(proxy, few, _worker_alone)
            entries[ours] = Entry(proxy, many, partial(_then_change_the_ring, spare))
            pairs.append((ours, base, 0.9))
        runs = interleave(rig, entries)
    title = f"1,000 backends against 4: {WORK}."
    report = throughput(rig, title, runs, pairs, by_cpu=True)
    changed = {ours: runs[ours] for ours, _, _ in pairs}
    report.tables.append(_stalls("Longest request, ms", changed, ["Ring changes"]))
    report.notes.append(
        f"The worker has core {rig.proxy_core} to itself, and the CPU and memory are its own."
        f" Control probes and is scraped as ever, on core {rig.spare_core}; if that is the load's,"
        " at nice 10. The ring changes are"
        " one SIGHUP that adds a backend and one that removes it, under load. The steady load"
        " follows them, and lasts as long."
    )
    return report


def _worker_alone(instance: Instance) -> Run:
    instance.move_control(instance.rig.spare_core)
    return warmed(LOAD, WARM_UP)(instance)


def _then_change_the_ring(spare: str, instance: Instance) -> Run:
    def add_and_remove() -> None:
        before = instance.setup
        time.sleep(0.5)
        _change(instance, replace(before, backends=[*before.backends, spare]))
        _change(instance, before)

    run = _worker_alone(instance)
    began = time.monotonic()
    changing = LOAD.during(instance, add_and_remove)
    steady = LOAD(instance, time.monotonic() - began)
    for name, part in ("Ring changes", changing), ("Steady", steady):
        run.figures[name] = part.figures["max_ms"]
        run.faults += [f"{name}: {fault}" for fault in part.faults]
    return run


def _change(instance: Instance, setup: Setup) -> None:
    """Reloads, and waits for control's last step, which is to count the clients that moved."""
    before = instance.metric(_ACCOUNT)
    instance.reload(setup)
    instance.process.wait_until(
        lambda: instance.metric(_ACCOUNT) > before, "the ring to change", CHANGED_WITHIN
    )


# What each reload of `rekey` changes, on top of those before it.
_REKEYS: dict[str, Callable[[Setup], Setup]] = {
    "A backend goes": lambda setup: replace(setup, backends=setup.backends[:-1]),
    "sticky.by": lambda setup: replace(setup, sticky={"by": "header:X-User"}),
    "ring.layout": lambda setup: replace(setup, ring={"layout": "nginx"}),
    "And back": lambda setup: replace(setup, ring=None),
    "ring.vnodes": lambda setup: replace(setup, ring={"vnodes": 2048}),
}


def rekey(rig: Rig) -> Report:
    with http_origin(rig, 1001) as addresses:
        listen = f"127.0.0.1:{rig.free_port()}"
        cluster: dict[str, object] = {"listen": listen, "secret": secrets.token_hex(32)}
        setup = Setup(addresses, cluster=cluster)
        proxies = able(rig, rig.stickylbs, replace(setup, backends=addresses[:4]))
        runs = interleave(rig, {proxy.name: Entry(proxy, setup, _rekeys) for proxy in proxies})
    table = _stalls("Longest /healthz, ms", runs, ["cluster.secret", *_REKEYS])
    note = (
        "Control answers /healthz on the event loop that gossips. It is asked again"
        f" {ASKS_EVERY * 1000:g} ms after each answer, from before a SIGHUP until the change has"
        " been applied and its moves counted. Probes and scrapes go on, and no client sends."
    )
    return Report("How long a reload stalls control, with 1,000 backends.", [table], [note], runs)


def _rekeys(instance: Instance) -> Run:
    def change_the_secret() -> None:
        cluster = {**(instance.setup.cluster or {}), "secret": secrets.token_hex(32)}
        instance.reload(replace(instance.setup, cluster=cluster))
        reloads = partial(instance.metric, "stickylb_reloads_total")
        instance.process.wait_until(reloads, "the reload")

    figures = {"Steady": _longest_answer(instance, partial(time.sleep, STEADY_FOR))}
    figures["cluster.secret"] = _longest_answer(instance, change_the_secret)
    for name, edit in _REKEYS.items():
        figures[name] = _longest_answer(instance, partial(_change, instance, edit(instance.setup)))
    return Run(figures)


def _longest_answer(instance: Instance, action: Callable[[], None]) -> float:
    """The milliseconds that /healthz takes at most, for as long as `action` does."""
    done = threading.Event()
    waits: list[float] = []
    errors: list[Exception] = []

    def keep_asking() -> None:
        try:
            with closing(http.client.HTTPConnection(instance.place.admin, timeout=30)) as admin:
                while not done.wait(ASKS_EVERY):
                    began = time.monotonic()
                    admin.request("GET", "/healthz")
                    admin.getresponse().read()
                    waits.append(time.monotonic() - began)
        except (OSError, http.client.HTTPException) as error:
            errors.append(error)

    thread = threading.Thread(target=keep_asking, daemon=True)
    thread.start()
    try:
        action()
    finally:
        done.set()
    thread.join()
    if errors:
        raise Fault(f"/healthz failed: {errors[0]!r}")
    return max(waits) * 1000


def _stalls(heading: str, runs: Runs, changes: list[str]) -> Table:
    table = [["Proxy", "During", heading, "Target", "Result"]]
    for name, own in runs.items():
        table.append([name, "Steady", spread(clean(own, "Steady"), ".1f"), "", ""])
        for change in changes:
            longest = clean(own, change)
            result = outcome(max(longest, default=0) <= STALL_MS, own)
            target = f"{STALL_MS} or less in every round"
            table.append([name, change, spread(longest, ".1f"), target, result])
    return table

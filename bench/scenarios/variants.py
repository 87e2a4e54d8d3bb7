"""stickylb against itself, with many clients named by a trusted X-Forwarded-For."""

import time
from dataclasses import replace
from functools import partial

from bench.abilities import able
from bench.compare import Entry, interleave, throughput, warmed
from bench.configs import Setup
from bench.instance import Instance
from bench.origin import http_origin
from bench.report import Report, Run, clean, outcome, spread
from bench.rig import Rig
from bench.wrk import Wrk

LOAD = Wrk(clients=20_000)
WORK = f"1 KiB replies to {LOAD.clients:,} clients over 64 connections"
WARM_UP = 3.0  # long enough to meet the clients, and to dial every backend
STALL_MS = 50


def backends(rig: Rig) -> Report:
    entries, pairs = {}, []
    with http_origin(rig, 1001) as (spare, *addresses):
        many = Setup(addresses, trust_forwarded=True)
        quiet = replace(many, probe_interval="1h", scrape_every=3600)
        few = replace(many, backends=addresses[:4])
        for proxy in able(rig, rig.stickylbs, few):
            base, ours = f"{proxy.name}, 4 backends", f"{proxy.name}, 1,000 backends"
            entries[base] = Entry(proxy, few, warmed(LOAD, WARM_UP))
            entries[ours] = Entry(proxy, many, partial(_then_change_the_ring, spare))
            pairs.append((ours, base, 0.9))
            entries[f"{ours}, quiet control"] = Entry(proxy, quiet, entries[ours].measure)
        runs = interleave(rig, entries)
    unjudged = [(f"{ours}, quiet control", base, None) for ours, base, _ in pairs]
    report = throughput(rig, f"1,000 backends against 4: {WORK}.", runs, [*pairs, *unjudged])
    stalls = [["Longest request, ms", "Steady", "Across ring changes", "Target", "Result"]]
    for name, _, judged in [*pairs, *unjudged]:
        steady, changing = clean(runs[name], "max_ms"), clean(runs[name], "change_max_ms")
        result = outcome(max(changing, default=0) <= STALL_MS, runs[name])
        target = f"{STALL_MS} or less in every round"
        verdict = [target, result] if judged else ["", ""]
        stalls.append([name, spread(steady, ".1f"), spread(changing, ".1f"), *verdict])
    report.tables.append(stalls)
    report.notes.append(
        "The control process shares the core, so its 1,000 probes a second and its metrics count."
        " With quiet control there is no probe or scrape during the run, which leaves the requests."
        " The ring changes are one SIGHUP that adds a backend and one that removes it, under load."
    )
    return report


def _then_change_the_ring(spare: str, instance: Instance) -> Run:
    def add_and_remove() -> None:
        before = instance.setup
        time.sleep(0.5)
        grown = replace(before, backends=[*before.backends, spare])
        for setup, change in (grown, "is up"), (before, "removed"):
            instance.reload(setup)
            line = f"backend {change} pool=default backend={spare}"
            instance.process.wait_until(partial(_has_logged, instance, line), "the ring to change")
        time.sleep(0.5)

    steady = warmed(LOAD, WARM_UP)(instance)
    changing = LOAD.during(instance, add_and_remove)
    return Run(
        steady.figures | {"change_max_ms": changing.figures["max_ms"]},
        steady.faults + [f"{fault} across the ring changes" for fault in changing.faults],
    )


def _has_logged(instance: Instance, line: str) -> bool:
    return line in instance.process.log.read_text()


def hold(rig: Rig) -> Report:
    entries, pairs = {}, []
    with http_origin(rig) as addresses:
        plain = Setup(addresses, trust_forwarded=True)
        holding = replace(plain, sticky={"hold": "30m"})
        for proxy in able(rig, rig.stickylbs, holding):
            ours = f"{proxy.name}, hold"
            entries[proxy.name] = Entry(proxy, plain, warmed(LOAD, WARM_UP))
            entries[ours] = Entry(proxy, holding, _holding)
            pairs.append((ours, proxy.name, 0.9))
        runs = interleave(rig, entries)
    return throughput(rig, f"`sticky.hold: 30m` against none: {WORK}.", runs, pairs)


def _holding(instance: Instance) -> Run:
    run = warmed(LOAD, WARM_UP)(instance)
    held = run.figures["sessions_held"] = instance.metric("stickylb_sessions_held")
    if held < LOAD.clients / 2:
        run.faults.append(f"only {held:.0f} sessions were held")
    return run

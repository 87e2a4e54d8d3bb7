"""Latency at a rate that every proxy is offered alike: half of HAProxy's peak."""

import statistics

from bench.compare import COLUMNS, Entry, interleave, warmed
from bench.configs import Setup
from bench.origin import http_origin
from bench.paced import Paced
from bench.report import Report, Verdict, clean, medians, outcome, ratios, spread
from bench.rig import NATIVE, Fault, Proxy, Rig
from bench.wrk import Wrk

PEAK_ROUNDS = 3
LATENCY_COLUMNS = {"p50_ms": ("p50 ms", ".3f"), "p99_ms": ("p99 ms", ".3f")} | {
    figure: COLUMNS[figure]
    for figure in ("cpu_us", "proxy_core_percent", "load_core_percent", "stolen_percent")
}


def latency(rig: Rig) -> Report:
    haproxy = next((proxy for proxy in rig.proxies if proxy.kind == "haproxy"), None)
    if not haproxy:
        return Report("Not run, as it needs HAProxy to set the rate.")
    with http_origin(rig) as backends:
        setup = Setup(backends)
        load = Paced(_peak(rig, haproxy, setup) / 2)
        # Never in turns: an idle proxy's probes and scrapes would be in the others' tails.
        runs = interleave(rig, {p.name: Entry(p, setup, warmed(load)) for p in rig.proxies})
    title = (
        f"{load.rate:,.0f} evenly spaced requests a second for 1 KiB, which is half of HAProxy's"
        " peak. Each is timed from when it was due, so a proxy that cannot keep up shows its queue."
    )
    report = Report(title, [medians(runs, LATENCY_COLUMNS)], runs=runs)
    if NATIVE in runs:
        tails = ratios(runs, NATIVE, haproxy.name, "p99_ms")
        met = bool(tails) and statistics.median(tails) <= 1
        result = outcome(met, runs[NATIVE] + runs[haproxy.name])
        what = f"{NATIVE}, p99 to {haproxy.name}'s"
        report.verdicts.append(Verdict(what, spread(tails, ".2f"), "1.00 or less", result))
    return report


def _peak(rig: Rig, haproxy: Proxy, setup: Setup) -> float:
    entries = {"HAProxy's peak": Entry(haproxy, setup, warmed(Wrk()))}
    (runs,) = interleave(rig, entries, min(rig.rounds, PEAK_ROUNDS)).values()
    if not (rates := clean(runs, "rate")):
        raise Fault(f"HAProxy's peak is not known: {'; '.join(runs[0].faults)}")
    return statistics.median(rates)

"""Interleaved rounds, and the tables that compare their throughput."""

import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

from bench.configs import Setup
from bench.instance import Instance, running
from bench.report import Report, Run, Runs, Verdict, clean, medians, outcome, ratios, spread
from bench.rig import NATIVE, Fault, Proxy, Rig

Load = Callable[[Instance, float], Run]  # for so many seconds
# Our row, the row to compare it with, and the target for the ratio, if any.
Pair = tuple[str, str, float | None]
# The native engine's targets, as multiples of each rival's requests per CPU second.
LEVEL = {"haproxy": 1.0, "nginx": 1.0}
AHEAD = {"haproxy": 1.2, "nginx": 1.05}

COLUMNS = {
    "rate": ("Requests/s", ",.0f"),
    "cpu_us": ("CPU µs/request", ".1f"),
    "p50_ms": ("p50 ms", ".2f"),
    "p99_ms": ("p99 ms", ".1f"),
    "memory_mb": ("Memory MB", ".0f"),
    "proxy_core_percent": ("Proxy core %", ".0f"),
    "load_core_percent": ("Load core %", ".0f"),
    "stolen_percent": ("Stolen %", ".0f"),
}


@dataclass(frozen=True)
class Entry:
    """A row of a scenario's table."""

    proxy: Proxy
    setup: Setup
    measure: Callable[[Instance], Run]


def interleave(rig: Rig, entries: Mapping[str, Entry], rounds: int | None = None) -> Runs:
    """Measures each entry once a round, each round starting one further on.

    Every run has a new process and the core to itself: an idle proxy would still be probing.
    """
    runs: Runs = {name: [] for name in entries}
    for number, name in _turns(list(entries), rounds or rig.rounds):
        entry, run = entries[name], Run()
        try:
            with running(rig, entry.proxy, entry.setup) as instance:
                run = entry.measure(instance)
        except (Fault, OSError) as error:
            run.faults.append(str(error))
        runs[name].append(run)
        _tell(number, name, run)
    return runs


def in_turns(rig: Rig, entries: Mapping[str, Entry], rounds: int | None = None) -> Runs:
    """Like `interleave`, but each entry is started once, and idles while the others have the load.

    The runs of a round are then closer in time, and no time goes on starting and warming up.
    """
    runs: Runs = {name: [] for name in entries}
    with ExitStack() as stack:
        instances = {
            name: stack.enter_context(running(rig, entry.proxy, entry.setup))
            for name, entry in entries.items()
        }
        for number, name in _turns(list(entries), rounds or rig.rounds):
            try:
                run = entries[name].measure(instances[name])
            except (Fault, OSError) as error:
                run = Run(faults=[str(error)])
            runs[name].append(run)
            _tell(number, name, run)
    return runs


def race(rig: Rig, entries: Mapping[str, Entry]) -> Runs:
    """For a measure of throughput that leaves its proxy as it found it."""
    return (in_turns if rig.keep_running else interleave)(rig, entries)


def _turns(names: list[str], rounds: int) -> Iterator[tuple[int, str]]:
    for number in range(rounds):
        for turn in range(len(names)):
            yield number + 1, names[(number + turn) % len(names)]


def _tell(number: int, name: str, run: Run) -> None:
    print(f"  round {number}, {name}", *run.faults, sep=": ", file=sys.stderr)


def warmed(
    load: Load, warm_up: float = 0.5, seconds: float | None = None
) -> Callable[[Instance], Run]:
    def measure(instance: Instance) -> Run:
        faults = []
        if not instance.is_warm:
            faults = [f"{fault} in the warm-up" for fault in load(instance, warm_up).faults]
            instance.is_warm = True
        run = load(instance, seconds or instance.rig.seconds)
        return Run(run.figures, faults + run.faults)

    return measure


def throughput(
    rig: Rig, title: str, runs: Runs, pairs: Iterable[Pair], by_cpu: bool = False
) -> Report:
    """Compares the given pairs, and then the checkout with each release.

    The pairs are judged by their rates or, with `by_cpu`, by their requests per CPU second. The
    native engine's always go by the latter, since it fills the load's core before its own.
    """
    table = [["Of", "To", "Ratio of rates", "Of requests per CPU second", "Target", "Result"]]
    verdicts = []
    for ours, theirs, target in pairs:
        native = ours.startswith(NATIVE)
        table.append(_ratio(runs, ours, theirs, target, by="CPU" if by_cpu or native else "rate"))
        if native and target:
            verdicts.append(Verdict(f"{ours}, to {theirs}", *table[-1][-3:]))
    table += [_ratio(runs, *pair, by="both") for pair in _against_releases(rig, runs)]
    notes = []
    if bound := [name for name in runs if _load_bound(runs[name])]:
        notes.append(
            f"Load-bound: {'; '.join(bound)}. The load core was the busier one and nearly full, so"
            " the rate may understate the proxy; compare CPU per request too."
        )
    for figure, thief in (("others_percent", "Other work"), ("stolen_percent", "The hypervisor")):
        if robbed := [name for name in runs if max(clean(runs[name], figure), default=0) > 10]:
            notes.append(f"{thief} took over 10% of a core in runs of: {'; '.join(robbed)}.")
    return Report(title, [medians(runs, COLUMNS), table], notes, runs, verdicts)


def _against_releases(rig: Rig, runs: Runs) -> Iterator[Pair]:
    """A row's name is its proxy's, and then perhaps a comma and the variant."""
    for release in rig.releases:
        checkout = rig.stickylbs[0]  # the one on the same Python as the releases
        for name in runs:
            proxy, comma, variant = name.partition(",")
            ours = checkout.name + comma + variant
            if proxy == release.name and ours in runs:
                yield ours, name, 1.0


def _ratio(
    runs: Runs, ours: str, theirs: str, target: float | None, by: Literal["rate", "CPU", "both"]
) -> list[str]:
    rates, work = ratios(runs, ours, theirs, "rate"), ratios(runs, theirs, ours, "cpu_us")
    judged = ["", ""]
    if target:
        measures, words = {
            "rate": ([rates], ""),
            "CPU": ([work], " per CPU second"),
            "both": ([rates, work], " in both"),
        }[by]
        met = bool(rates) and min(map(statistics.median, measures)) >= target
        result = outcome(met, runs[ours] + runs[theirs])
        if by != "CPU" and (_load_bound(runs[ours]) or _load_bound(runs[theirs])):
            result += " (load-bound)"
        judged = [f"{target:.2f} or more{words}", result]
    return [ours, theirs, spread(rates, ".2f"), spread(work, ".2f"), *judged]


def against_rivals(
    proxies: list[Proxy],
    targets: dict[str, float],
    from_313: dict[str, float] | None = None,
    native: dict[str, float] = LEVEL,
) -> list[Pair]:
    """Each stickylb with each rival.

    `targets` are the aiohttp engine's, and `from_313` has those on Python 3.13 and later.
    """
    pairs: list[Pair] = []
    for ours in proxies:
        if ours.kind == "stickylb":
            own = from_313 if from_313 and ours.python >= (3, 13) else targets
            own = native if ours.is_native else own
            pairs += [
                (ours.name, rival.name, None if ours.release else own.get(rival.kind))
                for rival in proxies
                if rival.kind != ours.kind
            ]
    return pairs


def _load_bound(runs: list[Run]) -> bool:
    load, proxy = clean(runs, "load_core_percent"), clean(runs, "proxy_core_percent")
    return bool(load) and statistics.median(load) > max(90, statistics.median(proxy) + 3)

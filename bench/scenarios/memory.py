"""Memory that connections hold while nothing moves."""

import statistics
import time
from collections.abc import Callable
from functools import partial

from bench.compare import Entry, interleave
from bench.configs import Setup
from bench.instance import Instance
from bench.origin import echo_origin, http_origin
from bench.report import Report, Run, Runs, Table, Verdict, clean, medians, outcome, spread
from bench.rig import NATIVE, Fault, Rig
from bench.usage import megabytes, resident_megabytes, tree
from bench.websocket import ECHOED, SENT, opened

COLUMNS = {"before_mb": ("Before, MB", ".1f"), "growth_mb": ("Growth, MB", ".1f")}
IDLE_COLUMNS = {"per_1000_mb": ("Per 1,000, MB", ".1f"), "worker_mb": ("Worker at rest, MB", ".1f")}
MOST_IDLE_ROUNDS = 3  # memory hardly differs from one round to the next


def stalled(rig: Rig) -> Report:
    with http_origin(rig) as backends:
        runs = interleave(rig, {p.name: Entry(p, Setup(backends), _stall) for p in rig.proxies})
    table = medians(runs, COLUMNS)
    _judge(table, runs, "growth_mb", lambda _: 40)
    return Report("20 downloads of 1 GiB whose clients stop reading.", [table], runs=runs)


def _stall(instance: Instance) -> Run:
    before = megabytes(instance.pid)
    with opened(instance, 20, b"GET /huge HTTP/1.1\r\nHost: localhost\r\n\r\n", 200) as clients:
        growth = _peak(instance, 1.5) - before
        # Dropping a download would save memory too. Read past what the kernel can have buffered.
        buffer = bytearray(1 << 20)
        for client in clients:
            left = 16 << 20
            while left > 0:
                if not (count := client.recv_into(buffer)):
                    raise Fault("a stalled download was cut off")
                left -= count
    return Run({"before_mb": before, "growth_mb": growth})


def idle(rig: Rig) -> Report:
    with echo_origin(rig) as backends:
        entries = {
            f"{proxy.name}, {count:,} open": Entry(proxy, Setup(backends), partial(_idle, count))
            for count in (4000, 400)
            for proxy in rig.proxies
        }
        runs = interleave(rig, entries, min(rig.rounds, MOST_IDLE_ROUNDS))
    table = medians(runs, COLUMNS | IDLE_COLUMNS)
    _judge(table, runs, "per_1000_mb", _most_per_1000)
    natives = {name: own for name, own in runs.items() if name.startswith(NATIVE)}
    verdicts = [
        _verdict(f"{name}, MB per 1,000", own, "per_1000_mb", _most_per_1000(name))
        for name, own in natives.items()
    ]
    if every := [run for own in natives.values() for run in own]:
        verdicts.append(_verdict(f"{NATIVE}, MB of a worker at rest", every, "worker_mb", 10))
    title = "Idle WebSockets, each of which has echoed one message."
    note = "The target is for each 1,000. A worker at rest is its resident set before they open."
    return Report(title, [table], [note], runs, verdicts)


def _most_per_1000(name: str) -> float:
    return 4 if name.startswith(NATIVE) else 25


def _idle(count: int, instance: Instance) -> Run:
    before = megabytes(instance.pid)
    figures = {"before_mb": before}
    if instance.place.proxy.kind == "stickylb":
        _, worker = tree(instance.pid)
        figures["worker_mb"] = resident_megabytes(worker)
    with opened(instance, count) as clients:

        def echo() -> None:
            for client in clients:
                client.sendall(SENT)
                if client.recv(256) != ECHOED:
                    raise Fault("an idle WebSocket did not echo")

        echo()
        growth = _peak(instance, 0.3) - before
        echo()  # they were all still open
    return Run(figures | {"growth_mb": growth, "per_1000_mb": growth / count * 1000})


def _peak(instance: Instance, seconds: float) -> float:
    samples = []
    for _ in range(round(seconds * 10)):
        time.sleep(0.1)
        samples.append(megabytes(instance.pid))
    return max(samples)


def _judge(table: Table, runs: Runs, figure: str, most: Callable[[str], float]) -> None:
    """Adds the target and the result to stickylb's rows. `most` gives the target of a row."""
    table[0] += ["Target", "Result"]
    for row, (name, own) in zip(table[1:], runs.items(), strict=True):
        verdict = _verdict(name, own, figure, most(name))
        row += [verdict.target, verdict.result] if name.startswith("stickylb") else ["", ""]


def _verdict(what: str, runs: list[Run], figure: str, most: float) -> Verdict:
    values = clean(runs, figure)
    met = bool(values) and statistics.median(values) <= most
    return Verdict(what, spread(values, ".1f"), f"{most:g} or less", outcome(met, runs))

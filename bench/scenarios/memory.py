"""Memory that connections hold while nothing moves."""

import statistics
import time
from collections.abc import Callable
from functools import partial

from bench.compare import Entry, interleave
from bench.configs import Setup
from bench.instance import Instance
from bench.origin import echo_origin, http_origin
from bench.report import Report, Run, Runs, Table, clean, medians, outcome
from bench.rig import Fault, Rig
from bench.usage import megabytes
from bench.websocket import ECHOED, SENT, opened

COLUMNS = {"before_mb": ("Before, MB", ".1f"), "growth_mb": ("Growth, MB", ".1f")}


def stalled(rig: Rig) -> Report:
    with http_origin(rig) as backends:
        runs = interleave(rig, {p.name: Entry(p, Setup(backends), _stall) for p in rig.proxies})
    table = medians(runs, COLUMNS)
    _judge(table, runs, "growth_mb", "under 40", lambda growth: growth < 40)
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
        runs = interleave(rig, entries)
    table = medians(runs, COLUMNS | {"per_1000_mb": ("Per 1,000, MB", ".1f")})
    _judge(table, runs, "per_1000_mb", "25 or less", lambda growth: growth <= 25)
    return Report("Idle WebSockets, each of which has echoed one message.", [table], runs=runs)


def _idle(count: int, instance: Instance) -> Run:
    before = megabytes(instance.pid)
    with opened(instance, count) as clients:

        def echo() -> None:
            for client in clients:
                client.sendall(SENT)
                if client.recv(256) != ECHOED:
                    raise Fault("an idle WebSocket did not echo")

        echo()
        growth = _peak(instance, 0.3) - before
        echo()  # they were all still open
    return Run({"before_mb": before, "growth_mb": growth, "per_1000_mb": growth / count * 1000})


def _peak(instance: Instance, seconds: float) -> float:
    samples = []
    for _ in range(round(seconds * 10)):
        time.sleep(0.1)
        samples.append(megabytes(instance.pid))
    return max(samples)


def _judge(
    table: Table, runs: Runs, figure: str, target: str, met: Callable[[float], bool]
) -> None:
    """Adds the target and the result to stickylb's rows."""
    table[0] += ["Target", "Result"]
    for row, (name, own) in zip(table[1:], runs.items(), strict=True):
        values = clean(own, figure)
        result = outcome(bool(values) and met(statistics.median(values)), own)
        row += [target, result] if name.startswith("stickylb") else ["", ""]

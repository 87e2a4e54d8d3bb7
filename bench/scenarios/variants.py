"""stickylb against itself: what a setting costs."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from bench.abilities import able
from bench.compare import Entry, in_turns, race, throughput, warmed
from bench.configs import Setup
from bench.instance import Instance
from bench.origin import http_origin
from bench.report import Report, Run, Runs
from bench.rig import Proxy, Rig
from bench.wrk import Wrk

LOAD = Wrk(clients=20_000)
WORK = f"1 KiB replies to {LOAD.clients:,} clients over 64 connections"
WARM_UP = 3.0  # long enough to meet the clients, and to dial every backend
HOLD: dict[str, object] = {"hold": "30m"}
TURNS, TURN = 12, 0.6


def hold(rig: Rig) -> Report:
    entries, pairs = {}, []
    with http_origin(rig) as addresses:
        plain = Setup(addresses, trust_forwarded=True)
        holding = replace(plain, sticky=HOLD)
        for proxy in able(rig, rig.stickylbs, holding):
            ours = f"{proxy.name}, hold"
            entries[proxy.name] = Entry(proxy, plain, warmed(LOAD, WARM_UP))
            entries[ours] = Entry(proxy, holding, held(warmed(LOAD, WARM_UP)))
            pairs.append((ours, proxy.name, 0.9))
        runs = race(rig, entries)
    return throughput(rig, f"`sticky.hold: 30m` against none: {WORK}.", runs, pairs)


def guards(rig: Rig) -> Report:
    runs, pairs = defaultdict[str, list[Run]](list), []
    with http_origin(rig, 5) as addresses:
        for workers in 1, 2:
            plain = Setup(
                addresses[:4], trust_forwarded=True, sticky={"hold": "30m"}, workers=workers
            )
            guarded = replace(
                plain,
                backends=addresses,
                backups=addresses[4:],
                max_requests=1000,
                sticky={"hold": "30m", "max_load": 1.25, "slow_start": "1m"},
                limits={"client_connections": 1000, "client_rate": "1000/s"},
            )
            for proxy in able(rig, rig.stickylbs, guarded):
                without = f"{proxy.name}, workers: {workers}"
                pairs.append((f"{without}, guarded", without, 0.9))
                for _ in range(rig.rounds):
                    _in_turns(rig, proxy, {without: plain, f"{without}, guarded": guarded}, runs)
    title = (
        f"Every setting for overload on, and none reached, against `hold` alone: {WORK}. In a round"
        f" both run, and have the load in {TURNS} turns of {TURN} s each."
    )
    return throughput(rig, title, dict(runs), pairs)


def apps(rig: Rig) -> Report:
    runs, pairs = defaultdict[str, list[Run]](list), []
    mount = {"path": "/app", "pool": "default", "strip_prefix": "/app"}
    variants: dict[str, dict[str, object]] = {
        "guarded": {"routes": [{"path": "/admin", "pool": "default", "allow": "192.0.2.1"}]},
        "mounted": {
            "routes": [mount | {"path": "/app/admin", "allow": "192.0.2.1"}, mount],
            "request_id": True,
            "headers": {"request": {"X-Real-IP": {"from": "client"}}},
        },
        "logged": {"log": {"access": True, "format": "json"}},
    }
    with http_origin(rig) as addresses:
        plain = Setup(addresses, trust_forwarded=True)
        for proxy in able(rig, rig.stickylbs, replace(plain, more=variants["mounted"])):
            setups = {f"{proxy.name}, {n}": replace(plain, more=v) for n, v in variants.items()}
            pairs += [(name, proxy.name, None) for name in setups]
            prefixes = {f"{proxy.name}, mounted": "/app"}
            for _ in range(rig.rounds):
                _in_turns(rig, proxy, {proxy.name: plain} | setups, runs, prefixes)
    title = f"Settings that add work to each request, against none: {WORK}, in turns of {TURN} s."
    return throughput(rig, title, dict(runs), pairs)


def _in_turns(
    rig: Rig,
    proxy: Proxy,
    setups: dict[str, Setup],
    runs: Runs,
    prefixes: dict[str, str] | None = None,
) -> None:
    """The difference is smaller than a virtual machine's drift from one process to the next."""
    entries = {}
    for name, setup in setups.items():
        load = replace(LOAD, prefix=(prefixes or {}).get(name, ""))
        # A client's first two requests write its hold.
        entries[name] = Entry(proxy, setup, warmed(load, 3 * WARM_UP, TURN))
    for name, turns in in_turns(rig, entries, TURNS).items():
        runs[name] += turns


def held(measure: Callable[[Instance], Run]) -> Callable[[Instance], Run]:
    """Adds to a measure the check that the clients' sessions really were held."""

    def checked(instance: Instance) -> Run:
        run = measure(instance)
        count = run.figures["sessions_held"] = instance.metric("stickylb_sessions_held")
        if count < LOAD.clients / 2:
            run.faults.append(f"only {count:.0f} sessions were held")
        return run

    return checked


def logged(rig: Rig) -> Report:
    entries, pairs = {}, []
    with http_origin(rig) as addresses:
        plain = Setup(addresses)
        logs = {
            form: replace(plain, more={"log": {"access": True, "format": form}})
            for form in ("text", "json")
        }
        for proxy in able(rig, rig.stickylbs, logs["json"]):
            entries[proxy.name] = Entry(proxy, plain, warmed(Wrk()))
            for form, setup in logs.items():
                ours = f"{proxy.name}, {form} log"
                entries[ours] = Entry(proxy, setup, warmed(_logged_load))
                pairs.append((ours, proxy.name, 0.85 if proxy.is_native else None))
        runs = race(rig, entries)
    title = "The access log, written to a file, against none: 1 KiB replies, 64 connections."
    return throughput(rig, title, runs, pairs)


def _logged_load(instance: Instance, seconds: float) -> Run:
    """A proxy that dropped lines would do less work, and look the faster for it."""
    with instance.process.log.open("rb") as log:
        log.seek(0, os.SEEK_END)
        run, lines = Wrk()(instance, seconds), 0

        def has_every_line() -> bool:
            nonlocal lines
            lines += sum(b"/small" in line for line in log)
            return lines >= run.figures["requests"]

        instance.process.wait_until(has_every_line, "a line in the log for each request", 3)
    return run

"""stickylb against itself, with many clients named by a trusted X-Forwarded-For."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace

from bench.abilities import able
from bench.compare import Entry, interleave, throughput, warmed
from bench.configs import Setup
from bench.instance import Instance, running
from bench.origin import http_origin
from bench.report import Report, Run, Runs
from bench.rig import Proxy, Rig
from bench.wrk import Wrk

LOAD = Wrk(clients=20_000)
WORK = f"1 KiB replies to {LOAD.clients:,} clients over 64 connections"
WARM_UP = 3.0  # long enough to meet the clients, and to dial every backend
TURNS, TURN = 12, 0.6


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
    loads = {name: replace(LOAD, prefix=(prefixes or {}).get(name, "")) for name in setups}
    with ExitStack() as stack:
        instances = {
            name: stack.enter_context(running(rig, proxy, s)) for name, s in setups.items()
        }
        for name, instance in instances.items():
            loads[name](instance, 3 * WARM_UP)  # a client's first two requests write its hold
        for _ in range(TURNS):
            for name, instance in instances.items():
                runs[name].append(loads[name](instance, TURN))


def _holding(instance: Instance) -> Run:
    run = warmed(LOAD, WARM_UP)(instance)
    held = run.figures["sessions_held"] = instance.metric("stickylb_sessions_held")
    if held < LOAD.clients / 2:
        run.faults.append(f"only {held:.0f} sessions were held")
    return run

"""Many clients behind a trusted proxy, beside the other proxies."""

from bench.abilities import able
from bench.compare import Entry, against_rivals, interleave, throughput, warmed
from bench.configs import Setup
from bench.instance import Instance
from bench.origin import http_origin, reached
from bench.report import Report, Run
from bench.rig import Fault, Rig
from bench.scenarios.variants import LOAD, WARM_UP, WORK
from bench.wrk import Wrk

SAMPLE = 200
NEAREST = {
    "traefik": (
        "Traefik hashes only the connection's address. Its nearest equivalent is a router for each"
        " backend, chosen by the last digit of X-Forwarded-For: sticky, but no consistent hash."
    ),
    "caddy": (
        "Caddy hashes the whole of X-Forwarded-For and parses no address from it, because"
        " `client_ip_hash` needs 2.7."
    ),
}


def clients(rig: Rig) -> Report:
    with http_origin(rig) as backends:
        setup = Setup(backends, trust_forwarded=True)
        proxies = able(rig, rig.proxies, setup)
        entries = {proxy.name: Entry(proxy, setup, _checked) for proxy in proxies}
        pairs = against_rivals(proxies, {})
        for proxy in proxies:
            if proxy.kind == "stickylb" and not proxy.release:
                one = f"{proxy.name}, one client"
                entries[one] = Entry(proxy, setup, warmed(Wrk(), WARM_UP))
                pairs.append((proxy.name, one, None))
        runs = interleave(rig, entries)
    title = f"{WORK}, named by a trusted X-Forwarded-For. The one client sends no such header."
    report = throughput(rig, title, runs, pairs)
    report.notes += [NEAREST[proxy.kind] for proxy in proxies if proxy.kind in NEAREST]
    return report


def _checked(instance: Instance) -> Run:
    _check_placement(instance)
    return warmed(LOAD, WARM_UP)(instance)


def _check_placement(instance: Instance) -> None:
    """A proxy that ignored the header would do less work, and look the faster for it."""
    # These are among the clients that wrk.lua names.
    sample = [f"198.18.{n // 256}.{n % 256}" for n in range(LOAD.clients)[::97][:SAMPLE]]
    seen: dict[str, set[str]] = {client: set() for client in sample}
    # The order changes, so that taking the backends in turn cannot pass for stickiness.
    for client in (*sample, *reversed(sample), *sorted(sample)):
        backend, forwarded = reached(instance.place.address, {"X-Forwarded-For": client})
        if forwarded != f"{client}, 127.0.0.1":
            raise Fault(f"for {client}, the backend got X-Forwarded-For: {forwarded}")
        seen[client].add(backend)
    if moved := sum(len(backends) > 1 for backends in seen.values()):
        raise Fault(f"{moved} of {len(sample)} clients met more than one backend")
    if unused := set(instance.setup.backends).difference(*seen.values()):
        raise Fault(f"none of {len(sample)} clients reached {', '.join(sorted(unused))}")

"""Many clients, beside the other proxies."""

from dataclasses import replace

from bench.abilities import able, with_http2
from bench.certificate import write_certificate
from bench.compare import AHEAD, LEVEL, Entry, Load, against_rivals, race, throughput, warmed
from bench.configs import Setup
from bench.h2load import PARAMETER, H2load
from bench.instance import Instance
from bench.origin import http_origin, reached
from bench.report import Report, Run
from bench.rig import Fault, Proxy, Rig
from bench.scenarios.variants import HOLD, LOAD, WARM_UP, WORK, held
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
    title = f"{WORK}, named by a trusted X-Forwarded-For. The one client sends no such header."
    with http_origin(rig) as backends:
        setup = Setup(backends, trust_forwarded=True)
        return _race(rig, title, rig.proxies, setup, LOAD, AHEAD, one_client=True)


def tls_clients(rig: Rig) -> Report:
    title = f"{WORK} with TLS 1.3, named by a trusted X-Forwarded-For."
    with http_origin(rig) as backends:
        setup = Setup(backends, write_certificate(rig.directory()), trust_forwarded=True)
        return _race(rig, title, rig.proxies, setup, LOAD, LEVEL)


def http2_clients(rig: Rig) -> Report:
    title = (
        f"1 KiB replies to {LOAD.clients:,} clients over {H2load.SHAPE}. A query parameter names"
        " the client, since h2load cannot vary a header."
    )
    with http_origin(rig) as backends:
        setup = Setup(backends, write_certificate(rig.directory()), http2=True, by_query=PARAMETER)
        return _race(rig, title, with_http2(rig), setup, H2load(LOAD.clients), LEVEL)


def _race(
    rig: Rig,
    title: str,
    candidates: list[Proxy],
    setup: Setup,
    load: Load,
    native: dict[str, float],
    one_client: bool = False,
) -> Report:
    """The native engine also runs with `hold`, against rivals that still only hash."""

    def measure(instance: Instance) -> Run:
        if not instance.is_warm:
            _check_placement(instance)
        return warmed(load, WARM_UP)(instance)

    proxies = able(rig, candidates, setup)
    entries = {proxy.name: Entry(proxy, setup, measure) for proxy in proxies}
    pairs = against_rivals(proxies, {}, native=native)
    for proxy in proxies:
        if proxy.is_native:
            holding = f"{proxy.name}, hold"
            entries[holding] = Entry(proxy, replace(setup, sticky=HOLD), held(measure))
            pairs += [(holding, rival, aim) for ours, rival, aim in pairs if ours == proxy.name]
        elif one_client and proxy.engine:
            one = f"{proxy.name}, one client"
            entries[one] = Entry(proxy, setup, warmed(Wrk(), WARM_UP))
            pairs.append((proxy.name, one, None))
    report = throughput(rig, title, race(rig, entries), pairs)
    report.notes += [NEAREST[proxy.kind] for proxy in proxies if proxy.kind in NEAREST]
    return report


def _check_placement(instance: Instance) -> None:
    """A proxy that ignored the client's name would do less work, and look the faster for it."""
    # These are among the clients that wrk.lua names.
    sample = [f"198.18.{n // 256}.{n % 256}" for n in range(LOAD.clients)[::97][:SAMPLE]]
    seen: dict[str, set[str]] = {client: set() for client in sample}
    tls, parameter = instance.tls, instance.setup.by_query
    # The order changes, so that taking the backends in turn cannot pass for stickiness.
    for client in (*sample, *reversed(sample), *sorted(sample)):
        headers, query = {"X-Forwarded-For": client}, ""
        if parameter:
            headers, query = {}, f"?{parameter}={client}"
        backend, forwarded = reached(instance.place.address, headers, tls, query)
        if forwarded != ", ".join([*headers.values(), "127.0.0.1"]):
            raise Fault(f"for {client}, the backend got X-Forwarded-For: {forwarded}")
        seen[client].add(backend)
    if moved := sum(len(backends) > 1 for backends in seen.values()):
        raise Fault(f"{moved} of {len(sample)} clients met more than one backend")
    if unused := set(instance.setup.backends).difference(*seen.values()):
        raise Fault(f"none of {len(sample)} clients reached {', '.join(sorted(unused))}")

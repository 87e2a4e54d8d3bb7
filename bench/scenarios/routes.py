"""stickylb with a long table of routes, against none."""

from dataclasses import replace
from functools import partial

from bench.abilities import able
from bench.compare import Entry, Pair, interleave, throughput, warmed
from bench.configs import Setup
from bench.instance import Instance
from bench.origin import http_origin, reached
from bench.report import Report, Run
from bench.rig import Fault, Rig
from bench.wrk import Wrk

COUNT = 5000
POOLS = ("web", "api", "files")
# Both hosts resemble those in the table, so that neither can be dismissed at a glance.
LATE_HOST, UNLISTED_HOST = "www.tenant-late.example.com", "www.tenant-none.example.com"
LATE_ROUTE = {"host": "*.tenant-late.example.com", "path": "/small", "pool": "late"}


def routes(rig: Rig) -> Report:
    entries: dict[str, Entry] = {}
    pairs: list[Pair] = []
    with http_origin(rig, 12) as addresses:
        # The pools that the load could reach by mistake have backends of their own to show it.
        default, late, others = addresses[:4], addresses[4:8], addresses[8:]
        table = [_route(number) for number in range(COUNT - 1)]
        table.insert(-3, LATE_ROUTE)
        plain = Setup(default)
        routed = replace(plain, pools=dict.fromkeys(POOLS, others) | {"late": late}, routes=table)
        cases = {
            "no routes": (plain, UNLISTED_HOST, default),
            "a late route matches": (routed, LATE_HOST, late),
            "no route matches": (routed, UNLISTED_HOST, default),
        }
        # The first release's `check` compares every pair of routes, so it is shown only a few.
        for proxy in able(rig, rig.stickylbs, replace(routed, routes=table[-20:])):
            rows = {
                f"{proxy.name}, {case}": Entry(proxy, setup, partial(_checked, host, expected))
                for case, (setup, host, expected) in cases.items()
            }
            entries |= rows
            base, *ours = rows
            pairs += [(name, base, 0.9) for name in ours]
        runs = interleave(rig, entries)
    title = (
        f"{COUNT:,} routes against none: 1 KiB replies, 64 connections. The routes are exact hosts,"
        f" wildcard hosts and path prefixes over {len(routed.pools)} pools, whose probes count too."
    )
    return throughput(rig, title, runs, pairs)


def _route(number: int) -> dict[str, str]:
    """Of ten routes, four have an exact host, two a wildcard, one a path, and three a mix."""
    site, tenant = f"www.site-{number}.example.com", f"*.tenant-{number}.example.com"
    kinds = [
        *[{"host": site}] * 4,
        *[{"host": tenant}] * 2,
        {"host": site, "path": "/api/v2"},
        {"host": "api.example.com", "path": f"/v1/service-{number}"},
        {"host": tenant, "path": "/small"},
        {"path": f"/apps/app-{number}"},
    ]
    return kinds[number % len(kinds)] | {"pool": POOLS[number % len(POOLS)]}


def _checked(host: str, expected: list[str], instance: Instance) -> Run:
    backend, _ = reached(instance.place.address, {"Host": host})
    if backend not in expected:
        raise Fault(f"a request for {host} reached the wrong pool")
    return warmed(Wrk(host=host))(instance)

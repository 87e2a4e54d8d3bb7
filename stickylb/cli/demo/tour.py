"""The tour. Its figures come from the backends' answers, and a false claim fails it."""

import asyncio
import signal
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from operator import itemgetter
from time import monotonic

import aiohttp
import uvloop

from stickylb.cli.demo import afterwards
from stickylb.cli.demo.clients import Clients, Visit, addresses, can_bind
from stickylb.cli.demo.cluster import (
    BACKENDS,
    BALANCERS,
    FIFTH,
    PATHS,
    PROBE_INTERVAL,
    Cluster,
    Status,
    Stuck,
    kept,
)
from stickylb.cli.demo.report import Report
from stickylb.routing.ring import position

CLIENTS, NEWCOMERS = addresses(1, 500), addresses(2, 500)
DOOMED_BACKEND, DOOMED_BALANCER = "web-2", "lb-3"
# What "about" allows. The standard deviation of a 20% share of 500 clients is 1.8 points.
MARGIN = 0.05

Round = Mapping[str, Sequence[Visit]]


class Tour:
    def __init__(self, cluster: Cluster, clients: Clients, report: Report) -> None:
        self._cluster, self._clients, self._report = cluster, clients, report

    async def _round(self, pool: str = "default", clients: Sequence[str] = CLIENTS) -> Round:
        ports = [self._cluster.ports[name] for name in self._cluster.balancers]
        return await self._clients.round(clients, ports, PATHS[pool])

    def _claim_agreement(self, *rounds: Round) -> None:
        count = len(self._cluster.balancers)
        agreed = sum(all(_one_session(each[c], count) for each in rounds) for c in CLIENTS)
        text = f"{agreed} of {len(CLIENTS)} clients get the same backend from {count} balancers"
        self._report.claim(agreed == len(CLIENTS), text)

    async def start(self) -> tuple[Round, Round]:
        cluster, report = self._cluster, self._report
        report.step("Three balancers in one cluster, in front of four backends")
        cluster.start(*BACKENDS, *BALANCERS)
        report.note("Each is a process. A backend counts each client's visits in its memory.")
        await cluster.until(
            "the cluster to form",
            lambda status: _members(status, "alive") == [*BALANCERS] and _usable(status, BACKENDS),
        )
        report.note("Two pools share the backends: a bare ring, and one with `sticky.hold`.")
        how = "named by X-Forwarded-For" if self._clients.forwarded else "each from its own address"
        report.note(f"{len(CLIENTS)} clients, {how}, change balancer with every request.")
        ring, held = await self._round(), await self._round("held")
        for backend in BACKENDS:
            report.share(backend, len(_clients_of(ring, backend)), len(CLIENTS))
        self._claim_agreement(ring, held)
        return ring, held

    async def add_a_backend(self, ring_before: Round, held_before: Round) -> Round:
        cluster, report, count = self._cluster, self._report, len(CLIENTS)
        report.step(f"Add a fifth backend, telling only {BALANCERS[0]}")
        await cluster.until(
            "the holds to spread", lambda status: status["pools"]["held"]["sessions"] == count
        )
        cluster.start(FIFTH)
        await cluster.add(FIFTH, at=BALANCERS[0])
        await cluster.until(f"{FIFTH} to be up", lambda status: _usable(status, [FIFTH]))
        await cluster.applied(FIFTH)
        ring, held = await self._round(), await self._round("held")
        newcomers = await self._round("held", NEWCOMERS)

        by_modulo = sum(position(client) % 4 != position(client) % 5 for client in CLIENTS)
        by_ring, by_hold = _moved(ring_before, ring), _moved(held_before, held)
        report.note("Clients that lose their session (hash % N is computed for the same clients):")
        report.share("hash % N", by_modulo, count, "red")
        report.share("ring", len(by_ring), count, "yellow")
        report.share("ring with hold", len(by_hold), count, "green")
        report.claim(
            abs(len(by_ring) / count - 1 / 5) < MARGIN and by_ring == _clients_of(ring, FIFTH),
            f"the ring moves about a fifth, and only to {FIFTH}",
        )
        share = len(_clients_of(newcomers, FIFTH)) / len(NEWCOMERS)
        report.claim(
            not by_hold and abs(share - 1 / 5) < MARGIN,
            f"with hold nobody moves, and {FIFTH} gets {share:.1%} of {len(NEWCOMERS)} new clients",
        )
        self._claim_agreement(ring, held)
        return ring

    async def kill_a_backend(self, before: Round) -> Round:
        cluster, clients, report = self._cluster, self._clients, self._report
        report.step(f"kill -9 {DOOMED_BACKEND}, with requests in flight")
        sent, failed = clients.sent, clients.failed
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._round())
            while clients.sent < sent + len(CLIENTS) // 2:
                await asyncio.sleep(0.005)
            cluster.kill(DOOMED_BACKEND)
            killed = monotonic()
            await cluster.until("a verdict", lambda status: _doomed(status)["state"] == "down")
            seconds = monotonic() - killed
        status = await cluster.until(
            "every vote",
            lambda status: [vote["state"] for vote in _doomed(status)["votes"]] == ["down"] * 3,
        )
        report.note(
            f"All three call it down after {seconds:.1f} s, probing every {PROBE_INTERVAL}:"
        )
        for vote in sorted(_doomed(status)["votes"], key=itemgetter("node")):
            report.note(f"  {vote['node']} votes {vote['state']}: {vote['reason']}")
        after = await self._round()

        sent, failed = clients.sent - sent, clients.failed - failed
        report.claim(not failed, f"{failed} of {sent} requests fail")
        moved, own = _moved(before, after), _clients_of(before, DOOMED_BACKEND)
        report.claim(
            moved == own,
            f"{len(moved & own)} of its {len(own)} clients move, and {len(moved - own)} others",
        )
        self._claim_agreement(after)
        return after

    async def kill_a_balancer(self, before: Round) -> None:
        cluster, report = self._cluster, self._report
        report.step(f"kill -9 {DOOMED_BALANCER}")
        cluster.kill(DOOMED_BALANCER)
        killed = monotonic()
        at_once = await self._round()
        await cluster.until(
            f"{DOOMED_BALANCER} to be called dead",
            lambda status: _members(status, "dead") == [DOOMED_BALANCER],
        )
        report.note(f"The other two serve on, and call it dead after {monotonic() - killed:.1f} s.")
        after = await self._round()
        moved = _moved(before, at_once) | _moved(at_once, after)
        report.claim(not moved, f"{len(moved)} clients move, before that or after")
        self._claim_agreement(at_once, after)

    async def take(self) -> None:
        started, clients = monotonic(), self._clients
        ring = await self.add_a_backend(*await self.start())
        await self.kill_a_balancer(await self.kill_a_backend(ring))
        self._report.heading(f"The tour took {monotonic() - started:.0f} s")
        self._report.claim(not clients.failed, f"{clients.failed} of {clients.sent} requests fail")


def _one_session(visits: Sequence[Visit], count: int) -> bool:
    """Whether one backend gave that many answers, and counted them one after the other."""
    return bool(visits) and list(visits) == [
        Visit(visits[0].backend, visits[0].number + i) for i in range(count)
    ]


def _moved(before: Round, after: Round) -> set[str]:
    return {c for c in before if len({visit.backend for visit in (*before[c], *after[c])}) > 1}


def _clients_of(visits: Round, backend: str) -> set[str]:
    return {c for c in visits if any(visit.backend == backend for visit in visits[c])}


def _members(status: Status, state: str) -> list[str]:
    return [member["name"] for member in status["members"] if member["state"] == state]


def _usable(status: Status, names: Sequence[str]) -> bool:
    pools = status["pools"].values()
    usable = Counter(each["name"] for pool in pools for each in pool["backends"] if each["usable"])
    return all(usable[name] == len(PATHS) for name in names)


def _doomed(status: Status) -> Status:
    backends: list[Status] = status["pools"]["default"]["backends"]
    return next(each for each in backends if each["name"] == DOOMED_BACKEND)


async def _main(stay: bool) -> int:
    report, clients = Report(), Clients(forwarded=not can_bind(CLIENTS[0]))
    task, status = asyncio.current_task(), 1
    assert task is not None
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        async with kept() as cluster:
            await Tour(cluster, clients, report).take()
            if stay and not report.broken:
                cluster.start(DOOMED_BACKEND, DOOMED_BALANCER)
                await cluster.until("both to return", lambda s: _usable(s, [DOOMED_BACKEND]))
                afterwards.invite(cluster, report)
                status = 0
                await afterwards.trickle(cluster, clients, CLIENTS)
            status = 1 if report.broken else 0
    except* asyncio.CancelledError:
        pass
    except* (Stuck, aiohttp.ClientError, TimeoutError) as errors:
        error = errors.exceptions[0]
        print(f"the demo cannot go on: {str(error) or 'no answer in time'}", file=sys.stderr)
    return status


def run(once: bool) -> int:
    """The exit status: 0 if the tour ran to its end and every claim held."""
    return uvloop.run(_main(stay=not once and sys.stdout.isatty()))

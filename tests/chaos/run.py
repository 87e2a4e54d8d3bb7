"""One seed from start to end, and the report of it."""

import asyncio
from random import Random
from time import monotonic

import aiohttp

from tests.chaos.checks import AGREE_WITHIN, disagreement
from tests.chaos.client import Client
from tests.chaos.cluster import Cluster
from tests.chaos.history import History, Survey
from tests.chaos.schedule import schedule
from tests.harness.clients import addresses

CLIENTS = 36  # half are there from the start, and the rest arrive among the faults
BUSY, IDLE = 0.4, 4.0  # seconds between a client's requests; one in six is idle
AFTERMATH = 2.0  # that clients go on for, once the balancers agree
MOST_SHOWN = 5


async def run(seed, seconds, directory, network):
    cluster, history = Cluster(directory, network), History()
    try:
        await cluster.start()
        epoch = monotonic()
        await _play(seed, seconds, cluster, history, lambda: monotonic() - epoch)
    finally:
        cluster.close()
    history.deliveries, history.logs = cluster.deliveries(epoch), cluster.logs()
    return history


async def _play(seed, seconds, cluster, history, clock):
    ports = {name: balancer.port for name, balancer in cluster.balancers.items()}
    sources, stop = addresses(CLIENTS), asyncio.Event()
    clients = [Client(a, ports, Random(f"{seed} {a}"), clock, history.requests) for a in sources]

    async def inflict(fault):
        await asyncio.sleep(fault.start - clock())
        async with cluster.turn(fault):
            start = clock()
            try:
                await cluster.suffer(fault)
            finally:
                history.faults.append(fault._replace(start=start, end=clock()))

    async with asyncio.TaskGroup() as tasks:
        for i, client in enumerate(clients):
            arrives = max(0, 2 * i / CLIENTS - 1) * (seconds - 1)
            tasks.create_task(client.run(arrives, BUSY if i % 6 else IDLE, stop))
        await asyncio.gather(*(tasks.create_task(inflict(f)) for f in schedule(seed, seconds)))
        give_up = clock() + AGREE_WITHIN
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(AGREE_WITHIN)) as http:
            while True:
                history.surveys.append(await _survey(http, cluster.balancers, sources, clock))
                if not disagreement(history.surveys[-1]) or clock() > give_up:
                    break
                await asyncio.sleep(0.1)
        await asyncio.sleep(AFTERMATH)
        stop.set()
    for name in ports:
        history.last_round += await asyncio.gather(*(each.ask(name, "count") for each in clients))
    for client in clients:
        client.close()


async def _survey(http, balancers, sources, clock):
    async def ask_all(path):
        async def ask(balancer):
            async with http.get(f"{balancer.admin}/api/{path}", raise_for_status=True) as reply:
                return await reply.json()

        return zip(balancers, await asyncio.gather(*map(ask, balancers.values())), strict=True)

    survey = Survey(0.0, {}, {}, {})
    for name, status in await ask_all("status"):
        survey.digests[name] = status["routing_digest"]
        survey.members[name] = {member["name"]: member["state"] for member in status["members"]}
    for source in () if disagreement(survey) else sources:
        routes = await ask_all(f"route?key={source}")
        survey.routes[source] = {name: route["backend"] for name, route in routes}
    return survey._replace(time=clock())


def failure(seed, seconds, faults, breaches):
    lines = [f"seed {seed} FAILED; again: make chaos ARGS='--seeds {seed} --seconds {seconds:g}'"]
    for title, found in breaches.items():
        lines += [f"  {title} ({len(found)}):", *(f"    {each}" for each in found[:MOST_SHOWN])]
    return "\n".join([*lines, "  timeline:", *(f"  {fault}" for fault in sorted(faults))])

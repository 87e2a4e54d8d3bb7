"""One seed from start to end, and the report of it."""

import asyncio
from itertools import count, cycle
from random import Random
from time import monotonic

import aiohttp

from tests.chaos.checks import AGREE_WITHIN, disagreement
from tests.chaos.client import Client
from tests.chaos.cluster import Cluster
from tests.chaos.history import BALANCERS, BY_ADDRESS, POOLS, Fault, History, Survey
from tests.chaos.moves import SAVED_WITHIN
from tests.chaos.schedule import is_capped, schedule
from tests.harness.clients import addresses

# Of the clients that stay, half are there from the start, and the rest arrive among the faults.
CLIENTS = 36  # in the pool that goes by address
KEYED_CLIENTS = 4  # in each other pool; these and the callers all share one address
CALLERS_APART = 0.1  # seconds; a caller makes three or four requests, and comes back at the end
AT_ONCE = 30  # requests of a last round
BUSY, IDLE = 0.4, 4.0  # seconds between a client's requests; one in six is idle
AFTERMATH = SAVED_WITHIN  # that clients go on for, once the balancers agree
MOST_SHOWN = 5


async def run(seed, seconds, directory, network, engine, overload_only=False):
    history = History(capped=is_capped(seed))
    cluster = Cluster(directory, network, history.capped, engine)
    faults = schedule(seed, seconds, overload_only)
    try:
        await cluster.start()
        epoch = monotonic()
        await _play(seed, seconds, faults, cluster, history, lambda: monotonic() - epoch)
    finally:
        cluster.close()
    history.deliveries, history.logs = cluster.deliveries(epoch), cluster.logs()
    history.deaths, history.files = cluster.deaths(epoch), cluster.files()
    return history


async def _play(seed, seconds, faults, cluster, history, clock):
    ports = {name: balancer.port for name, balancer in cluster.balancers.items()}
    (shared, *sources), numbers = addresses(1 + CLIENTS), count(1)
    calm, stop = asyncio.Event(), asyncio.Event()
    callers = []  # those whose sessions have not ended
    greedy_addresses = iter(addresses(sum(fault.kind == "burst" for fault in faults), block=2))

    def new_client(address, pool):
        name = "" if pool == BY_ADDRESS else f"{pool}-{next(numbers)}"
        rng = Random(f"{seed} {name or address}")
        return Client(address, ports, rng, clock, history.requests, pool, name)

    groups = [[new_client(source, BY_ADDRESS) for source in sources]]
    groups += [[new_client(shared, pool) for _ in range(KEYED_CLIENTS)] for pool in POOLS[1:]]
    clients = [client for group in groups for client in group]

    async def call_in(caller):
        if await caller.call_in():
            callers.append(caller)

    async def send_callers(tasks):
        pools = cycle(POOLS[1:])
        while not calm.is_set():
            tasks.create_task(call_in(new_client(shared, next(pools))))
            await asyncio.sleep(CALLERS_APART)

    async def burst(fault):
        balancer, pool = fault.subjects
        callers.append(greedy := new_client(next(greedy_addresses), pool))
        await greedy.burst(balancer, fault.end - fault.start)

    async def inflict(fault):
        await asyncio.sleep(fault.start - clock())
        async with cluster.turn(fault):
            start = clock()
            try:
                await (burst if fault.kind == "burst" else cluster.suffer)(fault)
            finally:
                history.faults.append(fault._replace(start=start, end=clock()))

    async with asyncio.TaskGroup() as tasks:
        for group in groups:
            for i, client in enumerate(group):
                arrives = max(0, 2 * i / len(group) - 1) * (seconds - 1)
                tasks.create_task(client.run(arrives, BUSY if i % 6 else IDLE, stop))
        tasks.create_task(send_callers(tasks))
        await asyncio.gather(*(tasks.create_task(inflict(f)) for f in faults))
        give_up = clock() + AGREE_WITHIN
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(AGREE_WITHIN)) as http:
            while True:
                history.surveys.append(await _survey(http, cluster.balancers, clients, clock))
                if not disagreement(history.surveys[-1]) or clock() > give_up:
                    break
                await asyncio.sleep(0.1)
        calm.set()
        await asyncio.sleep(AFTERMATH)
        stop.set()
    history.last_round += await _ask_everywhere(clients + callers)
    history.leftovers = await _leftovers(cluster.balancers, clock)
    start = clock()
    await cluster.black_out()
    history.blackout = Fault(start, clock(), "kill every balancer", ())
    history.last_round += await _ask_everywhere(clients + callers)


async def _ask_everywhere(clients):
    turn = asyncio.Semaphore(AT_ONCE)

    async def ask(client):
        async with turn:
            requests = [await client.ask(balancer, "count") for balancer in BALANCERS]
            client.close()
            return requests

    return [each for requests in await asyncio.gather(*map(ask, clients)) for each in requests]


async def _leftovers(balancers, clock):
    """The requests that balancers still count, now that there are none."""
    give_up = clock() + AGREE_WITHIN
    while True:
        found = [
            f"{name} has {each[field]} {field} for {each.get('name', 'all')} in the pool {pool}"
            for name, balancer in balancers.items()
            for pool, entry in (await balancer.status())["pools"].items()
            for each, field in [(entry, "queued"), *((b, "in_flight") for b in entry["backends"])]
            if each[field]
        ]
        if not found or clock() > give_up:
            return found
        await asyncio.sleep(0.1)


async def _survey(http, balancers, clients, clock):
    async def ask_all(path):
        async def ask(balancer):
            async with http.get(f"{balancer.admin}/api/{path}", raise_for_status=True) as reply:
                return await reply.json()

        return zip(balancers, await asyncio.gather(*map(ask, balancers.values())), strict=True)

    survey = Survey(0.0, {}, {}, {})
    for name, status in await ask_all("status"):
        survey.digests[name] = status["routing_digest"]
        survey.members[name] = {member["name"]: member["state"] for member in status["members"]}

    async def look_up(client):
        if key := client.address if client.pool == BY_ADDRESS else client.key:
            routes = await ask_all(f"route?pool={client.pool}&key={key}")
            survey.routes[key] = {name: route["backend"] for name, route in routes}

    if not disagreement(survey):  # one after another, they would take seconds on a busy machine
        await asyncio.gather(*map(look_up, clients))
    return survey._replace(time=clock())


def failure(seed, seconds, engine, faults, breaches, overload_only=False):
    again = f"--seeds {seed} --seconds {seconds:g} --engine {engine}"
    again += " --overload-only" * overload_only
    lines = [f"seed {seed} FAILED; again: make chaos ARGS='{again}'"]
    for title, found in breaches.items():
        lines += [f"  {title} ({len(found)}):", *(f"    {each}" for each in found[:MOST_SHOWN])]
    return "\n".join([*lines, "  timeline:", *(f"  {fault}" for fault in sorted(faults))])

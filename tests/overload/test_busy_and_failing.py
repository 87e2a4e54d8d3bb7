"""Busy is not dead, and Failing is not up."""

import asyncio
import signal
from contextlib import suppress

import aiohttp
import pytest

from tests.harness.balancers import agreed, all_hold, command
from tests.harness.clients import addresses, fetch, placement
from tests.harness.engines import each_engine, each_mix
from tests.harness.waiting import until

HEALTH = {"path": "/healthz", "interval": "200ms", "timeout": "1s"}


def on(backend, placed):
    return [client for client, name in placed.items() if name == backend]


async def until_avoided(balancers, name, cause, **fields):
    avoided = cause and {"cause": cause, "percent": 5 if cause == "failing" else 0}
    for lb in balancers:
        await lb.until_backend(name, avoided=avoided, **fields)


async def test_one_clients_burst_moves_no_bystander(rig):
    apps = await rig.strained("ABC", threads=4)
    lb = await rig.balancer(apps, sticky={"hold": "10m"}, health={"path": "/healthz"})
    placed = await placement(lb.url, addresses(45))
    greedy = on("A", placed)[0]
    burst = asyncio.gather(*(fetch(f"{lb.url}/work?seconds=2", greedy) for _ in range(50)))
    await until_avoided([lb], "A", "busy", state="up", conditions=["busy"])
    assert "A" not in (await placement(lb.url, addresses(30, block=2))).values()
    while not burst.done():
        assert await placement(lb.url, list(placed)) == placed
    assert {(each.status, each.backend) for each in await burst} == {(200, "A")}
    await until_avoided([lb], "A", None, conditions=[])
    assert await placement(lb.url, list(placed)) == placed
    assert await lb.metric("sessions_moved_total") == 0
    assert not lb.logged("backend is down")


@each_mix
async def test_a_backend_is_busy_though_no_observer_carries_its_requests(rig):
    apps = await rig.strained("AB", threads=1)
    health = HEALTH | {"observers": 1}
    balancers = await rig.cluster(3, apps, sticky={"hold": "10m"}, health=health)
    (vote,) = (await balancers[0].until_backend("A", state="up"))["votes"]
    carrier = next(lb for lb in balancers if lb.config["cluster"]["node"] != vote["node"])
    greedy = on("A", await placement(carrier.url, addresses(20)))[0]
    url = f"{carrier.url}/work?seconds=0.5"
    burst = [asyncio.create_task(fetch(url, greedy)) for _ in range(80)]
    await until_avoided(balancers, "A", "busy", state="up", released=False)
    for block, lb in enumerate(balancers, 2):
        assert set((await placement(lb.url, addresses(10, block))).values()) == {"B"}
    for request in burst:
        request.cancel()
    await until_avoided(balancers, "A", None, state="up")


async def test_a_burst_in_one_pool_moves_no_session_of_another_at_the_same_server(rig):
    apps = await rig.strained("AB", threads=1)
    lb = await rig.balancer(
        apps,
        pools={"quiet": {"backends": [app.entry() for app in apps]}},
        routes=[{"path": "/quiet", "pool": "quiet"}],
        sticky={"hold": "10m", "grace": "1s"},
        health=HEALTH,
    )
    greedy = on("A", await placement(lb.url, addresses(20)))[0]
    burst = asyncio.gather(*(fetch(f"{lb.url}/work?seconds=0.3", greedy) for _ in range(40)))
    await lb.until_backend("A", "quiet", conditions=["busy"], released=False)
    await burst


async def test_a_backend_whose_every_slot_has_a_long_request_is_busy(rig):
    a, b = await rig.strained("AB", threads=2)
    entries = [app.entry(max_requests=2) for app in (a, b)]
    lb = await rig.balancer(entries, sticky={"hold": "10m", "grace": "1s"}, health=HEALTH)
    placed = await placement(lb.url, addresses(20))
    long = asyncio.gather(*(fetch(f"{lb.url}/work?seconds=12", c) for c in on("A", placed)[:2]))
    await until_avoided([lb], "A", "busy")
    assert {(each.status, each.backend) for each in await long} == {(200, "A")}
    assert await placement(lb.url, list(placed)) == placed


async def test_a_frozen_backend_is_down_though_its_slots_are_taken(rig):
    a, b = await rig.apps("AB", process=True)
    entries = [app.entry(max_requests=1) for app in (a, b)]
    lb = await rig.balancer(entries, sticky={"hold": "10m", "grace": "1s"}, health=HEALTH)
    clients = on("A", await placement(lb.url, addresses(20)))
    a.process.send_signal(signal.SIGSTOP)
    assert set((await placement(lb.url, clients)).values()) == {"B"}


async def test_on_a_bare_ring_a_busy_backend_keeps_every_client(rig):
    apps = await rig.strained("AB", threads=1)
    lb = await rig.balancer(apps, health=HEALTH)
    client = on("A", await placement(lb.url, addresses(20)))[0]
    burst = asyncio.gather(*(fetch(f"{lb.url}/work?seconds=0.3", client) for _ in range(40)))
    await lb.until_backend("A", state="up", conditions=["busy"], avoided=None)
    assert (await fetch(lb.url, client)).backend == "A"
    assert {each.backend for each in await burst} == {"A"}


@each_engine
async def test_a_backend_that_hangs_takes_neither_every_connection_nor_a_hold(rig):
    hanging, sound, other = await rig.strained("ABO")
    lb = await rig.balancer(
        [hanging, sound],
        pools={"other": {"backends": [other.entry()]}},
        routes=[{"path": "/other", "pool": "other"}],
        sticky={"hold": "10m"},
        health={"path": "/healthz"},
        limits={"connections": 60},
    )
    hanging.fault = "hang"
    requests = []
    for client in addresses(200):
        requests.append(asyncio.create_task(fetch(lb.url, client)))
        await asyncio.wait(requests[-1:], timeout=0.05)
    assert (await fetch(f"{lb.url}/other")).backend == "O"
    replies = [each.result() for each in requests if each.done()]
    refused = {(r.status, r.headers["Retry-After"], r.body) for r in replies if r.backend != "B"}
    assert refused == {(503, "1", b"too many requests are waiting for the backend\n")}
    assert await lb.metric("requests_refused_total", reason="connections") == 0
    backends = await lb.backends()
    assert backends["A"]["in_flight"] >= 30
    assert backends["A"]["sessions"] == 0 < backends["B"]["sessions"]
    for request in requests:
        request.cancel()


async def ask_until(condition, url, clients):
    """With POST, which is sent to no other backend."""

    async def asked():
        with suppress(aiohttp.ClientError):
            await asyncio.gather(*(fetch(url, client, "POST") for client in clients))
        return await condition()

    await until(asked, every=0.1)


@pytest.mark.parametrize("fault", ["hang", "reset"])
async def test_a_failing_backends_sessions_move_after_grace_and_a_trickle_finds_it_well(rig, fault):
    a, b = await rig.strained("AB")
    settings = {"sticky": {"hold": "10m", "grace": "2s"}, "timeouts": {"response": "1s"}}
    balancers = await rig.cluster(3, [a, b], health=HEALTH, **settings)
    first, second, third = balancers
    victims = on("A", await placement(first.url, addresses(30)))
    await all_hold(balancers, 30)
    a.fault = fault

    async def is_released():
        return (await first.backends())["A"]["released"]

    await ask_until(is_released, second.url, victims)
    await until_avoided(balancers, "A", "failing", state="up", released=True)
    await third.until_logged("backend is failing", backend="A")
    route = await command("route", victims[0], "--admin", third.admin)
    assert "is failing" in route.out
    replies = await asyncio.gather(*(fetch(third.url, client, "POST") for client in victims))
    assert [each.backend for each in replies].count("B") > len(victims) / 2

    a.fault = None
    for trial in addresses(1000, block=2):
        if (await fetch(third.url, trial)).backend == "A":
            break
    await until_avoided(balancers, "A", None, released=False)
    await agreed(balancers)
    assert (
        "a hold keeps this session on A"
        in (await third.api("GET", f"/route?key={trial}"))["reason"]
    )


@each_engine
async def test_neither_one_client_nor_a_5xx_makes_a_backend_failing(rig):
    a, b = await rig.strained("AB")
    lb = await rig.balancer([a, b], sticky={"hold": "10m"}, health=HEALTH)
    clients = on("A", await placement(lb.url, addresses(30)))

    def for_a_while():
        probes = a.probes

        async def has_been_probed_often():
            return a.probes >= probes + 15

        return has_been_probed_often

    await ask_until(for_a_while(), f"{lb.url}/reply?status=500", clients)
    a.fault = "reset"
    await ask_until(for_a_while(), lb.url, clients[:1])
    assert not lb.logged("backend is failing")


async def test_no_more_than_half_of_a_pool_is_closed(rig):
    apps = await rig.strained("ABCD")
    lb = await rig.balancer(apps, sticky={"hold": "10m"}, health=HEALTH)
    clients = list(await placement(lb.url, addresses(60)))
    for app in apps:
        app.fault = "reset"

    async def all_fail():
        return all(each["conditions"] == ["failing"] for each in (await lb.backends()).values())

    await ask_until(all_fail, lb.url, clients)
    assert await lb.metric("backend_condition", condition="failing") == 4

    async def half_are_closed():
        return sum(bool(each["avoided"]) for each in (await lb.backends()).values()) == 2

    await until(half_are_closed)

"""Held sessions, across real workers and balancers."""

import asyncio

from stickylb import Ring
from tests.harness.balancers import QUICK_HEALTH, agreed, all_hold
from tests.harness.clients import addresses, fetch, placement, websocket
from tests.harness.engines import each_engine, mixed
from tests.harness.load import Load
from tests.harness.waiting import until


async def all_see(balancers, name, **fields):
    for balancer in balancers:
        await balancer.until_backend(name, **fields)


def owned_by(name, ring, block):
    return next(client for client in addresses(100, block) if ring.owner(client) == name)


@mixed
async def test_nothing_but_its_own_backends_death_moves_a_session(rig):
    a, b, c, d, e = await rig.apps("ABCDE")
    sticky = {"hold": "10m", "grace": "500ms"}
    one, two, three = cluster = await rig.cluster(
        3, [a, b, c, d], sticky=sticky, health=QUICK_HEALTH
    )
    urls, clients, five = [each.url for each in cluster], addresses(30), Ring(list("ABCDE"))

    async with Load(urls, clients, pause=0.1) as load:
        await all_hold(cluster, 30)

        await one.change("PUT", "E", {"address": e.address})
        await all_see(cluster, "E", usable=True)
        newcomers = addresses(50, block=2)
        assert await placement(two.url, newcomers) == {x: five.owner(x) for x in newcomers}
        await load.rounds()

        await two.change("PATCH", "B", {"weight": 5})
        await load.rounds()
        await three.change("PATCH", "C", {"draining": True})
        assert "C" not in (await placement(one.url, addresses(30, block=3))).values()
        for turn in range(20):
            await cluster[turn % 3].reload()
        await load.rounds()

        load.urls = urls[:2]
        await load.rounds(2)
        three.kill()
        await three.start()
        assert (await three.status())["pools"]["default"]["sessions"] == 110
        load.urls = urls
        await load.rounds()
        assert load.moved() == {}

        await agreed(cluster)
        await a.stop()
        await all_see(cluster, "A", state="down", sessions=0)
        await load.rounds()
        await a.start()
        await all_see(cluster, "A", usable=True)
        await load.rounds()

    assert load.failures == []
    on_a = {client for client, journey in load.journeys().items() if journey[0] == "A"}
    assert load.moved().keys() == on_a != set()
    assert all(len(journey) == 2 for journey in load.moved().values())
    moved = [await each.metric("sessions_moved_total", cause="down") for each in cluster]
    assert len(on_a) <= sum(moved) <= 3 * len(on_a)
    assert await one.metric("ring_moved_share_total", cause="join") > 0.15

    racer = addresses(1, block=4)[0]
    replies = await asyncio.gather(*(fetch(urls[i % 2], racer) for i in range(50)))
    assert len({reply.backend for reply in replies}) == 1


@each_engine
async def test_within_grace_a_session_returns_to_its_backend_unless_it_opened_a_tunnel(rig):
    a, b = await rig.apps("AB")
    sticky, ring = {"hold": "10m", "grace": "10m"}, Ring(["A", "B"])
    balancer = await rig.balancer([a, b], sticky=sticky, health=QUICK_HEALTH, workers=2)
    plain, talker = owned_by("A", ring, block=1), owned_by("A", ring, block=2)
    await placement(balancer.url, [plain, talker])
    await all_hold([balancer], 2)

    a.healthy = False
    await balancer.until_backend("A", state="down")
    assert (await fetch(balancer.url, plain)).backend == "A"  # it may be merely busy

    await a.stop()
    assert (await fetch(balancer.url, plain)).backend == "B"
    async with websocket(f"{balancer.url}/ws", talker):
        await balancer.until_backend("B", sessions=1)
        a.healthy = True
        await a.start()
        await balancer.until_backend("A", state="up")
        assert await placement(balancer.url, [plain, talker]) == {plain: "A", talker: "B"}
    route = await balancer.api("GET", f"/route?key={talker}")
    assert (route["backend"], route["preference"]) == ("B", ["A", "B"])
    assert route["reason"].startswith("a hold keeps this session on B")
    await balancer.until_metric("sessions_moved_total", 1, cause="failover")


async def test_a_drained_backends_count_reaches_zero_but_a_tunnel_is_activity(rig):
    ring = Ring(["A", "B"])
    balancer = await rig.balancer(await rig.apps("AB"))
    quiet, talker = owned_by("A", ring, block=1), owned_by("A", ring, block=2)

    async with websocket(f"{balancer.url}/ws", talker):
        await balancer.reload(sticky={"hold": "2s"})  # even one that is older than `hold`
        await balancer.until_backend("A", sessions=1)
        await fetch(balancer.url, quiet)
        await balancer.until_backend("A", sessions=2)
        await balancer.change("PATCH", "A", {"draining": True})
        await balancer.until_backend("A", sessions=1)  # the later of the two holds has ended
        assert await placement(balancer.url, [quiet, talker]) == {quiet: "B", talker: "A"}
    await balancer.until_backend("A", sessions=0, tunnels=0)
    assert await balancer.metric("sessions_moved_total") == 0


@each_engine
async def test_a_full_table_serves_everyone_and_a_restart_keeps_every_hold(rig):
    a, b, c = await rig.apps("ABC")
    balancer = await rig.balancer([a, b], sticky={"hold": "10m", "capacity": 20})
    held, others, three = addresses(20), addresses(30, block=2), Ring(list("ABC"))
    before = await placement(balancer.url, held)
    await all_hold([balancer], 20)
    await placement(balancer.url, others)
    await until(lambda: balancer.metric("sessions_refused_total"))

    assert await balancer.stop() == 0
    balancer.config["backends"].append(c.entry())
    await balancer.start()

    assert await placement(balancer.url, held) == before
    assert await placement(balancer.url, others) == {x: three.owner(x) for x in others}
    await balancer.until_metric("sessions_held", 20)
    (saved,) = (balancer.directory / "state").glob("*/holds.bin")
    assert b"127." not in saved.read_bytes()


@each_engine
async def test_a_backend_that_leaves_the_file_keeps_its_sessions_but_a_removed_one_does_not(rig):
    a, b, c = await rig.apps("ABC")
    balancer, clients = await rig.balancer([a, b, c], sticky={"hold": "10m"}), addresses(30)
    before = await placement(balancer.url, clients)
    await all_hold([balancer], 30)

    await balancer.reload(backends=[a.entry(), b.entry()])
    assert (await balancer.backends())["C"]["leaving"]
    assert await placement(balancer.url, clients) == before
    assert await balancer.stop() == 0
    await balancer.start()
    assert await placement(balancer.url, clients) == before
    assert "C" not in (await placement(balancer.url, addresses(20, block=2))).values()

    await balancer.change("DELETE", "C")
    after = await placement(balancer.url, clients)
    moved = {client for client in clients if after[client] != before[client]}
    assert moved == {client for client in clients if before[client] == "C"} != set()

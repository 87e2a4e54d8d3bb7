"""A restart in place, as the other balancers see it."""

import asyncio

from tests.harness import releases
from tests.harness.balancers import QUICK_HEALTH, agreed, all_hold
from tests.harness.clients import addresses, placement, websocket
from tests.harness.engines import each_engine, mixed
from tests.harness.load import Load
from tests.harness.members import members, until_called
from tests.harness.waiting import until
from tests.sessions.test_learning import MCP, Users


async def test_peers_see_no_death_even_one_of_the_first_release(rig, first_release):
    a, b, c = await rig.apps("ABC")
    one, two, old = cluster = rig.prepare_cluster(
        3, [a, b], sticky={"hold": "10m"}, health=QUICK_HEALTH
    )
    old.release = first_release
    await asyncio.gather(*(each.start() for each in cluster))
    await agreed(cluster)
    homes = await placement(one.url, addresses(30))
    await all_hold(cluster, 30)
    await two.change("PUT", "C", {"address": c.address})
    await agreed(cluster)

    async with Load([each.url for each in cluster], homes, pause=0.2) as load:
        await one.restart()
        await two.restart()
        await load.rounds()
    await agreed(cluster)
    assert (load.failures, load.journeys()) == ([], homes)
    for each in cluster:
        assert not each.logged("dead") + each.logged("left") + each.logged("backend is down")
    await placement(one.url, addresses(10, 2))
    await placement(old.url, addresses(10, 3))
    await all_hold(cluster, 50)


@mixed
async def test_keys_that_are_issued_during_a_restart_work_at_every_balancer(rig):
    cluster = await rig.cluster(2, await rig.apps("ABC"), sticky=MCP)
    users = Users([each.url for each in cluster])
    for balancer in cluster:
        restart = asyncio.create_task(balancer.restart())
        while not restart.done():
            await users.arrive(5)
        await restart
    await users.come_back()
    assert users.lost == []
    await all_hold(cluster, len(users.keys))


async def test_with_another_name_it_leaves_the_cluster_and_joins_again(rig):
    one, two = await rig.cluster(2, await rig.apps("AB"), sticky={"hold": "10m"})
    async with Load([one.url, two.url], addresses(10)) as load:
        await one.restart(cluster=one.config["cluster"] | {"node": "renamed"})
        await until_called("alive", [one], by=[two])
        await load.rounds()
    assert await members(two) == {"lb-1": "left", "lb-2": "alive", "renamed": "alive"}
    assert (load.failures, load.moved()) == ([], {})
    await placement(one.url, addresses(5, 2))
    await all_hold([one, two], 15)


async def test_keys_are_learned_through_a_restart_that_interrupts_a_ring(rig, installed, tmp_path):
    gate, reached = releases.gate_rings(installed, tmp_path)
    a, b, c = await rig.apps("ABC")
    balancer = rig.prepare([a, b], sticky=MCP)
    balancer.release = installed
    await balancer.start()
    gate.touch()
    await balancer.change("PUT", "C", {"address": c.address})
    reached.unlink()
    restart = asyncio.create_task(balancer.restart())
    await until(reached.exists)
    users = Users([balancer.url])
    await users.arrive(20)
    gate.unlink()
    await restart
    await users.come_back()
    assert users.lost == []


@each_engine
async def test_a_new_name_and_a_new_capacity_keep_former_tunnels_counted(rig):
    one, _ = await rig.cluster(2, await rig.apps("A"), sticky={"hold": "10m"})
    async with websocket(f"{one.url}/ws"):
        renamed = one.config["cluster"] | {"node": "renamed"}
        await one.restart(cluster=renamed, sticky={"hold": "10m", "capacity": 5000})
        assert (await one.change("PATCH", "A", {"draining": True}))["tunnels"] == 1


async def test_a_former_name_brings_back_none_of_its_overrides(rig):
    (balancer,) = await rig.cluster(1, await rig.apps("AB"))
    await balancer.change("PATCH", "B", {"weight": 2})
    (directory,) = (each.parent for each in balancer.directory.rglob("overrides.json"))
    stale = directory.with_name(directory.name.replace("lb-1", "renamed"))
    stale.mkdir()
    saved = (directory / "overrides.json").read_text()
    (stale / "overrides.json").write_text(saved.replace('"B"', '"A"'))
    await balancer.restart(cluster=balancer.config["cluster"] | {"node": "renamed"})
    backends = await balancer.backends()
    assert [backends[name]["weight"] for name in "AB"] == [1, 2]
    await balancer.until_logged("older state is set aside")

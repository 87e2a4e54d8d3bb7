"""A restart in place, as the other balancers see it."""

import asyncio

from tests.harness.balancers import QUICK_HEALTH, agreed, all_hold
from tests.harness.clients import addresses, placement
from tests.harness.load import Load
from tests.harness.members import members, until_called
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

"""Real packet drops between balancers."""

import asyncio

from tests.harness.balancers import QUICK_HEALTH, agreed
from tests.harness.clients import addresses, placement
from tests.harness.members import until_called, until_everywhere
from tests.harness.waiting import until


async def until_held(balancer, count):
    async def held():
        return (await balancer.status())["pools"]["default"]["sessions"] == count

    await until(held)


async def test_a_cut_link_and_then_a_partition_that_heals(network, rig):
    apps = await rig.apps("ABC")
    balancers = rig.prepare_cluster(3, apps, health=QUICK_HEALTH, sticky={"hold": "10m"})
    left, middle, right = await asyncio.gather(*map(network.start, balancers))
    await agreed(balancers)
    await apps[2].stop()
    await until_everywhere(balancers, "C", state="down")

    # Holds go round a cut link, in both directions.
    network.partition([left], [right])
    homes = await placement(left.url, addresses(20, block=1))
    homes |= await placement(right.url, addresses(20, block=2))
    for balancer in balancers:
        await until_held(balancer, 40)
        assert not balancer.logged("member is dead")

    network.partition([left], [middle])
    await until_called("dead", [left], by=[middle, right])
    await until_called("dead", [middle, right], by=[left])
    homes |= await placement(left.url, addresses(20, block=3))
    homes |= await placement(right.url, addresses(20, block=4))

    network.heal()
    await agreed(balancers)
    await until_everywhere(balancers, "C", reason="by 3 of 3 observers: connection refused")
    for balancer in balancers:
        await until_held(balancer, 80)
        since_it_died = balancer.log_text().partition('"backend is down"')[2]
        assert '"backend is up"' not in since_it_died
        assert '"backend is down"' not in since_it_died

    # Only their holds can keep the clients of C where they are.
    await apps[2].start()
    await until_everywhere(balancers, "C", state="up")
    for balancer in balancers:
        assert await placement(balancer.url, list(homes)) == homes

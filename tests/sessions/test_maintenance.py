"""Held sessions outlast a maintenance, however long it is."""

import asyncio

from stickylb import Ring
from tests.cli.running import at
from tests.harness.balancers import QUICK_HEALTH, all_hold
from tests.harness.clients import addresses, fetch, placement
from tests.harness.engines import each_engine
from tests.harness.waiting import until

pytestmark = each_engine


async def test_holds_are_kept_until_the_maintenance_ends_and_then_expire_again(rig):
    a, b, c = await rig.apps("ABC")
    settings = {
        "sticky": {"hold": "4s"},
        "health": QUICK_HEALTH,
        # Its holds show when those of the default pool would have expired.
        "pools": {"clock": {"backends": [a.entry()], "maintenance": False}},
        "routes": [{"path": "/clock", "pool": "clock"}],
    }
    one, two = cluster = await rig.cluster(2, [a, b], **settings)
    homes = await placement(one.url, addresses(30))
    await all_hold(cluster, 30)
    await asyncio.gather(*(each.reload(maintenance=True) for each in cluster))
    assert (await fetch(two.url, addresses(1, 2)[0])).status == 503
    assert "in maintenance" in (await at(one, "status")).out
    await one.change("PUT", "C", {"address": c.address})
    assert homes != {client: Ring(list("ABC")).owner(client) for client in homes}

    async def clock_holds(count):
        return (await one.status())["pools"]["clock"]["sessions"] == count

    assert (await fetch(f"{one.url}/clock")).status == 200
    await until(lambda: clock_holds(1))
    await until(lambda: clock_holds(0))
    await two.until_backend("C", usable=True)
    await asyncio.gather(*(each.reload(maintenance=False) for each in cluster))
    assert await placement(two.url, list(homes)) == homes
    await all_hold(cluster, 0)

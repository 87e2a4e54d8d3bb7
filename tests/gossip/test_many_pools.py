"""More rings and tables in a cluster than the kernel passes to a worker in one message."""

import asyncio
import os
import signal

from tests.harness.balancers import agreed
from tests.harness.clients import addresses, fetch
from tests.harness.waiting import until

EACH = 70  # pools in a file, so that the cluster's 140 have 280 descriptors, where 253 would fit
SMALL = {"sticky": {"hold": "10m", "capacity": 1000}, "ring": {"vnodes": 64}}


async def test_a_drain_applies_among_140_held_pools(rig):
    backends = [app.entry() for app in await rig.apps("AB")]
    one, two = cluster = rig.prepare_cluster(
        2, health={"interval": "30s", "timeout": "10s"}, **SMALL
    )
    for balancer, prefix in (one, "p"), (two, "q"):
        balancer.config["pools"] = {f"{prefix}{n}": {"backends": backends} for n in range(EACH)}
        balancer.config["routes"] = [
            *({"path": f"/{prefix}{n}", "pool": f"{prefix}{n}"} for n in range(EACH - 1)),
            {"pool": f"{prefix}{EACH - 1}"},
        ]
    await asyncio.gather(one.start(), two.start())
    await agreed(cluster)
    pools = (await two.status())["pools"]
    assert [pool["sessions"] for pool in pools.values()] == [0] * 2 * EACH

    async def reached(clients):
        return {client: (await fetch(two.url, client)).backend for client in clients}

    last = f"q{EACH - 1}"
    homes = await reached(addresses(30))
    assert set(homes.values()) == {"A", "B"}

    async def are_held():
        return (await one.status())["pools"][last]["sessions"] == len(homes)

    await until(are_held)
    reply = await one.change("PATCH", "A", {"draining": True}, pool=last)
    assert (reply["applied"], reply["silent"]) == (2, [])
    assert set((await reached(addresses(30, 2))).values()) == {"B"}
    assert await reached(homes) == homes

    # A new worker is sent every descriptor at once.
    os.kill(two.workers()[0], signal.SIGKILL)
    await two.until_logged("a worker died")
    assert set((await reached(addresses(30, 3))).values()) == {"B"}
    assert await reached(homes) == homes

    await two.restart()
    assert await reached(homes) == homes
    reply = await one.change("PATCH", "A", {"draining": True, "force": True}, pool=last)
    assert (reply["applied"], reply["silent"]) == (2, [])
    assert set((await reached(homes)).values()) == {"B"}

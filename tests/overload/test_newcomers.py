"""max_load, slow_start and backup: where newcomers go, on every balancer alike."""

from collections import Counter
from itertools import pairwise

import pytest

from tests.harness.balancers import agreed, all_hold, command
from tests.harness.clients import addresses, fetch, placement
from tests.harness.engines import each_engine

HEALTH = {"path": "/healthz", "interval": "100ms"}


async def reasons(lb, clients):
    return [(await lb.api("GET", f"/route?key={each}"))["reason"] for each in clients]


async def test_a_backend_that_joins_a_crowded_pool_gets_nearly_all_newcomers(rig):
    *old, new = await rig.apps("ABCD")
    balancers = await rig.cluster(2, old, sticky={"hold": "10m", "max_load": 1.1})
    one, two = balancers
    placed = await placement(one.url, addresses(900))
    await all_hold(balancers, 900)
    await one.change("PUT", "D", {"address": new.address})
    for lb in balancers:
        for name in "ABC":
            await lb.until_backend(name, avoided={"cause": "full", "percent": 0})
    assert any("is full" in each for each in await reasons(two, addresses(9, block=9)))
    assert "up,full" in (await command("status", "--admin", one.admin)).out

    assert Counter((await placement(two.url, addresses(140, block=2))).values())["D"] >= 133
    await placement(one.url, addresses(400, block=3))
    await all_hold(balancers, 1440)
    held = [each["sessions"] for each in (await two.backends()).values()]
    assert max(held) <= 1.1 * 1440 / 4 + 40  # and those that came before the vote
    assert await placement(two.url, list(placed)) == placed


async def test_a_backend_that_joins_warms_up_and_those_that_start_together_do_not(rig):
    a, b = await rig.apps("AB")
    balancers = await rig.cluster(3, [a], sticky={"slow_start": "1h"}, health=HEALTH)
    assert not any(lb.logged("warming") for lb in balancers)
    await balancers[0].change("PUT", "B", {"address": b.address})
    for lb in balancers:
        await lb.until_backend("B", state="up", avoided={"cause": "warming", "percent": 5})
    clients = addresses(400)
    placed = await placement(balancers[1].url, clients)
    assert 0 < Counter(placed.values())["B"] < 30
    assert await placement(balancers[2].url, clients) == placed
    assert (await balancers[0].backends())["B"]["share"] == pytest.approx(0.025)
    drain = await balancers[0].api("GET", "/ring/preview?backend=B&draining=true")
    assert drain["flows"] == [{"from": "B", "to": "A", "share": pytest.approx(0.025)}]
    assert any("warming up, and takes 5%" in x for x in await reasons(balancers[0], clients[:20]))

    await balancers[1].restart()
    await agreed(balancers)
    assert await placement(balancers[1].url, clients) == placed


async def test_a_backend_that_recovers_reaches_its_share_and_no_client_moves_twice(rig):
    a, b = await rig.apps("AB")
    lb = await rig.balancer([a, b], sticky={"slow_start": "4s"}, health=HEALTH)
    clients = addresses(60)
    usual = await placement(lb.url, clients)
    b.healthy = False
    await lb.until_backend("B", state="down")
    b.healthy = True
    await lb.until_logged("backend is warming", backend="B")
    returned = [set()]
    while not lb.logged("takes its whole share of newcomers", backend="B"):
        returned.append(
            {c for c, name in (await placement(lb.url, clients)).items() if name == "B"}
        )
    assert all(earlier <= later for earlier, later in pairwise(returned))
    await lb.until_backend("B", avoided=None)
    assert await placement(lb.url, clients) == usual


@each_engine
async def test_a_backup_gets_newcomers_only_while_no_other_is_usable_and_keeps_them(rig):
    a, spare = await rig.apps("AZ")
    entries = [a, spare.entry(backup=True)]
    one, two = await rig.cluster(2, entries, sticky={"hold": "10m"}, health=HEALTH)
    assert set((await placement(one.url, addresses(20))).values()) == {"A"}
    assert any("Z owns" in x and "is a backup" in x for x in await reasons(two, addresses(20, 5)))
    a.healthy = False
    await two.until_backend("A", state="down")
    (client,) = addresses(1, block=2)
    assert (await fetch(two.url, client)).backend == "Z"
    await all_hold([one, two], 21)
    a.healthy = True
    await one.until_backend("A", state="up")
    assert (await fetch(one.url, client)).backend == "Z"
    assert set((await placement(one.url, addresses(20, block=3))).values()) == {"A"}


async def test_none_of_them_is_in_force_beside_the_first_release(rig, first_release):
    a, spare = await rig.apps("AZ")
    old, new = rig.prepare_cluster(2, [a, spare], sticky={"hold": "10m"})
    old.release = first_release
    new.config["backends"] = [a.entry(), spare.entry(backup=True)]
    new.config["sticky"] = {"hold": "10m", "max_load": 1.1, "slow_start": "1m"}
    for lb in old, new:
        await lb.start()
    await agreed([old, new])
    await new.until_logged("backup, max_load, slow_start are not in force")
    assert set((await placement(new.url, addresses(30))).values()) == {"A", "Z"}
    await old.stop()
    await new.until_backend("Z", backup=True)
    assert set((await placement(new.url, addresses(30, block=2))).values()) == {"A"}

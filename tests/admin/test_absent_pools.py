"""Overrides outlast their pool, and can be seen and reset meanwhile."""

from tests.cli.running import at, rows
from tests.harness.balancers import agreed
from tests.harness.waiting import until
from tests.sessions.test_mixed_releases import start

ROUTES = [{"path": "/extra", "pool": "extra"}]


async def delete_the_pool(cluster):
    for balancer in cluster:
        await balancer.reload(pools={}, routes=[])

    async def is_gone():
        return ["extra" in (await each.status())["pools"] for each in cluster] == [False, False]

    await until(is_gone)


async def overrides_once_it_is_back(cluster, pools):
    for balancer in cluster:
        await balancer.reload(pools=pools, routes=ROUTES)
    await agreed(cluster)
    return [
        {name: backend["overrides"] for name, backend in (await each.backends("extra")).items()}
        for each in cluster
    ]


async def test_the_overrides_of_a_deleted_pool_are_shown_and_can_be_reset(rig):
    a, b, c, d = await rig.apps("ABCD")
    pools = {"extra": {"backends": [b.entry(), c.entry()]}}
    one, two = cluster = await rig.cluster(2, [a], pools=pools, routes=ROUTES)
    await one.change("PATCH", "B", {"draining": True}, pool="extra")
    await one.change("PATCH", "C", {"weight": 2}, pool="extra")
    await one.change("PUT", "added", {"address": d.address}, pool="extra")
    assert (await two.status())["absent_pools"] == {}
    await delete_the_pool(cluster)

    absent = (await two.status())["absent_pools"]
    assert [(each["name"], each["overrides"]) for each in absent["extra"]] == [
        ("B", {"draining": True}),
        ("C", {"weight": 2}),
        ("added", {"address": d.address}),
    ]
    shown = (await at(two, "status")).out
    assert "Pool extra: in no file" in shown
    assert ["B", "draining", "no", "such", "backend"] in rows(shown)

    for method, body in ("PATCH", {"weight": 3}), ("PUT", {"address": d.address}), ("DELETE", None):
        refusal = await two.change(method, "B", body, expect=404, pool="extra")
        assert "which `reset` ends" in refusal["message"]
    misspelt = await at(two, "backend", "reset", "aded", "--pool", "extra")
    assert (misspelt.status, "did you mean added?" in misspelt.err) == (1, True)

    reply = await two.change("DELETE", "B/overrides", pool="extra")
    assert (reply["applied"], reply["members"], reply["backend"]) == (2, 2, None)
    reset = await at(one, "backend", "reset", "added", "--pool", "extra")
    assert reset == (
        0,
        "added is out of the pool, as no file has it; applied by 2 of 2 balancers\n",
        "",
    )
    await two.change("DELETE", "B/overrides", expect=404, pool="extra")

    for balancer in cluster:
        balancer.kill()
    await one.start()
    assert [each["name"] for each in (await one.status())["absent_pools"]["extra"]] == ["C"]
    await two.start()
    assert await overrides_once_it_is_back(cluster, pools) == [{"B": {}, "C": {"weight": 2}}] * 2
    assert (await one.status())["absent_pools"] == {}
    assert (await one.change("DELETE", "C/overrides", pool="extra"))["backend"]["weight"] == 1


async def test_the_first_release_takes_a_reset_in_a_deleted_pool(rig, first_release):
    a, b = await rig.apps("AB")
    pools = {"extra": {"backends": [b.entry()]}}
    new, old = cluster = rig.prepare_cluster(2, [a], pools=pools, routes=ROUTES)
    await start(cluster, first_release, old=[old])
    await old.change("PATCH", "B", {"draining": True}, pool="extra")
    await delete_the_pool(cluster)
    assert (await new.change("DELETE", "B/overrides", pool="extra"))["applied"] == 2
    assert await overrides_once_it_is_back(cluster, pools) == [{"B": {}}] * 2

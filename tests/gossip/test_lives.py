"""Five balancers through joining, verdicts, a twin, a freeze, deaths, a leave and a restart."""

import asyncio
import signal

from tests.harness.balancers import QUICK_HEALTH, agreed
from tests.harness.clients import addresses, placement
from tests.harness.members import members, name_of, until_called, until_everywhere
from tests.harness.ports import free_port
from tests.harness.waiting import until

HEALTH = QUICK_HEALTH | {"interval": "200ms"}


async def probers(balancers, backend):
    """The balancers that probe a backend while it gets its next 15 probes."""

    async def counts():
        return [await each.metric("probes_total", backend=backend.name) for each in balancers]

    before, enough = await counts(), backend.probes + 15
    await until(lambda: backend.probes >= enough)
    return {
        name_of(each)
        for each, old, new in zip(balancers, before, await counts(), strict=True)
        if new > old
    }


async def test_the_life_of_a_cluster(rig):
    apps, clients = await rig.apps("ABC"), addresses(30)
    a, _, c = apps
    balancers = rig.prepare_cluster(5, apps, health=HEALTH)
    seed, frozen, killed, leaver, survivor = balancers
    for balancer in balancers:
        balancer.config["cluster"]["peers"] = [seed.config["cluster"]["listen"]]
    await asyncio.gather(*(balancer.start() for balancer in balancers))
    await agreed(balancers)
    homes = await placement(seed.url, clients)

    # Three observe, and they are the ones whose votes every balancer shows.
    async def only_the_voters_probe():
        shown = [(await each.backends())["A"]["votes"] for each in balancers]
        voters = {vote["node"] for vote in shown[0]}
        alike = all(votes == shown[0] for votes in shown)
        return alike and len(voters) == 3 and await probers(balancers, a) == voters

    await until(only_the_voters_probe)

    c.healthy = False
    reason = "by 3 of 3 observers: status 503"
    for backend in await until_everywhere(balancers, "C", state="down", reason=reason):
        assert [(v["state"], v["reason"]) for v in backend["votes"]] == [("down", "status 503")] * 3
    await agreed(balancers)
    without_c = await placement(seed.url, clients)
    assert set(without_c.values()) == {"A", "B"}
    assert await placement(survivor.url, clients) == without_c
    c.healthy = True
    await until_everywhere(balancers, "C", state="up")

    # One is killed, and one frozen until it is called dead too. Meanwhile a twin tries to join.
    killed.kill()
    frozen.signal_all(signal.SIGSTOP)
    place = {"listen": f"127.0.0.1:{free_port()}"}
    twin = rig.prepare(apps, cluster=survivor.config["cluster"] | place, health=HEALTH)
    twin.launch()
    assert await twin.exited() == 1
    assert twin.logged(
        f"the balancer at {survivor.config['cluster']['listen']} already has the node name 'lb-5'; "
        "give each its own `cluster.node`",
        level="error",
    )
    assert not twin.logged("backend is up")
    await until_called("dead", [killed, frozen], by=[seed, leaver, survivor])
    assert (await members(seed, "address"))["lb-5"] == survivor.config["cluster"]["listen"]
    assert await seed.metric("cluster_members", state="dead") == 2

    downs = [len(each.logged("backend is down")) for each in balancers]
    frozen.signal_all(signal.SIGCONT)
    await killed.start()
    await agreed(balancers)
    for balancer in seed, frozen, leaver:
        for innocent in seed, leaver, survivor:
            for news in "member is dead", "member has left":
                assert not balancer.logged(news, member=name_of(innocent))
    assert [len(each.logged("backend is down")) for each in balancers] == downs
    assert await placement(frozen.url, clients) == await placement(killed.url, clients) == homes

    assert await leaver.stop() == 0
    await until_called("left", [leaver], by=[seed, frozen, killed, survivor])

    # The last one serves throughout, and comes to judge alone.
    for balancer in seed, frozen, killed:
        balancer.kill()
    assert await placement(survivor.url, clients) == homes
    await until_called("dead", [seed, frozen, killed], by=[survivor])
    assert await placement(survivor.url, clients) == homes
    c.healthy = False
    await survivor.until_backend("C", state="down", reason="by 1 of 1 observer: status 503")
    assert await placement(survivor.url, clients) == without_c
    assert not survivor.logged("member is dead", member="lb-4")

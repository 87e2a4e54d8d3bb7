"""Changes and drains while a member restarts in place, and after it has."""

import asyncio
import os
import signal

from tests.cli.running import at
from tests.gossip.test_unconfirmed_changes import DRAIN, tally
from tests.harness.balancers import ROOT, agreed
from tests.harness.clients import addresses, placement, websocket
from tests.harness.members import members
from tests.harness.waiting import until
from tests.sessions.test_mixed_releases import start

# This holds a restarted control where it gossips again but has yet to send a snapshot, as it is
# while it waits for its peers to follow its holds.
HELD_UP = """
import asyncio, os
if "STICKYLB_HANDOVER" in os.environ:
    from stickylb.control.holds import HoldKeeper
    gather = HoldKeeper.gather
    async def held_up(self):
        open({directory!r} + "/held", "w").close()
        while not os.path.exists({directory!r} + "/go"):
            await asyncio.sleep(0.01)
        await gather(self)
    HoldKeeper.gather = held_up
"""


async def client_of(name, balancer):
    placed = await placement(balancer.url, addresses(30))
    return next(client for client, backend in placed.items() if backend == name)


async def test_a_drain_at_a_peer_waits_for_a_former_workers_tunnel(rig):
    one, two = await rig.cluster(2, await rig.apps("AB"))
    async with websocket(f"{two.url}/ws", await client_of("A", two)) as tunnel:
        for _ in range(2):
            await two.restart()
        assert sum(each["tunnels"] for each in (await two.status())["former_workers"]) == 1
        late = await at(one, *DRAIN, "--deadline", "1s")
        assert (late.status, late.out) == (1, "A is draining; applied by 2 of 2 balancers\n")
        assert "still draining after 1s: 1 tunnel" in late.err
        await tunnel.send_str("on")
        assert await tunnel.receive_str() == "A on"
    assert (await at(one, *DRAIN, "--wait")).status == 0


async def test_a_former_worker_must_apply_a_change_too(rig):
    one, two = await rig.cluster(2, await rig.apps("AB"))
    (former,) = two.workers()
    async with websocket(f"{two.url}/ws", await client_of("A", two)) as tunnel:
        await two.restart()
        os.kill(former, signal.SIGSTOP)
        reply = await one.change("PATCH", "A", {"draining": True, "force": True})
        assert (tally(reply), reply["tunnels"]) == ([1, 2, ["lb-2"], ["lb-2"], {}], 1)
        os.kill(former, signal.SIGCONT)
        await tunnel.receive(timeout=30)
        assert tunnel.closed
    assert (await at(one, *DRAIN, "--wait")).status == 0


async def test_a_member_has_applied_nothing_until_its_new_control_sends_a_snapshot(rig):
    one, two = cluster = rig.prepare_cluster(2, await rig.apps("AB"))
    (rig.directory / "sitecustomize.py").write_text(HELD_UP.format(directory=str(rig.directory)))
    path = os.pathsep.join([str(rig.directory), str(ROOT)])
    await asyncio.gather(one.start(), two.start(PYTHONPATH=path))
    await agreed(cluster)
    client = await client_of("A", two)
    restarting = asyncio.create_task(two.restart())
    await until((rig.directory / "held").exists)

    reply = await one.change("PATCH", "A", {"draining": True})
    assert await placement(two.url, [client]) == {client: "A"}
    assert tally(reply) == [1, 2, ["lb-2"], ["lb-2"], {}]
    (rig.directory / "go").touch()
    await restarting
    assert tally(await one.change("GET", "A")) == [2, 2, [], [], {}]
    assert await placement(two.url, [client]) == {client: "B"}


async def test_each_change_during_restarts_is_in_force_or_the_member_is_named(rig):
    one, two = cluster = await rig.cluster(2, await rig.apps("AB"))
    client, draining, confirmed = await client_of("A", two), False, 0

    async def restart_thrice():
        for _ in range(3):
            await two.restart()

    restarting = asyncio.create_task(restart_thrice())
    while not restarting.done():
        draining = not draining
        reply = await one.change("PATCH", "A", {"draining": draining})
        assert (reply["members"], reply["dead"]) == (2, {})
        if "lb-2" not in reply["silent"]:
            assert await placement(two.url, [client]) == {client: "B" if draining else "A"}
            confirmed += 1
    await restarting
    await agreed(cluster)
    assert confirmed
    assert (await two.backends())["A"]["draining"] == draining


async def test_the_first_release_keeps_a_member_that_restarts(rig, first_release):
    new, old = cluster = rig.prepare_cluster(2, await rig.apps("AB"))
    await start(cluster, first_release, old=[old])
    async with websocket(f"{new.url}/ws", await client_of("A", new)):
        await new.restart()
        await agreed(cluster)
        reply = await old.change("PATCH", "A", {"draining": True})
        assert (reply["applied"], reply["tunnels"]) == (2, 1)
    assert await members(old) == {"lb-1": "alive", "lb-2": "alive"}
    assert await old.metric("gossip_rejected_total") == 0

"""What a change says of members that are frozen, cut off or gone, or whose workers lack it."""

import asyncio
import os
import signal
import subprocess

from tests.cli.running import at
from tests.harness.balancers import ROOT, agreed
from tests.harness.clients import addresses, placement, websocket
from tests.harness.members import until_called
from tests.harness.namespaces import port_of
from tests.harness.tools import tool
from tests.harness.waiting import until

DRAIN = "backend", "drain", "A"


def tally(reply):
    return [reply[field] for field in ("applied", "members", "silent", "behind", "dead")]


def backlog(balancer):
    """The connections that wait to be accepted at its cluster port."""
    listing = subprocess.check_output([tool("ss"), "-Hltn", f"sport = :{port_of(balancer)}"])
    return int(listing.split()[1])


async def test_a_drain_waits_for_a_member_whose_control_is_frozen(rig):
    one, two = await rig.cluster(2, await rig.apps("AB"))
    placed = await placement(two.url, addresses(30))
    client = next(client for client, backend in placed.items() if backend == "A")
    async with websocket(f"{two.url}/ws", client) as tunnel:
        two.process.send_signal(signal.SIGSTOP)
        await until_called("dead", [two], by=[one])
        late = await at(one, *DRAIN, "--deadline", "1s")
        assert (late.status, late.out) == (1, "A is draining; applied by 1 of 2 balancers\n")
        assert "Warning: control is frozen on lb-2" in late.err
        assert "still draining after 1s: control is frozen on lb-2" in late.err

        before = backlog(two)
        for _ in range(30):
            assert tally(await one.change("GET", "A")) == [1, 2, ["lb-2"], [], {"lb-2": "frozen"}]
        assert backlog(two) < before + 10

        # Between its thaw and its return to gossip, it must not drop out of the count.
        two.process.send_signal(signal.SIGCONT)

        async def has_answered():
            reply = await one.change("GET", "A")
            assert reply["members"] == 2
            return reply["applied"] == 2 and reply

        assert (await until(has_answered, every=0))["tunnels"] == 1
        await tunnel.send_str("on")
        assert await tunnel.receive_str() == "A on"
    assert (await at(one, *DRAIN, "--wait")).status == 0


async def test_a_drain_goes_on_once_a_frozen_member_is_killed(rig):
    one, two = await rig.cluster(2, await rig.apps("AB"))
    two.process.send_signal(signal.SIGSTOP)
    await until_called("dead", [two], by=[one])
    assert (await one.change("GET", "A"))["dead"] == {"lb-2": "frozen"}
    two.kill()
    drained = await at(one, *DRAIN, "--deadline", "30s")
    assert (drained.status, drained.err) == (0, "did not ask lb-2: dead, and no longer running\n")
    assert tally(await one.change("GET", "A")) == [1, 1, [], [], {"lb-2": "gone"}]

    two.config["cluster"]["node"] = "renamed"
    await two.start()
    await agreed([one, two])
    assert tally(await one.change("GET", "A")) == [2, 2, [], [], {}]


async def test_a_frozen_member_is_waited_for_after_gossip_has_forgotten_it(rig):
    one, two = rig.prepare_cluster(2, await rig.apps("AB"))
    forgetful = "import stickylb.cluster.membership as module; module.FORGET_AFTER = 0"
    (rig.directory / "sitecustomize.py").write_text(forgetful)
    path = os.pathsep.join([str(rig.directory), str(ROOT)])
    await asyncio.gather(one.start(PYTHONPATH=path), two.start())
    await agreed([one, two])
    two.process.send_signal(signal.SIGSTOP)
    await until_called(None, [two], by=[one])
    assert tally(await one.change("GET", "A")) == [1, 2, ["lb-2"], [], {"lb-2": "frozen"}]
    two.kill()
    assert (await at(one, *DRAIN, "--deadline", "30s")).status == 0
    assert tally(await one.change("GET", "A")) == [1, 1, [], [], {}]


async def test_a_member_that_is_cut_off_is_named_but_not_waited_for(network, rig):
    one, two = cluster = rig.prepare_cluster(2, await rig.apps("AB"))
    await asyncio.gather(*map(network.start, cluster))
    await agreed(cluster)
    network.block(one, port_of(two), protocols="udp")
    network.block(two, port_of(one))
    await until_called("dead", [two], by=[one])
    assert tally(await one.change("PATCH", "B", {"weight": 2})) == [2, 2, [], [], {}]

    network.partition([one], [two])
    await until_called("dead", [two], by=[one])
    drained = await at(one, *DRAIN, "--deadline", "30s")
    assert drained.status == 0
    assert "Warning: could not ask lb-2" in drained.err
    assert drained.out.endswith("on any balancer but lb-2, which could not be asked\n")


async def test_a_member_with_a_worker_that_lacks_a_change_has_not_applied_it(rig):
    one, two = await rig.cluster(2, await rig.apps("AB"), workers=2)
    os.kill(worker := two.workers()[0], signal.SIGSTOP)
    drain = {"draining": True}
    replies = await asyncio.gather(one.change("PATCH", "A", drain), two.change("PATCH", "A", drain))
    replies += await asyncio.gather(one.change("GET", "A"), two.change("GET", "A"))
    assert list(map(tally, replies)) == [[1, 2, ["lb-2"], ["lb-2"], {}]] * 4
    os.kill(worker, signal.SIGCONT)
    assert (await at(one, *DRAIN, "--deadline", "30s")).status == 0


async def test_a_lone_balancer_can_have_applied_nothing(rig):
    balancer = await rig.balancer(await rig.apps("AB"))
    node = (await balancer.status())["node"]
    os.kill(balancer.workers()[0], signal.SIGSTOP)
    late = await at(balancer, *DRAIN, "--deadline", "0")
    assert (late.status, late.out) == (1, "A is draining; applied by 0 of 1 balancer\n")
    assert f"Warning: not yet applied by the workers of {node}" in late.err
    assert f"still draining after 0s: not applied by the workers of {node}" in late.err
    assert "no answer" not in late.err

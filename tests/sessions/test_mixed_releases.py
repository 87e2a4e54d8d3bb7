"""This release in one cluster with a real install of the first."""

import asyncio
import os
import signal

import pytest

from stickylb import Ring
from tests.harness.balancers import QUICK_HEALTH, agreed, all_hold
from tests.harness.clients import addresses, fetch, placement
from tests.harness.ports import free_port
from tests.harness.waiting import until

OF_THREE = Ring(list("ABC"))
HOLD = {"hold": "10m"}


async def start(cluster, first_release, old):
    for balancer in old:
        balancer.release = first_release
    await asyncio.gather(*(balancer.start() for balancer in cluster))
    await agreed(cluster)
    assert [each for each in cluster if "warnings" not in await each.status()] == old


async def upgrade(balancer):
    assert await balancer.stop() == 0
    balancer.release = None
    await balancer.start()


async def test_both_releases_share_address_holds_through_a_rolling_upgrade(rig, first_release):
    a, b, c = await rig.apps("ABC")
    one, two, three = cluster = rig.prepare_cluster(3, [a, b], sticky=HOLD, health=QUICK_HEALTH)
    await start(cluster, first_release, old=[one, three])
    homes = await placement(one.url, addresses(30)) | await placement(two.url, addresses(30, 2))
    await all_hold(cluster, 60)
    await two.change("PUT", "C", {"address": c.address})
    for balancer in cluster:
        await balancer.until_backend("C", usable=True)
    assert homes != {client: OF_THREE.owner(client) for client in homes}

    async def nobody_has_moved():
        await agreed(cluster)
        for balancer in cluster:
            assert await placement(balancer.url, list(homes)) == homes

    await nobody_has_moved()
    await upgrade(one)
    three.kill()  # so that it has no file, and takes the table from the new release
    await three.start()
    await nobody_has_moved()
    for balancer in cluster:
        assert await balancer.metric("gossip_rejected_total", reason="malformed") == 0


async def test_the_holds_that_the_first_release_saved_are_kept(rig, first_release):
    a, b, c = await rig.apps("ABC")
    balancer = rig.prepare([a, b], sticky=HOLD)
    await start([balancer], first_release, old=[balancer])
    homes = await placement(balancer.url, addresses(40))
    await all_hold([balancer], 40)
    balancer.config["backends"].append(c.entry())
    await upgrade(balancer)
    assert await placement(balancer.url, list(homes)) == homes
    assert not balancer.logged("", level="error")


async def test_the_first_release_does_not_count_a_peer_whose_worker_lacks_a_change(
    rig, first_release
):
    new, old = cluster = rig.prepare_cluster(2, await rig.apps("AB"))
    await start(cluster, first_release, old=[old])
    for balancer in cluster:
        assert (await balancer.change("PATCH", "B", {"weight": 2}))["applied"] == 2
    os.kill(new.workers()[0], signal.SIGSTOP)
    reply = await old.change("PATCH", "A", {"draining": True})
    assert (reply["applied"], reply["silent"]) == (1, ["lb-1"])


async def test_a_new_setting_waits_until_the_last_balancer_is_upgraded(rig, first_release):
    new, old = cluster = rig.prepare_cluster(2, await rig.apps("ABC"), health=QUICK_HEALTH)
    old.config["sticky"] = {"by": "header:X-User"} | HOLD
    new.config["sticky"] = {"by": "cookie:SID", "learn": True} | HOLD
    await start(cluster, first_release, old=[old])

    async def warnings():
        return (await new.status())["warnings"]

    (warning,) = await until(warnings)
    assert "lb-2" in warning["message"]
    assert len(await new.until_logged("learn are not in force")) == 1
    for user in "abcdefgh":
        replies = [await fetch(each.url, headers={"X-User": user}) for each in cluster]
        assert {reply.backend for reply in replies} == {OF_THREE.owner(user)}

    await upgrade(old)
    await agreed(cluster)
    assert await warnings() == []
    for _ in range(12):
        cookie = (await fetch(f"{old.url}/login")).headers["Set-Cookie"].partition(";")[0]
        assert (await fetch(f"{new.url}/me", headers={"Cookie": cookie})).status == 200


@pytest.mark.parametrize(
    "config",
    [{}, {"ring": {"layout": "nginx"}}, {"sticky": {"by": "cookie", "cookie": {"max_age": 9}}}],
    ids=["defaults", "nginx", "cookie"],
)
async def test_one_file_gives_both_releases_one_routing_digest(rig, first_release, config):
    apps, digests = await rig.apps("AB"), []
    for release in first_release, None:
        balancer = rig.prepare(apps, **config)
        balancer.release = release
        digests.append((await (await balancer.start()).status())["routing_digest"])
    assert digests[0] == digests[1]


async def test_an_older_peer_routes_alike_beside_send_proxy_and_is_named(rig, first_release):
    a, b = await rig.apps("AB")
    new, old = cluster = rig.prepare_cluster(2, [a])
    new.config["listen"] = [
        new.config["listen"],
        {"address": f"127.0.0.1:{free_port()}", "tcp": "p"},
    ]
    new.config["pools"] = {"p": {"backends": [b.entry(send_proxy=True)]}}
    await start(cluster, first_release, old=[old])

    async def warnings():
        return [
            (each["kind"], "lb-2" in each["message"]) for each in (await new.status())["warnings"]
        ]

    async def is_quiet():
        return not await warnings()

    assert await until(warnings) == [("send_proxy", True)]
    await upgrade(old)
    await until(is_quiet)


async def test_an_older_peer_holds_arg_back_and_knows_nothing_of_policies(rig, first_release):
    new, old = cluster = rig.prepare_cluster(2, await rig.apps("ABC"))
    new.config |= {"sticky": {"by": "arg:room"}, "request_id": True, "limits": {"body": "1MB"}}
    await start(cluster, first_release, old=[old])
    await new.until_logged("by: arg")
    clients = addresses(20)
    for balancer in cluster:
        placed = await placement(f"{balancer.url}/?room=1", clients)
        assert placed == {client: OF_THREE.owner(client) for client in clients}
    await upgrade(old)
    await agreed(cluster)

    async def goes_by_the_key():
        return set((await placement(f"{old.url}/?ROOM=a+b", clients)).values()) == {
            OF_THREE.owner("a+b")
        }

    await until(goes_by_the_key)

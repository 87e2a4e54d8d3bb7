"""Holds outlast kills, wrong files and a backend that flaps."""

import asyncio
import shutil
from contextlib import suppress

import pytest

from stickylb import Ring
from stickylb.holds import saving
from stickylb.holds.hold import RECORD
from stickylb.routing.layout import text_key
from stickylb.routing.router import token
from tests.harness.balancers import QUICK_HEALTH, agreed
from tests.harness.clients import addresses, fetch, placement
from tests.harness.waiting import until

OF_THREE = Ring(list("ABC"))
OF_TWO = Ring(list("AB"))
HOLD = {"hold": "10m"}


async def until_saved(balancer, homes):
    """Wait until the latest hold on disk for each client names its home."""
    wanted = {text_key(x, "stickylb").session: token("default", b) for x, b in homes.items()}

    def saved():
        tokens = {}
        for path in (balancer.directory / "state").glob("*/holds.bin"):
            with path.open("rb") as file, suppress(saving.Damaged):  # it is being appended to
                for entry in saving.Reader(file):
                    tokens |= {
                        h[0]: h[1] for h in RECORD.iter_unpack(getattr(entry, "records", b""))
                    }
        return wanted.items() <= tokens.items()

    await until(saved)


async def settle(cluster, joiner):
    """Clients whose holds, after a join, differ from the ring."""
    homes = await placement(cluster[0].url, addresses(60))
    for balancer in cluster:
        await until_saved(balancer, homes)
        await balancer.reload(backends=[*balancer.config["backends"], joiner.entry()])
        await balancer.until_backend(joiner.name, usable=True)
    assert homes != {client: OF_THREE.owner(client) for client in homes}
    return homes


@pytest.mark.parametrize("size", [1, 3])
async def test_every_balancer_is_killed_after_a_join(rig, size):
    a, b, c = await rig.apps("ABC")
    cluster = await rig.cluster(size, [a, b], sticky=HOLD)
    homes = await settle(cluster, c)
    for balancer in cluster:
        balancer.kill()
    await asyncio.gather(*(balancer.start() for balancer in cluster))
    for balancer in cluster:
        assert await placement(balancer.url, list(homes)) == homes


async def test_sessions_that_a_forced_drain_moved_do_not_go_back_after_a_kill(rig):
    balancer = await rig.balancer(await rig.apps("ABC"), sticky=HOLD)
    clients = addresses(60)
    before = await placement(balancer.url, clients)
    assert await balancer.stop() == 0
    await balancer.start()
    await balancer.change("PATCH", "A", {"draining": True, "force": True})
    after = await placement(balancer.url, clients)
    await until_saved(balancer, after)
    await balancer.change("PATCH", "A", {"draining": False})
    balancer.kill()
    await balancer.start()
    assert await placement(balancer.url, clients) == after != before


async def test_a_half_written_file_that_is_reloaded_moves_nobody(rig):
    a, b, c = await rig.apps("ABC")
    balancer = await rig.balancer([a, b], sticky=HOLD, health=QUICK_HEALTH)
    homes, whole = await settle([balancer], c), dict(balancer.config)
    await balancer.reload(backends=[a.entry()], sticky=None)
    assert await placement(balancer.url, list(homes)) == homes
    b.healthy = False  # and a backend that is in no file still has its `grace`
    await balancer.until_backend("B", state="down", leaving=True)
    await balancer.reload(**whole)
    assert await placement(balancer.url, list(homes)) == homes


async def test_a_balancer_that_sorts_first_and_lacks_hold_turns_nothing_off(rig):
    a, b, c = await rig.apps("ABC")
    first, *cluster = rig.prepare_cluster(3, [a, b], sticky=HOLD, health=QUICK_HEALTH)
    await asyncio.gather(*(balancer.start() for balancer in cluster))
    homes = await settle(cluster, c)
    del first.config["sticky"]
    await first.start()
    await agreed([first, *cluster])
    assert (await first.status())["pools"]["default"]["sticky"]["hold"] == 600
    assert await placement(first.url, list(homes)) == homes
    assert await first.stop() == 0
    assert await placement(cluster[0].url, list(homes)) == homes


async def test_a_file_that_was_deleted_or_cut_short_is_written_afresh(rig):
    balancer = await rig.balancer(await rig.apps("AB"), sticky=HOLD)
    homes = await placement(balancer.url, addresses(20))
    await until_saved(balancer, homes)
    shutil.rmtree(balancer.directory / "state")
    homes |= await placement(balancer.url, addresses(20, block=2))
    await until_saved(balancer, homes)

    last = await placement(balancer.url, addresses(1, block=3))
    await until_saved(balancer, last)
    balancer.kill()
    (path,) = (balancer.directory / "state").glob("*/holds.bin")
    path.write_bytes(path.read_bytes()[:-3])
    await balancer.start()
    assert (await balancer.status())["pools"]["default"]["sessions"] == 40
    assert len(await balancer.until_logged("we start with its sound part", level="error")) == 1
    await until_saved(balancer, homes)


async def test_a_backend_that_is_held_down_for_flapping_keeps_its_sessions(rig):
    a, b = await rig.apps("AB")
    health = QUICK_HEALTH | {"interval": "200ms", "fall": 1, "rise": 1}
    balancer = await rig.balancer([a, b], sticky=HOLD | {"grace": "2s"}, health=health)
    homes = await placement(balancer.url, addresses(20))
    await until_saved(balancer, homes)
    for _ in range(4):  # the last is held down for 4 s
        await balancer.until_backend("A", state="up")
        a.healthy = False
        await balancer.until_backend("A", state="down")
        a.healthy = True
    await balancer.until_backend("A", state="down", damped=True)
    newcomer = next(x for x in addresses(50, block=2) if OF_TWO.owner(x) == "A")
    assert (await fetch(balancer.url, newcomer)).backend == "B"
    while (await balancer.backends())["A"]["state"] == "down":
        assert await placement(balancer.url, list(homes)) == homes

"""Backends with `http2`, in clusters where not every member can speak it."""

import asyncio

from tests.engines.servers import h2_server
from tests.harness.balancers import QUICK_HEALTH, agreed
from tests.harness.clients import addresses, fetch
from tests.harness.waiting import until


async def warnings(balancer):
    return {each["kind"]: each["message"] for each in (await balancer.status())["warnings"]}


async def test_it_wins_over_a_file_that_cannot_say_it_and_that_member_warns(rig):
    async with h2_server() as address, h2_server() as added:
        backend = {"name": "A", "address": address}
        plain, fast = cluster = rig.prepare_cluster(2, [backend], health=QUICK_HEALTH)
        plain.config["engine"] = "aiohttp"
        fast.config |= {"engine": "native", "backends": [backend | {"http2": True}]}
        await asyncio.gather(plain.start(), fast.start())
        await plain.change("PUT", "B", {"address": added})
        await plain.change("PATCH", "A", {"weight": 2})
        for balancer in cluster:
            for name in "AB":
                await balancer.until_backend(name, http2=True, usable=True)
        await agreed(cluster)
        assert "A has http2, but the aiohttp engine" in (await warnings(plain))["engine"]
        assert not await warnings(fast)

        for client in addresses(10):
            assert (await fetch(plain.url, client)).status == 502
            assert (await fetch(fast.url, client)).body == b"well"
        await plain.restart(engine="native")
        assert (await fetch(plain.url)).body == b"well"
        await plain.until_no_former_workers()
        assert not await warnings(plain)
        assert not fast.logged("backend is failing")


async def test_each_address_of_a_name_has_it(rig):
    async with h2_server() as address:
        entry = {"dns": address.replace("127.0.0.1", "localhost"), "http2": True}
        balancer = await rig.balancer([entry], engine="native", health=QUICK_HEALTH)
        await balancer.until_backend(address, http2=True, usable=True)
        assert (await fetch(balancer.url)).body == b"well"


async def test_a_member_of_the_first_release_routes_alike_and_is_named(rig, first_release):
    async with h2_server() as address:
        old, new = cluster = rig.prepare_cluster(2, [address])
        old.release = first_release
        new.config |= {"engine": "native", "backends": [{"address": address, "http2": True}]}
        await asyncio.gather(old.start(), new.start())
        await agreed(cluster)
        await new.until_backend(address, http2=True, usable=True)
        assert "the release on lb-1 lacks http2" in (await until(lambda: warnings(new)))["http2"]
        assert (await fetch(new.url)).body == b"well"

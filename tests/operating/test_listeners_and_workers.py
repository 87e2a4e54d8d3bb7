"""A reload adds, removes and changes listeners, and changes the number of workers."""

import asyncio
import socket

import aiohttp
import pytest

from tests.harness.balancers import all_hold
from tests.harness.clients import addresses, echoed_by, fetch, placement, websocket
from tests.harness.load import Load
from tests.harness.ports import free_port
from tests.harness.waiting import until


async def test_listeners_come_change_and_go_and_close_no_tunnel(rig, authority):
    balancer, address = (
        await rig.balancer(await rig.apps("A"), workers=2),
        f"127.0.0.1:{free_port()}",
    )
    first, served, workers = (
        balancer.config["listen"],
        authority.issue("127.0.0.1"),
        balancer.workers(),
    )
    secure = {"address": address, "tls": {"cert": served.cert, "key": served.key}}

    async with Load([balancer.url], addresses(10), ("GET", "POST")) as load:
        assert (await balancer.reload(listen=[first, address]))["needs_restart"] == []
        assert set((await placement(f"http://{address}", addresses(20))).values()) == {"A"}
        async with websocket(f"http://{address}/ws") as tunnel:
            await balancer.reload(listen=[secure, first])
            for _ in range(10):
                assert (await fetch(f"https://{address}", ssl=authority.client())).backend == "A"

            await balancer.reload(listen=first)
            with pytest.raises(aiohttp.ClientConnectorError):
                await fetch(f"http://{address}")
            assert await echoed_by(tunnel) == "A"
        await load.rounds()
    assert (load.failures, balancer.workers()) == ([], workers)


async def test_a_listener_can_widen_to_another_address_of_its_port(rig):
    balancer = await rig.balancer(await rig.apps("A"))
    await balancer.reload(listen=[balancer.config["listen"], f"127.0.0.2:{balancer.port}"])
    for host in "127.0.0.1", "127.0.0.2":
        assert (await fetch(f"http://{host}:{balancer.port}")).backend == "A"


async def test_a_port_that_is_taken_fails_the_whole_reload(rig):
    a, b = await rig.apps("AB")
    balancer, free = await rig.balancer([a]), free_port()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        addresses_ = [f"127.0.0.1:{port}" for port in (free, taken.getsockname()[1])]
        balancer.write(listen=addresses_, backends=[b.entry()])
        refusal = await balancer.api("POST", "/reload", expect=400)
    assert f"cannot listen on {addresses_[1]}: address already in use" in refusal["message"]
    assert (await fetch(balancer.url)).backend == "A"
    socket.create_server(("127.0.0.1", free)).close()


async def test_the_state_follows_the_first_listener_of_a_lone_balancer(rig):
    balancer = await rig.balancer(await rig.apps("AB"), sticky={"hold": "10m"})
    await placement(balancer.url, addresses(10))
    await balancer.change("PATCH", "B", {"draining": True})
    await balancer.reload(listen=f"127.0.0.1:{free_port()}")
    assert await balancer.stop() == 0
    await balancer.start()
    await all_hold([balancer], 10)
    assert (await balancer.backends())["B"]["draining"]


async def test_workers_come_and_go_and_fail_no_request(rig):
    balancer = await rig.balancer(await rig.apps("AB"))

    async def connect_again_and_again():
        while True:
            await placement(balancer.url, addresses(4, 2))

    async with Load([balancer.url], addresses(10), ("GET", "POST"), pause=0.05) as load:
        connecting = asyncio.create_task(connect_again_and_again())
        await balancer.reload(workers=3)
        assert len(balancer.workers()) == 3
        async with aiohttp.ClientSession() as http:
            tunnels = [await http.ws_connect(f"{balancer.url}/ws") for _ in range(30)]
            await balancer.reload(workers=1)
            assert sum(each["tunnels"] for each in await balancer.former_workers()) > 0
            assert {await echoed_by(each) for each in tunnels} <= {"A", "B"}
        await until(lambda: len(balancer.workers()) == 1)
        await placement(balancer.url, addresses(30, 3))
        assert not connecting.done(), connecting.exception()
        connecting.cancel()
    assert (load.failures, load.moved()) == ([], {})
    assert await balancer.metric("worker_deaths_total") == 0

"""What waits for a frozen backend is let go at `grace`, and what waits for a sick one is not."""

import asyncio
import signal

import pytest
from aiohttp import WSMsgType

from tests.harness.clients import addresses, echoed_by, fetch, placement, websocket
from tests.harness.engines import each_engine
from tests.harness.waiting import until

pytestmark = each_engine

HEALTH = {"path": "/healthz", "interval": "200ms", "timeout": "1s"}
PATIENT = {"response": "10m"}


async def client_of_a(balancer):
    homes = await placement(balancer.url, addresses(30))
    return next(client for client, backend in homes.items() if backend == "A")


@pytest.mark.parametrize("hold", [{}, {"hold": "10m"}], ids=["the ring", "holds"])
async def test_requests_are_replayed_or_failed_and_tunnels_closed(rig, hold):
    a, b = await rig.apps("AB", process=True)
    sticky = {"grace": "1s", **hold}
    balancer, _ = await rig.cluster(2, [a, b], health=HEALTH, sticky=sticky, timeouts=PATIENT)
    client = await client_of_a(balancer)
    async with websocket(f"{balancer.url}/ws", client) as tunnel:
        a.process.send_signal(signal.SIGSTOP)
        get, post = await asyncio.gather(
            fetch(balancer.url, client), fetch(balancer.url, client, "POST")
        )
        assert (await tunnel.receive()).type in (WSMsgType.CLOSED, WSMsgType.ERROR)
    assert (get.status, get.backend, post.status) == (200, "B", 504)
    await balancer.until_logged("closing the tunnels of a frozen backend", backend="A")


async def test_a_backend_that_only_fails_its_probes_keeps_what_is_open(rig):
    a, b = await rig.apps("AB")
    balancer = await rig.balancer([a, b], health=HEALTH, sticky={"grace": "1s"}, timeouts=PATIENT)
    client = await client_of_a(balancer)
    async with websocket(f"{balancer.url}/ws", client) as tunnel:
        waiting = asyncio.create_task(fetch(f"{balancer.url}/wait", client, "POST"))
        await until(lambda: a.waiting)
        a.healthy = False
        await balancer.until_backend("A", usable=False)
        probes = a.probes + 15  # which take three times `grace`
        await until(lambda: a.probes >= probes)
        assert await echoed_by(tunnel) == "A"
    a.release.set()
    assert (await waiting).backend == "A"

"""health.port and health.on_down, in a running balancer."""

import aiohttp
import pytest

from tests.harness.clients import addresses, echoed_by, fetch, placement, websocket

HEALTH = {"path": "/healthz", "interval": "100ms"}


async def test_the_verdict_follows_the_health_port_and_requests_go_to_the_address(rig):
    app, checker = await rig.apps("AH")
    lb = await rig.balancer([app], health=HEALTH | {"port": checker.port, "method": "head"})
    assert (await fetch(lb.url)).backend == "A"
    checker.healthy = False
    await lb.until_backend("A", state="down")
    assert app.probes == checker.requests == 0


@pytest.mark.parametrize("names", ["A", "AB"])
async def test_on_down_closes_tunnels_after_grace_and_by_default_they_stay(rig, names):
    apps = await rig.apps(names)
    sticky = {"grace": "1s"}
    keeping = await rig.balancer(apps, health=HEALTH, sticky=sticky)
    closing = await rig.balancer(apps, health=HEALTH | {"on_down": "close"}, sticky=sticky)
    placed = await placement(closing.url, addresses(20))
    client = next(each for each, name in placed.items() if name == "A")
    async with (
        websocket(f"{keeping.url}/ws", client) as kept,
        websocket(f"{closing.url}/ws", client) as closed,
    ):
        apps[0].healthy = False
        await keeping.until_backend("A", state="down")
        assert (await closed.receive()).type in (aiohttp.WSMsgType.CLOSED, aiohttp.WSMsgType.ERROR)
        await closing.until_logged("health.on_down", backend="A")
        assert await echoed_by(kept) == "A"

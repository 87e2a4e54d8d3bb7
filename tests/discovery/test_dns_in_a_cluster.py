"""Late seeds, pods that leave, and lookups that hang."""

import asyncio
import json
from contextlib import AsyncExitStack

from stickylb import Ring
from tests.harness.balancers import QUICK_HEALTH, agreed
from tests.harness.clients import addresses, fetch, placement, websocket
from tests.harness.dns import HANG
from tests.harness.members import members
from tests.harness.waiting import until

STAYING, GOING = "127.0.9.1", "127.0.9.2"
POD = f"{GOING}:9000"
STUCK = [f"stuck-{i}.test" for i in range(8)]


def prepare(rig, number):
    backends = [{"dns": "app.test:9000", "refresh": "100ms"}]
    cookie = {"by": "cookie", "cookie": {"place": "ip"}, "hold": "2s"}
    stuck = [{"dns": f"{name}:9000", "refresh": "100ms"} for name in STUCK]
    return rig.prepare(
        backends,
        sticky={"hold": "2s"},
        health=QUICK_HEALTH,
        pools={"cookie": {"backends": backends, "sticky": cookie}, "stuck": {"backends": stuck}},
        routes=[{"host": "cookie.test", "pool": "cookie"}, {"path": "/stuck", "pool": "stuck"}],
        cluster={
            "node": f"lb-{number}",
            "listen": f"0.0.0.0:700{number}",
            "advertise": f"lb-{number}.test",
            "peers": ["seeds.test:7001"],
            "secret": "s" * 32,
        },
    )


async def test_a_late_seed_a_pod_that_leaves_and_lookups_that_hang(dns, rig):
    staying, _ = [await rig.app(f"{ip}:9000", ip, 9000) for ip in (STAYING, GOING)]
    dns.names = {"app.test": [STAYING, GOING], "lb-1.test": ["127.0.8.1"]}
    dns.names["lb-2.test"] = ["127.0.8.9"]  # where its former self was
    balancers = await asyncio.gather(*(dns.start(prepare(rig, number)) for number in (1, 2)))
    first, second = balancers
    assert await members(second) == {"lb-2": "alive"}
    await second.until_logged("a name does not resolve", host="seeds.test")

    dns.names |= {"seeds.test": ["127.0.8.1"], "lb-2.test": ["127.0.8.2"]}
    await agreed(balancers)

    async def has_moved():
        return (await members(first, "address"))["lb-2"] == "127.0.8.2:7002"

    await until(has_moved)

    # All that follows happens while these lookups are out.
    before = dns.asked.copy()
    dns.names |= dict.fromkeys(STUCK, HANG)
    await until(lambda: all(dns.asked[name] > before[name] for name in STUCK))

    ring = Ring([staying.name, POD])
    client, *newcomers = [each for each in addresses(40) if ring.owner(each) == POD]
    host = {"Host": "cookie.test"}
    cookie = (await fetch(first.url, client, headers=host)).headers["Set-Cookie"].partition(";")[0]
    ways = {"default": {}, "cookie": host | {"Cookie": cookie}}
    async with AsyncExitStack() as stack:
        sockets = [
            await stack.enter_async_context(websocket(f"{first.url}/ws", client, headers=headers))
            for headers in ways.values()
        ]
        dns.names["app.test"] = [STAYING]
        for pool in ways:
            await second.until_backend(POD, pool, leaving=True)
        # Longer than `hold` at ten probes a second from each balancer for each pool, and with no
        # request: only the sockets keep the pod.
        enough = staying.probes + 200
        await until(lambda: staying.probes >= enough)
        for socket, headers in zip(sockets, ways.values(), strict=True):
            upload = await fetch(second.url, client, "POST", headers=headers, data=bytes(100_000))
            assert (upload.backend, json.loads(upload.body)["size"]) == (POD, 100_000)
            await socket.send_str("still here")
            assert await socket.receive_str() == f"{POD} still here"
        assert set((await placement(second.url, newcomers)).values()) == {staying.name}
        assert (await fetch(second.url, newcomers[0], headers=host)).backend == staying.name

    async def is_gone():
        return all([POD not in await each.backends(pool) for each in balancers for pool in ways])

    await until(is_gone)
    for headers in ways.values():
        assert (await fetch(second.url, client, headers=headers)).backend == staying.name

    staying.healthy = False
    await first.until_backend(staying.name, state="down")
    assert await asyncio.gather(first.stop(), second.stop()) == [0, 0]

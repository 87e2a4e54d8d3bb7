"""Requests that nothing binds."""

import asyncio
import os
import signal
from collections import Counter

from stickylb import Ring
from tests.harness.clients import addresses, fetch, placement, websocket
from tests.harness.engines import each_engine
from tests.harness.waiting import until

pytestmark = each_engine

OF_TWO = Ring(list("AB"))
LEAST = {"by": "none", "place": "least_requests"}


async def test_least_requests_counts_over_all_workers_and_by_weight(rig):
    a, b, c = apps = await rig.apps("ABC")
    backends = [a.entry(), b.entry(), c.entry(weight=2)]
    balancer = await rig.balancer(backends, sticky=LEAST, workers=4)
    waiting = []
    for number in range(1, 41):
        waiting.append(asyncio.create_task(fetch(f"{balancer.url}/wait")))
        await until(lambda n=number: sum(app.waiting for app in apps) == n, every=0.001)
        if number % 4 == 0:
            assert [app.waiting for app in apps] == [number / 4, number / 4, number / 2]

    a.release.set()
    await balancer.until_backend("A", in_flight=0)
    assert {(await fetch(balancer.url)).backend for _ in range(20)} == {"A"}
    b.release.set()
    c.release.set()
    await asyncio.gather(*waiting)


async def test_tunnels_are_load_and_a_dead_workers_load_is_forgotten(rig):
    balancer = await rig.balancer(await rig.apps("AB"), sticky=LEAST, workers=2)
    async with websocket(f"{balancer.url}/ws") as tunnel:
        busy = tunnel._response.headers["X-Backend"]
        idle = "A" if busy == "B" else "B"
        await balancer.until_backend(busy, tunnels=1)
        for _ in range(20):
            assert (await fetch(balancer.url)).backend == idle
            # A request counts until its reply has been written, which the client may see first.
            await balancer.until_backend(idle, in_flight=0)
        for pid in balancer.workers():
            os.kill(pid, signal.SIGKILL)
        await until(lambda: len(balancer.logged("a worker died")) == 2)
    assert {(await fetch(balancer.url)).backend for _ in range(40)} == {"A", "B"}


async def test_with_no_key_one_client_reaches_every_usable_backend_unless_placed_by_ip(rig):
    balancer = await rig.balancer(await rig.apps("ABC"), sticky={"by": "none"})
    await balancer.change("PATCH", "C", {"draining": True})
    replies = [await fetch(balancer.url) for _ in range(40)]
    assert {(r.backend, "Set-Cookie" in r.headers) for r in replies} == {("A", False), ("B", False)}
    await balancer.reload(sticky={"by": "none", "place": "ip"})
    clients = addresses(20)
    assert await placement(balancer.url, clients) == {x: OF_TWO.owner(x) for x in clients}


async def test_least_sessions_spreads_a_burst_and_then_fills_a_newcomer(rig):
    a, b, c = await rig.apps("ABC")
    sticky = {"by": "cookie:SID", "learn": True, "hold": "10m", "place": "least_sessions"}
    balancer = await rig.balancer([a, b], sticky=sticky, workers=2)
    burst = await asyncio.gather(*(fetch(f"{balancer.url}/login") for _ in range(100)))
    assert all(40 <= count <= 60 for count in Counter(r.backend for r in burst).values())
    await balancer.reload(backends=[app.entry() for app in (a, b, c)])
    await balancer.until_backend("C", usable=True)
    assert {(await fetch(f"{balancer.url}/login")).backend for _ in range(35)} == {"C"}

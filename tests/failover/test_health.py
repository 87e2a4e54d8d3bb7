"""A lone balancer, as its backends fail and return."""

import asyncio
import signal

from stickylb import Ring
from tests.harness.balancers import QUICK_HEALTH
from tests.harness.clients import addresses, fetch, placement
from tests.harness.load import Load
from tests.harness.waiting import until

RING = Ring(list("ABCD"))


def without(name, client):
    return next(backend for backend in RING.preference(client) if backend != name)


async def test_killing_a_backend_under_load_fails_no_get_and_moves_only_its_clients_once(rig):
    a, *others = await rig.apps("A", process=True) + await rig.apps("BCD")
    balancer, clients = await rig.balancer([a, *others], workers=2), addresses(40)

    async with Load([balancer.url], clients, pause=0) as load:
        await a.stop()
        await balancer.until_backend("A", state="down")
        await load.rounds()

    assert load.failures == []
    assert load.moved() == {c: "A" + without("A", c) for c in clients if RING.owner(c) == "A"} != {}
    (line,) = await balancer.until_logged("backend is down")
    assert line["reason"] == "by 1 of 1 observer: connection refused"
    assert await balancer.metric("backend_up", backend="A") == 0
    assert await balancer.metric("failovers_total", backend="A") > 0
    await until(lambda: balancer.metric("ring_moved_share_total", cause="down"))
    moved = await balancer.metric("ring_moved_share_total", cause="down")
    assert abs(moved - RING.shares()["A"]) < 1e-9


async def test_before_any_probe_notices_clients_land_where_they_will_stay(rig):
    a, *others = await rig.apps("ABCD")
    health = {"interval": "1h", "fall": 100}
    balancer, clients = await rig.balancer([a, *others], health=health), addresses(40)
    await a.stop()

    assert await placement(balancer.url, clients) == {c: without("A", c) for c in clients}
    stray = next(client for client in clients if RING.owner(client) == "A")
    posted = await fetch(balancer.url, stray, "POST", data=b"never sent to A")
    assert (posted.status, posted.backend) == (200, without("A", stray))
    assert (await balancer.backends())["A"]["state"] == "up"


async def test_a_frozen_backend_is_left_at_the_defaults_and_taken_back(rig):
    a, *others = await rig.apps("A", process=True) + await rig.apps("BCD")
    balancer, clients = await rig.balancer([a, *others]), addresses(20)

    a.process.send_signal(signal.SIGSTOP)
    down = await balancer.until_backend("A", state="down")
    assert "does not react" in down["reason"]
    assert await placement(balancer.url, clients) == {c: without("A", c) for c in clients}

    a.process.send_signal(signal.SIGCONT)
    await balancer.until_backend("A", state="up")
    assert await placement(balancer.url, clients) == {c: RING.owner(c) for c in clients}


class Alternating:
    """Stands for `App.healthy`."""

    def __init__(self):
        self.passing = True

    def __bool__(self):
        self.passing = not self.passing
        return self.passing


async def test_failing_endpoints_move_nobody_when_they_alternate_or_all_fail(rig):
    apps, clients = await rig.apps("ABCD"), addresses(20)
    balancer = await rig.balancer(apps, health=QUICK_HEALTH)
    expected = {client: RING.owner(client) for client in clients}

    apps[0].healthy, before = Alternating(), apps[0].probes
    await until(lambda: apps[0].probes > before + 12)
    assert not balancer.logged("backend is down")
    assert await balancer.metric("probes_total", backend="A", result="fail") >= 5

    for app in apps:
        app.healthy = False
    await until(lambda: len(balancer.logged("backend is down", reason=FAILING)) == 4)
    await balancer.until_logged("no backend is usable")
    assert await placement(balancer.url, clients) == expected


FAILING = "by 1 of 1 observer: status 503"


async def test_nothing_is_served_until_every_backend_has_a_verdict(rig):
    slow, fast = await rig.apps("A", process=True) + await rig.apps("B")
    balancer = rig.prepare([slow, fast], health={"path": "/healthz", "timeout": "30s"})
    slow.process.send_signal(signal.SIGSTOP)
    balancer.launch()
    await until(lambda: fast.probes >= 2)
    assert (await fetch(f"{balancer.admin}/healthz")).status == 200
    assert (await fetch(f"{balancer.admin}/readyz")).status == 503

    clients, ring = addresses(10), Ring(["A", "B"])
    early = asyncio.create_task(placement(balancer.url, clients))
    await until(lambda: fast.probes >= 3)
    assert fast.requests == 0
    slow.process.send_signal(signal.SIGCONT)
    assert await early == {client: ring.owner(client) for client in clients}

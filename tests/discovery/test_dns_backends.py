"""Backends that come from DNS."""

from stickylb import Ring
from tests.harness.balancers import QUICK_HEALTH
from tests.harness.clients import addresses, placement
from tests.harness.dns import FAIL
from tests.harness.waiting import until

IPS = [f"127.0.9.{i}" for i in (1, 2, 3)]
NAMES = [f"{ip}:9000" for ip in IPS]
DISCOVERY = {"dns": "app.test:9000", "refresh": "100ms"}


async def pods(rig):
    return [await rig.app(name, ip, 9000) for name, ip in zip(NAMES, IPS, strict=True)]


async def until_pool(balancer, names, pool="default"):
    async def matches():
        states = {name: each["state"] for name, each in (await balancer.backends(pool)).items()}
        return states == dict.fromkeys(names, "up")

    await until(matches)
    await balancer.reload()  # returns once the workers have the latest snapshot


def homes(names, clients):
    ring = Ring(names)
    return {client: ring.owner(client) for client in clients}


async def test_backends_follow_the_answers_and_outlast_failures(dns, rig):
    await pods(rig)
    dns.names = {"app.test": IPS[:2], "many.test": IPS}
    clients = addresses(30)
    balancer = rig.prepare(
        [DISCOVERY | {"refresh": "1d"}],
        pools={"named": {"backends": ["many.test:9000"]}},
        routes=[{"path": "/named", "pool": "named"}],
        health=QUICK_HEALTH,
    )
    await dns.start(balancer)
    assert await placement(balancer.url, clients) == homes(NAMES[:2], clients)

    dns.names["app.test"] = IPS
    # The third pool has the other name looked up often too.
    often = {"backends": [DISCOVERY | {"dns": "many.test:9000"}]}
    balancer.config["pools"]["often"] = often
    balancer.config["routes"].append({"path": "/often", "pool": "often"})
    await balancer.reload(backends=[DISCOVERY])
    await until_pool(balancer, NAMES)

    for answer in IPS, FAIL, [], None:
        dns.names = {"app.test": answer, "many.test": answer}
        await dns.looked_up("app.test")
        assert await placement(balancer.url, clients) == homes(NAMES, clients)
        assert set((await placement(f"{balancer.url}/named", clients)).values()) == {NAMES[0]}
    assert len(await balancer.until_logged("keeping its last answer", host="app.test")) == 1
    assert len(await balancer.until_logged("write `dns:`", level="warning", host="many.test")) == 1
    assert not balancer.logged("backend removed")

    # The next pod at an address does not inherit the last one's overrides.
    await balancer.change("PATCH", NAMES[2], {"draining": True, "weight": 3})
    await balancer.change("DELETE", NAMES[1])
    dns.names["app.test"] = IPS[:1]
    await until_pool(balancer, NAMES[:1])
    assert await placement(balancer.url, clients) == homes(NAMES[:1], clients)
    dns.names["app.test"] = IPS
    await until_pool(balancer, NAMES)
    assert [each["overrides"] for each in (await balancer.backends()).values()] == [{}] * 3
    assert await placement(balancer.url, clients) == homes(NAMES, clients)

"""The address that a balancer advertises."""

import asyncio

from tests.harness.balancers import agreed
from tests.harness.members import members

V4, V6 = "192.0.2.1", "2001:db8::1"  # on the namespace's own loopback device


async def test_a_wildcard_finds_its_address_in_either_family(network, rig):
    network.add_address(V4)
    network.add_address(V6)
    apps = [await rig.app("A", host="::1")]

    def prepare(node, listen, *peers):
        cluster = {"node": node, "listen": listen, "peers": peers, "secret": "s" * 32}
        return rig.prepare(apps, cluster=cluster)

    # The first seed has no peers, and the second knows only itself, by loopback.
    four = [prepare("seed", 7001), prepare("joiner", "0.0.0.0:7002", f"{V4}:7001")]
    six = [prepare("seed", 7003, "[::1]:7003"), prepare("joiner", "[::]:7004", f"[{V6}]:7003")]
    for turn in zip(four, six, strict=True):
        await asyncio.gather(*(balancer.start() for balancer in turn))

    for pair, expected in (
        (four, {"seed": f"{V4}:7001", "joiner": f"{V4}:7002"}),
        (six, {"seed": f"[{V6}]:7003", "joiner": f"[{V6}]:7004"}),
    ):
        await agreed(pair)
        for balancer in pair:
            assert await members(balancer, "address") == expected
            await balancer.until_backend("A", state="up")

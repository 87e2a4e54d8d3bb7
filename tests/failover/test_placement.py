"""Clients go where the published formula says, whoever passes their requests on."""

from collections import Counter

from stickylb import Ring
from tests.harness.clients import addresses, fetch, placement
from tests.harness.engines import each_mix


@each_mix
async def test_two_balancers_agree_whatever_their_order_and_hash_seed(rig):
    apps, clients = await rig.apps("ABCD"), addresses(100)
    first = await rig.prepare(apps).start(PYTHONHASHSEED="1")
    second = await rig.prepare(apps[::-1]).start(PYTHONHASHSEED="2")
    ring = Ring(list("ABCD"))

    expected = {client: ring.owner(client) for client in clients}
    assert await placement(first.url, clients) == expected
    assert await placement(second.url, clients) == expected


async def test_a_school_in_one_network_spreads_and_a_removal_moves_only_its_own(rig):
    a, b, c = await rig.apps("ABC")
    balancer, school = await rig.balancer([a, b, c]), addresses(250)
    before = await placement(balancer.url, school)
    assert min(Counter(before.values())[name] for name in "ABC") > 60

    await balancer.reload(backends=[a.entry(), b.entry()])

    after = await placement(balancer.url, school)
    assert {client for client in school if after[client] != before[client]} == {
        client for client in school if before[client] == "C"
    }


async def test_a_client_behind_changing_trusted_proxies_keeps_one_backend(rig):
    balancer = await rig.balancer(await rig.apps("ABCD"), trusted_proxies=["127.1.0.0/16"])
    ring, headers = Ring(list("ABCD")), {"X-Forwarded-For": "198.51.100.9, 203.0.113.7"}

    for proxy in addresses(20):
        assert (await fetch(balancer.url, proxy, headers=headers)).backend == ring.owner(
            "203.0.113.7"
        )
    for stranger in addresses(20, block=2):
        assert (await fetch(balancer.url, stranger, headers=headers)).backend == ring.owner(
            stranger
        )

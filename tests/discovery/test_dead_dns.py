"""Starting, and restarting in place, while DNS does not answer."""

import pytest

from tests.harness.balancers import command
from tests.harness.clients import addresses, fetch, placement
from tests.harness.dns import FAIL, HANG

ONE, TWO, STRANGER = "127.0.9.1", "127.0.9.2", "127.0.9.66"
DISCOVERY = {"dns": "app.test.:9000", "refresh": "100ms"}
UNREADY = "no pool has a backend with an address: there is no answer for app.test."


@pytest.mark.parametrize("backend", [DISCOVERY, "app.test.:9000"], ids=["dns", "plain"])
async def test_it_is_unready_and_says_why_until_dns_answers(dns, rig, backend):
    await rig.app("A", ONE, 9000)
    dns.names = {"app.test": FAIL}
    balancer = await dns.start(rig.prepare([backend]))

    assert await balancer.readyz() == (503, UNREADY)
    await balancer.until_logged("cannot serve requests", level="error", reason=UNREADY)
    assert not balancer.logged("ready", level="info")
    assert (await fetch(f"{balancer.admin}/healthz")).status == 200

    dns.names["app.test"] = [ONE]
    await balancer.until_logged("ready", level="info")
    assert (await balancer.readyz())[0] == 200
    assert (await fetch(balancer.url)).backend == "A"


async def test_a_lookup_that_hangs_does_not_keep_it_from_saying_why(dns, rig):
    dns.names = {"app.test": HANG}
    balancer = await dns.start(rig.prepare([DISCOVERY]))

    assert await balancer.readyz() == (503, UNREADY)
    planned = await command("plan", balancer.file, "--admin", balancer.admin)
    assert (planned.status, UNREADY in planned.err) == (1, True)


async def test_one_empty_pool_among_others_leaves_it_ready(dns, rig):
    dns.names = {"app.test": FAIL}
    balancer = rig.prepare(
        [await rig.app("A")],
        pools={"empty": {"backends": [DISCOVERY]}},
        routes=[{"path": "/empty", "pool": "empty"}],
    )
    await dns.start(balancer)

    assert (await balancer.readyz())[0] == 200
    assert (await fetch(balancer.url)).backend == "A"
    assert (await fetch(f"{balancer.url}/empty")).status == 503


@pytest.mark.parametrize("death", [FAIL, HANG])
async def test_a_restart_in_place_keeps_the_last_answers(dns, rig, death):
    await rig.app("A", ONE, 9000)
    await rig.app("B", TWO, 9000)
    dns.names = {"app.test": [ONE, TWO], "named.test": [TWO]}
    balancer = rig.prepare(
        [DISCOVERY],
        pools={"named": {"backends": ["named.test.:9000"]}},
        routes=[{"path": "/named", "pool": "named"}],
    )
    await dns.start(balancer)
    before = await placement(balancer.url, addresses(30))
    assert set(before.values()) == {"A", "B"}

    dns.names = dict.fromkeys(dns.names, death)
    await balancer.restart()

    assert (await balancer.readyz())[0] == 200
    assert await placement(balancer.url, addresses(30)) == before
    assert (await fetch(f"{balancer.url}/named")).backend == "B"
    assert not balancer.logged("backend removed") + balancer.logged("cannot serve requests")


async def test_a_restart_in_place_keeps_a_short_name_in_its_search_domain(dns, rig):
    dns.search("svc.test corp.test")
    dns.names = {"app.svc.test": [ONE], "*.corp.test": [STRANGER]}
    balancer = await dns.start(rig.prepare([DISCOVERY | {"dns": "app:9000"}]))

    dns.names["app.svc.test"] = FAIL
    await balancer.restart()
    await dns.looked_up("app.corp.test")
    assert list(await balancer.backends()) == [f"{ONE}:9000"]

    dns.names["app.svc.test"] = [TWO]
    assert await balancer.until_backend(f"{TWO}:9000")

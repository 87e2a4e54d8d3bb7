"""Failures that getaddrinfo hides or raises oddly, and the real changes that look like them."""

import os

import pytest

from tests.harness.balancers import ROOT
from tests.harness.clients import fetch
from tests.harness.dns import AAAA, FAIL, A, Alias
from tests.harness.waiting import until

ONE, TWO, STRANGER = "127.0.9.1", "127.0.9.2", "127.0.9.66"
SIX, OTHER_SIX = "fd00::1", "fd00::2"
# The interpreter of the balancer imports this as it starts.
BREAKS_GETADDRINFO = """
import os, socket

def getaddrinfo(*arguments, real=socket.getaddrinfo, **options):
    if os.path.exists({switch!r}):
        raise {error}
    return real(*arguments, **options)

socket.getaddrinfo = getaddrinfo
"""


async def start(dns, rig, host, **environment):
    balancer = rig.prepare([{"dns": f"{host}:9000", "refresh": "100ms"}])
    return await dns.start(balancer, **environment)


async def pool(balancer):
    return {name.removesuffix(":9000").strip("[]") for name in await balancer.backends()}


async def until_pool(balancer, *ips):
    async def matches():
        return await pool(balancer) == set(ips)

    await until(matches)


@pytest.mark.parametrize(
    ("failing", "record", "kept", "other", "moved"),
    [(A, "A", ONE, SIX, OTHER_SIX), (AAAA, "AAAA", SIX, ONE, TWO)],
    ids=["A", "AAAA"],
)
async def test_a_family_whose_lookup_fails_stays_until_it_is_known_to_be_gone(
    dns, rig, failing, record, kept, other, moved
):
    dns.names = {"app.test": [kept, other]}
    balancer = await start(dns, rig, "app.test.")

    dns.names["app.test", failing] = FAIL
    await dns.looked_up("app.test")
    assert await pool(balancer) == {kept, other}
    (warning,) = await balancer.until_logged("keeping its last answer")
    assert warning["reason"].startswith(f"the {record} lookup failed")

    dns.names["app.test"] = [moved]
    await until_pool(balancer, kept, moved)
    del dns.names["app.test", failing]
    await until_pool(balancer, moved)


@pytest.mark.parametrize("own", [[ONE], Alias("blue.test")], ids=["address", "alias"])
@pytest.mark.parametrize("wildcard", [[STRANGER], Alias("parked.test")], ids=["address", "alias"])
async def test_a_short_name_does_not_fall_through_to_a_wildcard(dns, rig, own, wildcard):
    await rig.app("own", ONE, 9000)
    await rig.app("stranger", STRANGER, 9000)
    dns.search("svc.test corp.test", ndots=5)
    dns.names = {"app.svc.test": own, "*.corp.test": wildcard}
    dns.names |= {"blue.test": [ONE], "parked.test": [STRANGER]}
    balancer = await start(dns, rig, "app")

    for answer in None, FAIL, []:
        dns.names["app.svc.test"] = answer
        await dns.looked_up("app.corp.test")
        assert await pool(balancer) == {ONE}
    assert (await fetch(balancer.url)).backend == "own"
    (warning,) = await balancer.until_logged("write the full name")
    assert (warning["using"], warning["ignored"]) == ("app.svc.test.", "app.corp.test.")

    dns.names["app.svc.test"] = [TWO]
    await until_pool(balancer, TWO)


@pytest.mark.parametrize(("host", "ndots"), [("app.test", 1), ("app", 0)])
async def test_nor_does_a_name_that_answered_as_it_is_written(dns, rig, host, ndots):
    dns.search("corp.test", ndots)
    dns.names = {host: [ONE], "*.corp.test": [STRANGER]}
    balancer = await start(dns, rig, host)

    del dns.names[host]
    await dns.looked_up(f"{host}.corp.test")
    assert await pool(balancer) == {ONE}


async def test_real_changes_in_what_a_short_name_means_are_followed(dns, rig):
    dns.search("svc.test corp.test")
    dns.names = {"*.corp.test": [STRANGER], "blue.test": [TWO], "green.test": [ONE, TWO]}
    balancer = await start(dns, rig, "app")
    assert await pool(balancer) == {STRANGER}

    for answer, ips in [
        ([ONE], [ONE]),
        (Alias("blue.test"), [TWO]),
        (Alias("green.test"), [ONE, TWO]),
        ([SIX], [SIX]),  # The wildcard has an A record, which is not this name's.
        ([ONE], [ONE]),
    ]:
        dns.names["app.svc.test"] = answer
        await until_pool(balancer, *ips)

    with dns.hosts.open("r+") as hosts:
        print(TWO, "app", file=hosts, flush=True)
        await until_pool(balancer, TWO)
        hosts.truncate(0)
        await until_pool(balancer, ONE)
    assert not balancer.logged("write the full name")


@pytest.mark.parametrize(
    "error", ["UnicodeError('label too long')", "RuntimeError('no thread')", "MemoryError()"]
)
async def test_any_error_of_a_lookup_is_logged_and_the_lookups_go_on(dns, rig, tmp_path, error):
    switch, site = tmp_path / "broken", tmp_path / "site"
    site.mkdir()
    text = BREAKS_GETADDRINFO.format(switch=str(switch), error=error)
    (site / "sitecustomize.py").write_text(text)
    dns.names = {"app.test": [ONE]}
    balancer = await start(dns, rig, "app.test.", PYTHONPATH=f"{ROOT}{os.pathsep}{site}")

    switch.touch()
    await balancer.until_logged("keeping its last answer", reason=error)
    assert await pool(balancer) == {ONE}

    dns.names["app.test"] = [TWO]
    switch.unlink()
    await until_pool(balancer, TWO)

"""`route` names the backend that a real request gets, for every kind of key."""

import json
from urllib.parse import quote, urlencode

from tests.harness.balancers import QUICK_HEALTH, command
from tests.harness.clients import addresses, fetch

STICKY = {
    "ip": {},
    "header": {"by": "header:X-User"},
    "query": {"by": "query:room"},
    "path": {"by": "path:/path/{key}"},
    "theirs": {"by": "cookie:SID"},
    "ours": {"by": "cookie", "place": "ip"},
    "none": {"by": "none", "place": "ip"},
    "learned-header": {"by": "header:Mcp-Session-Id", "learn": True, "place": "ip"},
    "learned-cookie": {"by": "cookie:SID", "learn": True, "place": "ip"},
}


async def lookups(url, source, number):
    """Of one client: the pool, what to look up and as what, and how to make the same request."""
    value = f"2001:db8::{number}" if number % 2 else f"zoë {number}"
    ours = (await fetch(f"{url}/ours", source)).headers["Set-Cookie"].partition(";")[0]
    mcp = (await fetch(f"{url}/learned-header/mcp", source)).headers["Mcp-Session-Id"]
    sid = (await fetch(f"{url}/learned-cookie/login", source)).headers["Set-Cookie"].split(";")[0]
    return [
        *((pool, source, "address", "", {}) for pool in STICKY),
        ("header", value, "", "", {"X-User": value}),
        ("query", value, "", f"?room={quote(value)}", {}),
        ("path", value, "", f"/{quote(value)}/ws", {}),
        ("path", f"/path/{quote(value)}", "", f"/{quote(value)}", {}),
        ("theirs", f"id{number}", "", "", {"Cookie": f"SID=id{number}"}),
        ("ours", ours, "", "", {"Cookie": ours}),
        ("learned-header", mcp, "", "", {"Mcp-Session-Id": mcp}),
        ("learned-header", value, "key", "", {"Mcp-Session-Id": value}),
        ("learned-cookie", sid, "", "", {"Cookie": sid}),
    ]


async def test_route_names_what_a_request_gets_before_and_after_grace(rig):
    a, b, c, _ = apps = await rig.apps("ABCD")

    def pools(apps):
        backends = [app.entry() for app in apps]
        return {name: {"backends": backends, "sticky": each} for name, each in STICKY.items()}

    balancer = await rig.balancer(
        sticky={"hold": "10m", "grace": "10m"},
        health=QUICK_HEALTH,
        pools=pools([a, b, c]),
        routes=[{"path": f"/{name}", "pool": name} for name in STICKY],
    )
    clients = {x: await lookups(balancer.url, x, n) for n, x in enumerate(addresses(6))}

    async def compare():
        """Returns the backends that served, and the lookups that named none."""
        served, undecided = set(), set()
        for source, asked in clients.items():
            for pool, key, meaning, rest, headers in asked:
                query = urlencode({"pool": pool, "key": key, "as": meaning})
                route = await balancer.api("GET", f"/route?{query}")
                reply = await fetch(f"{balancer.url}/{pool}{rest}", source, headers=headers)
                served.add(reply.backend)
                if route["backend"] is None:
                    undecided.add(pool)
                else:
                    assert route["backend"] == reply.backend, (pool, key, route["reason"])
        return served, undecided

    async def everywhere(name, **fields):
        for pool in STICKY:
            await balancer.until_backend(name, pool, **fields)

    assert await compare() == (set("ABC"), set())
    await balancer.reload(pools=pools(apps))
    await everywhere("D", usable=True)
    assert await compare() == (set("ABCD"), set())

    # Within grace, holds still reach a backend that fails its probes, but not one that is dead.
    await a.stop()
    b.healthy = False
    await everywhere("A", state="down", released=False)
    await everywhere("B", state="down", released=False)
    assert await compare() == (set("BCD"), {"ours"})  # its cookie leaves it to the address

    await balancer.reload(sticky={"hold": "10m", "grace": "0s"})
    await everywhere("A", released=True)
    await everywhere("B", released=True)
    assert await compare() == (set("CD"), {"ours"})
    assert await compare() == (set("CD"), {"ours"})


async def test_the_command_says_which_is_meant_and_when_an_address_does_not_decide(rig):
    apps = await rig.apps("AB")
    pools = {"c": {"backends": [app.entry() for app in apps], "sticky": {"by": "cookie"}}}
    balancer = await rig.balancer(
        apps, sticky={"by": "header:X-User"}, pools=pools, routes=[{"path": "/c", "pool": "c"}]
    )
    for source in ("-c", balancer.file), ("--admin", balancer.admin):
        for meaning, hashed in ("key", "2001:db8::7"), ("ADDRESS", "2001:db8::"):
            done = await command("route", "2001:db8::7", "--as", meaning, "--json", *source)
            assert json.loads(done.out)["key"] == hashed
        done = await command("route", "127.0.0.1", "--pool", "c", *source)
        assert done.out.startswith("127.0.0.1 -> none: an address does not decide")
    await balancer.api("GET", "/route?key=x&as=cookie", expect=400)

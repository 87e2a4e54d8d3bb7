"""Clients that share or change addresses: headers, query parameters and our cookie."""

from hashlib import sha256

from yarl import URL

from stickylb import Ring
from tests.harness.balancers import QUICK_HEALTH
from tests.harness.clients import addresses, fetch, session

RING = Ring(list("ABCD"))


def cookie(backend, pool="default"):
    return f"stickylb_{pool}={sha256(f'{pool}/{backend}'.encode()).hexdigest()[:16]}"


async def test_a_header_or_a_query_parameter_is_the_key_and_the_address_stands_in(rig):
    apps = await rig.apps("ABCD")
    pools = {"q": {"backends": [app.entry() for app in apps], "sticky": {"by": "query:room"}}}
    balancer = await rig.balancer(
        apps, sticky={"by": "header:X-User"}, pools=pools, routes=[{"path": "/q", "pool": "q"}]
    )
    for number, source in enumerate(addresses(15)):
        key = f"zoë {number}"
        by_header = await fetch(balancer.url, source, headers={"x-user": key})
        by_query = await fetch(f"{balancer.url}/q", source, params={"rooms": "no", "room": key})
        assert by_header.backend == by_query.backend == RING.owner(key)
        empty = await fetch(balancer.url, source, headers={"X-User": ""})
        absent = await fetch(f"{balancer.url}/q?other=1", source)
        assert empty.backend == absent.backend == RING.owner(source)


async def test_a_cookie_spreads_an_office_and_is_honoured_by_a_balancer_that_never_set_it(rig):
    apps = await rig.apps("ABCD")
    sticky = {"by": "cookie"}
    first = await rig.balancer(apps, sticky=sticky, trusted_proxies=["127.0.0.1"])
    options = {"name": "stickylb_POOL", "place": "ip", "max_age": "1h", "same_site": "strict"}
    second = await rig.balancer(apps, sticky=sticky | {"cookie": options}, health=QUICK_HEALTH)

    office = [await fetch(first.url) for _ in range(80)]
    assert {reply.backend for reply in office} == set("ABCD")
    for reply in office:
        expected = f"{cookie(reply.backend)}; Path=/; SameSite=Lax; HttpOnly"
        assert reply.headers.getall("Set-Cookie") == [expected]
    secure = await fetch(first.url, headers={"X-Forwarded-Proto": "https"})
    assert secure.headers["Set-Cookie"].endswith("; Secure")
    placed = await fetch(second.url)
    assert placed.backend == RING.owner("127.0.0.1")
    assert placed.headers["Set-Cookie"].endswith("SameSite=Strict; Max-Age=3600; HttpOnly")

    await second.change("PATCH", "B", {"draining": True})
    for name in "ABCD":
        jar = f"theme=dark; x{cookie('A')}; stickylb_default=stale; {cookie(name)}; z=1"
        reply = await fetch(second.url, headers={"Cookie": jar})
        renewed = reply.headers["Set-Cookie"].partition(";")[0]
        assert (reply.backend, renewed) == (name, cookie(name))
        assert "Set-Cookie" not in (await fetch(first.url, headers={"Cookie": jar})).headers

    apps[2].healthy = False
    await second.until_backend("C", state="down")
    for stale in cookie("gone"), cookie("C"), "stickylb_default=%00", "stickylb_default=":
        replies = [await fetch(second.url, headers={"Cookie": stale}) for _ in range(3)]
        (replacement,) = {reply.backend for reply in replies}
        assert replacement in "AD"
        assert replies[0].headers["Set-Cookie"].startswith(cookie(replacement))
    await second.until_metric("sessions_moved_total", 3, cause="down")

    async with session() as http:
        tunnel = await http.ws_connect(f"{first.url}/ws", headers={"Cookie": cookie("gone")})
        headers = tunnel._response.headers
        assert headers["Set-Cookie"].startswith(cookie(headers["X-Backend"]))
        await tunnel.close()


async def test_a_path_segment_or_an_apps_cookie_is_the_key_and_the_address_stands_in(rig):
    apps = await rig.apps("ABCD")
    pools = {"c": {"backends": [app.entry() for app in apps], "sticky": {"by": "cookie:SID"}}}
    balancer = await rig.balancer(
        apps, sticky={"by": "path:/rooms/{key}"}, pools=pools, routes=[{"path": "/c", "pool": "c"}]
    )
    for number, source in enumerate(addresses(10)):
        for path in f"/rooms/r{number}", f"/rooms/r{number}/ws/1?x=/", f"/r%6Foms/%72{number}/":
            reply = await fetch(URL(balancer.url + path, encoded=True), source)
            assert reply.backend == RING.owner(f"r{number}")
        for jar in f"SID=r{number}", f'a=1;xSID=no; sid=no; SID="r{number}"; SID=later':
            reply = await fetch(f"{balancer.url}/c", source, headers={"Cookie": jar})
            assert reply.backend == RING.owner(f"r{number}")
        for path in "/rooms", "/rooms/", "/roomsx/1", "/x/rooms/1", "/c":
            reply = await fetch(balancer.url + path, source, headers={"Cookie": "SID="})
            assert reply.backend == RING.owner(source)

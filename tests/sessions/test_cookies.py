"""When our own cookie is set, and what that does to a response.

test_cookies_in_chromium.py has the cases that turn on what a browser does.
"""

import json

import pytest
import pytest_asyncio

from stickylb import Ring
from tests.cli.running import cli
from tests.harness.clients import addresses, fetch
from tests.harness.waiting import until
from tests.harness.workers import ENGINES
from tests.sessions.cookie_site import SECURE_HOST, running_site

in_one_loop = pytest.mark.asyncio(loop_scope="module")
RING = Ring(list("ABCD"))
PUBLIC = {"Cache-Control": "public, max-age=60"}
CROSS_SITE = {"Sec-Fetch-Site": "cross-site"}
PAGE = {"Sec-Fetch-Dest": "document"}


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=ENGINES)
async def site(request, tmp_path_factory):
    async with running_site(tmp_path_factory.mktemp("site"), request.param) as site:
        yield site


async def ask(site, path="/", headers=None, **options):
    headers = {"Host": "www.shop.test", **(headers or {})}
    return await fetch(site.balancer.url + path, headers=headers, **options)


async def answered_with(site, response_headers, cookie=None):
    """A request to which the backend replies with these headers."""
    return await ask(site, "/reply", {"Cookie": cookie} if cookie else {}, params=response_headers)


def cookies_set(reply):
    return [header.partition(";")[0] for header in reply.headers.getall("Set-Cookie", ())]


async def new_cookie(site):
    (cookie,) = cookies_set(reply := await ask(site))
    return cookie, reply.backend


@in_one_loop
@pytest.mark.parametrize(
    ("same_site", "method", "headers", "is_set"),
    [
        ("lax", "POST", {}, True),
        ("lax", "POST", {"Sec-Fetch-Site": "same-site"}, True),
        ("lax", "POST", {"Origin": "http://pay.shop.test:8000"}, True),
        ("lax", "POST", {"Origin": "http://a.test", "X-Forwarded-Host": "a.test"}, True),
        ("lax", "POST", {"Origin": "http://a.test", "Sec-Fetch-Site": "same-origin"}, True),
        ("lax", "GET", CROSS_SITE | PAGE, True),
        ("lax", "GET", {"Referer": "http://other.test/"}, True),
        ("lax", "POST", CROSS_SITE | PAGE, False),
        ("lax", "POST", {"Origin": "http://other.test"}, False),
        ("lax", "POST", {"Origin": "null"}, False),
        ("lax", "GET", CROSS_SITE | {"Sec-Fetch-Dest": "iframe"}, False),
        ("lax", "GET", {"Origin": "http://other.test"}, False),
        ("strict", "GET", {"Sec-Fetch-Site": "none"} | PAGE, True),
        ("strict", "GET", {"Referer": "http://shop.test/"}, True),
        ("strict", "GET", CROSS_SITE | PAGE, False),
        ("strict", "GET", {"Referer": "http://other.test/"}, False),
        ("none", "POST", CROSS_SITE | PAGE, True),
    ],
)
async def test_a_cookie_is_set_only_if_the_request_would_have_carried_one(
    site, same_site, method, headers, is_set
):
    await site.serve(cookie={"same_site": same_site})
    reply = await ask(site, "/", headers, method=method)
    assert (reply.status, len(cookies_set(reply))) == (200, is_set)


@in_one_loop
async def test_a_cookie_is_set_only_within_its_path(site):
    await site.serve(cookie={"path": "/app"})
    inside, outside = ["/app", "/app/", "/app/a", "/app?a=b"], ["/", "/apps", "/App", "/?a=/app"]
    assert [path for path in inside + outside if cookies_set(await ask(site, path))] == inside
    assert cookies_set(await ask(site, "/a", {"X-Forwarded-Prefix": "/app"}))


@in_one_loop
async def test_a_host_that_has_https_gets_no_cookie_in_clear_unless_secure_is_off(site):
    async def gets_one(host, scheme="http"):
        return bool(cookies_set(await ask(site, "/", {"Host": host, "X-Forwarded-Proto": scheme})))

    await site.serve()
    assert not await gets_one(SECURE_HOST)
    # Where a proxy in front ends TLS, only a request shows that the host has HTTPS.
    schemes = "http", "https", "http"
    assert [await gets_one("proxied.test", each) for each in schemes] == [True, True, False]
    assert await gets_one("other.test")

    await site.serve(cookie={"secure": False})
    assert await gets_one(SECURE_HOST)


@in_one_loop
async def test_a_session_that_began_where_no_cookie_could_be_set_keeps_its_backend(site):
    await site.serve(cookie={"same_site": "strict"})
    for source in addresses(12):
        login = await ask(site, "/login", CROSS_SITE | PAGE, source=source)
        (session,) = cookies_set(login)
        me = await ask(site, "/me", {"Cookie": session}, source=source)
        assert (me.status, me.backend, len(cookies_set(me))) == (200, RING.owner(source), 1)


@in_one_loop
@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ([], "private"),
        (["public, max-age=60"], "private, max-age=60"),
        (["PUBLIC", "s-maxage=600, immutable"], "private, immutable"),
        (['private="X-A, X-B", max-age=60'], "private, max-age=60"),
        (["private, max-age=60"], "private, max-age=60"),
        (["no-store"], "no-store"),
    ],
)
async def test_only_a_response_that_sets_the_cookie_is_made_private(site, given, sent):
    await site.serve()
    for_cdns = {"CDN-Cache-Control": "max-age=600", "Surrogate-Control": "max-age=600"}
    headers = [*(("Cache-Control", each) for each in given), *for_cdns.items()]

    first = await answered_with(site, headers)
    again = await answered_with(site, headers, *cookies_set(first))

    assert first.headers.getall("Cache-Control") == [sent]
    assert [name for name in for_cdns if name in first.headers] == []
    assert again.headers.getall("Cache-Control", []) == given
    assert {name: again.headers[name] for name in for_cdns} == for_cdns


@in_one_loop
async def test_a_renewal_leaves_most_cacheable_responses_as_they_are(site):
    await site.serve(cookie={"max_age": "1h"})
    cookie, _ = await new_cookie(site)

    for uncacheable in {}, {"Cache-Control": "no-store"}, {"Cache-Control": "private, max-age=9"}:
        reply = await answered_with(site, uncacheable, cookie)
        assert cookies_set(reply) == [cookie]
        assert "; Max-Age=3600" in reply.headers["Set-Cookie"]

    reply = await answered_with(site, PUBLIC, cookie)
    assert (cookies_set(reply), reply.headers["Cache-Control"]) == ([], PUBLIC["Cache-Control"])


@in_one_loop
async def test_a_user_who_gets_only_cacheable_responses_is_renewed_now_and_then(site):
    await site.serve(cookie={"max_age": "1s"})
    cookie, _ = await new_cookie(site)

    async def renewal():
        reply = await answered_with(site, PUBLIC, cookie)
        return cookies_set(reply) == [cookie] and reply

    for _ in range(3):
        assert (await until(renewal, every=0.1)).headers["Cache-Control"] == "private, max-age=60"


@in_one_loop
async def test_an_echo_or_a_deletion_of_our_cookie_is_no_clash(site):
    await site.serve()
    cookie, backend = await new_cookie(site)
    name = cookie.partition("=")[0]

    past = "Expires=Thu, 01 Jan 1970 00:00:00 GMT"
    for header in cookie, f"{name}=", f"{name}=gone; Max-Age=0", f"{name}=gone; {past}":
        reply = await answered_with(site, {"Set-Cookie": header}, cookie)
        assert (reply.backend, reply.headers.getall("Set-Cookie")) == (backend, [header])

    assert await site.warnings() == []


@in_one_loop
async def test_an_origin_that_names_no_host_is_another_site(site):
    await site.serve()
    for origin in "null", "http://[broken":
        assert cookies_set(await ask(site, "/", {"Origin": origin}, method="POST")) == []


@in_one_loop
async def test_nginx_is_not_told_to_store_a_response_with_our_cookie(site):
    await site.serve()
    assert "X-Accel-Expires" not in (await answered_with(site, {"X-Accel-Expires": "60"})).headers


@in_one_loop
async def test_a_cookie_whose_name_only_resembles_ours_is_no_clash(site):
    await site.serve(cookie={"name": "lb"})
    theirs = ["xlb=1", "lbx=2", "LB=3", "a=lb=4"]
    reply = await answered_with(site, [("Set-Cookie", each) for each in theirs])
    *passed, ours = cookies_set(reply)
    assert (passed, ours[:3]) == (theirs, "lb=")


@in_one_loop
async def test_users_of_an_app_whose_cookie_has_our_name_stay_logged_in(site):
    await site.serve(cookie={"name": "SID"})
    for source in addresses(12):
        theirs, ours = cookies_set(await ask(site, "/login"))
        assert (theirs[:4], ours.partition("=")[0]) == ("SID=", f"stickylb_{site.pool}_2")
        me = await ask(site, "/me", {"Cookie": f"{theirs}; {ours}"}, source=source)
        assert (me.status, cookies_set(me)) == (200, [])

    # A user who got the app's cookie before we were there keeps it.
    (ours,) = cookies_set(await ask(site, "/", {"Cookie": theirs}))
    assert ours.startswith(f"stickylb_{site.pool}_2=")
    assert "`by: cookie:SID`" in await site.only_error()


async def test_two_balancers_in_a_row_with_the_default_name_lose_no_user(rig):
    inner = await rig.balancer(await rig.apps("ABC"), sticky={"by": "cookie"})
    backend = {"name": "inner", "address": f"127.0.0.1:{inner.port}"}
    outer = await rig.balancer([backend], sticky={"by": "cookie"})
    unaware = await rig.balancer([backend], sticky={"by": "cookie"})

    for source in addresses(30):
        first = await fetch(outer.url, source)
        again = await fetch(unaware.url, headers={"Cookie": "; ".join(cookies_set(first))})
        assert (again.backend, cookies_set(again)) == (first.backend, [])

    async def warnings():
        return (await outer.status())["warnings"]

    assert [warning["kind"] for warning in await until(warnings)] == ["nested"]
    assert len(await outer.until_logged("its own sticky.cookie.name", level="error")) == 1


@pytest.mark.parametrize(
    ("cookie", "routes", "warns"),
    [
        ({"name": "lb"}, [{"path": "/a"}, {"path": "/b"}], True),
        ({"name": "lb"}, [{"host": "*.a.test", "path": "/a"}, {"host": "www.a.test"}], True),
        ({"name": "lb", "domain": "a.test"}, [{"host": "x.a.test"}, {"host": "y.a.test"}], True),
        ({"name": "lb"}, [{"host": "x.a.test"}, {"host": "y.a.test"}], False),
        ({}, [{"path": "/a"}, {"path": "/b"}], False),
    ],
    ids=["paths", "wildcard", "domain", "hosts", "default-name"],
)
def test_check_warns_of_a_shared_name_only_where_cookies_meet(tmp_path, cookie, routes, warns):
    names = "shop", "blog"
    config = {
        "sticky": {"by": "cookie", "cookie": cookie},
        "pools": {name: {"backends": ["127.0.0.1:9001"]} for name in names},
        "routes": [route | {"pool": name} for route, name in zip(routes, names, strict=True)],
    }
    (tmp_path / "lb.yaml").write_text(json.dumps(config))

    checked = cli("check", "-c", tmp_path / "lb.yaml")

    assert (checked.status, "pools shop and blog" in checked.err) == (0, warns)
    assert "overwrites" not in checked.out

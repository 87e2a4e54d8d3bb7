"""`allow`: no spelling of a guarded host or path gets round it."""

import pytest

from stickylb.settings import Listener, Route
from tests.harness.stage import UPGRADE, get, request

OFFICE = ("127.20.0.0/16", "2001:db8::/32")
INSIDER = "127.20.3.4"
ADMIN = Route("default", path="/admin", allow=OFFICE)
FORBIDDEN = 403, "this client's address is not allowed here"
SPELLINGS = b"""
    /admin /admin/ /admin/x /admin?x /admin#x /ADMIN /admin. /admin%20 /admin%00.png /admin%3Fx
    //admin ///admin// /./admin /x/../admin /../admin /x/y/../../admin/z /admin/../admin /admin/..
    /%61dmin /%2561dmin /%25252525252561dmin /%2Fadmin /admin%2fx /x/%2e%2e/admin /x%2F..%2Fadmin
    /x/.%2E/admin /x//../admin /\\admin /x\\..\\admin /admin\\x /%5cadmin /ad%09min /admin\xa0
    /admin;a /admin;a/x /;a/admin /x/..;/admin /.;/admin /;a%2Fb/admin /admin%3Bx //host/admin
    /%EF%BD%81dmin /adm%C4%B1n http://h/admin HTTP://u@h:1//admin http://h/x/../admin
""".split()


def refuses(stage, head, **client):
    return stage.connect(**client).send(head).refusal() == FORBIDDEN


def on(host, target=b"/"):
    return b"GET %b HTTP/1.1\r\nHost: %b\r\n\r\n" % (target, host)


@pytest.mark.parametrize("target", SPELLINGS)
def test_every_spelling_is_refused_to_outsiders_and_crosses_for_insiders(stage, target):
    assert refuses(stage.start(routes=(ADMIN,)), get(target))
    assert not stage.backend.was_dialled()
    sent, _ = stage.cross(get(target), source=INSIDER)
    assert sent.startswith(b"GET %b " % target) or not target.startswith(b"/")


def test_what_only_looks_like_the_guarded_path_is_served(stage):
    stage.start(routes=(ADMIN,))
    for (
        target
    ) in b"/ /administrator /x/admin /admin.css /?/admin /x?../admin /x/../y /a%2Fb".split():
        assert stage.cross(get(target))[1].startswith(b"HTTP/1.1 200")


def test_the_log_names_the_guard_and_an_upgrade_is_no_way_in(stage):
    assert refuses(stage.start(routes=(ADMIN,)), UPGRADE.replace(b"/ws", b"//admin/ws"))
    (line,) = stage.logged("request")
    assert (line["status"], line["guard"], line["backend"]) == (403, "/admin", "")


@pytest.mark.parametrize("host", ["admin.test", "*.test"])
def test_no_spelling_of_a_host_gets_round_it(stage, host):
    stage.start(routes=(Route("default", host=host, allow=OFFICE),))
    odd = b"admin.test:x", b"admin.test:1:2", b"admin%2Etest", b"admin.test,h", b"admin.test..", b""
    for spelling in b"admin.test", b"ADMIN.Test", b"admin.test.:8080", b"admin.test:", *odd:
        assert refuses(stage, on(spelling))
    assert refuses(stage, on(b"h", b"http://Admin.test./"))
    assert stage.cross(on(b"admin.test.example"))


def test_an_earlier_route_that_is_wider_makes_no_exception(stage):
    stage.start(routes=(Route("default", host="h"), Route("default", path="/admin"), ADMIN))
    assert refuses(stage, get(b"/admin"))
    assert refuses(stage, on(b"other", b"/admin"))


def test_a_route_inside_the_guarded_one_is_guarded_too(stage):
    inner = Route("default", path="/admin/export"), Route("default", host="a", path="/api")
    stage.start(routes=(*inner, ADMIN, Route("default", host="a", allow=OFFICE)))
    for head in get(b"/admin/export"), on(b"a", b"/api"):
        assert refuses(stage, head)
        assert stage.cross(head, source=INSIDER)


def test_a_route_that_matches_everything_guards_only_what_is_left_to_it(stage):
    stage.start(routes=(Route("default", path="/hook"), Route("default", allow=OFFICE)))
    assert stage.cross(get(b"/hook"))
    for target in b"/", b"/hooks", b"/hook/../x":
        assert refuses(stage, get(target))


def test_an_inner_route_with_its_own_allow_is_an_exception_that_cannot_be_left(stage):
    metrics = Route("default", path="/admin/metrics", allow=("127.30.0.0/16",))
    opened = Route("default", path="/admin/open/in"), Route("default", path="/admin/open", allow=())
    stage.start(routes=(*opened, metrics, ADMIN))
    for target in b"/admin/open", b"/admin/open/in", b"/admin/open/a%20b;c":
        assert stage.cross(get(target))
    for target in b"/admin/open/../x", b"/admin/open/%2e%2e;/x", b"/%61dmin/OPEN", b"/admin/opens":
        assert refuses(stage, get(target))
    assert stage.cross(get(b"/admin/metrics"), source="127.30.0.1")
    assert refuses(stage, get(b"/admin/metrics"), source=INSIDER)
    assert refuses(stage, get(b"/admin/metrics/.."), source="127.30.0.1")


def test_another_prefix_is_no_way_to_the_same_backends_path(stage):
    stage.backend = origin = stage.origin()
    routes = (
        Route("default", path="/shop/admin", strip_prefix="/shop", allow=OFFICE),
        *(Route("default", path=path, strip_prefix=True) for path in ("/shop", "/v2")),
        Route("blog", path="/blog", strip_prefix=True),
    )
    stage.start(pools={"default": [origin], "blog": [origin]}, routes=routes)
    for target in b"/shop/admin /admin /v2/admin /shop//x/admin /shop/../admin /v2/%41dmin".split():
        assert refuses(stage, get(target))
    for target in b"/shop/shop/admin", b"/v2/v2/admin", b"/v2/shop/admin":  # as with a root_path
        assert refuses(stage, get(target))
    for target in b"/shop/cart", b"/v2", b"/blog/admin", b"/shop/shop":
        assert stage.cross(get(target))


def test_an_open_route_that_strips_its_path_does_not_open_the_guarded_one(stage):
    static = Route("default", path="/admin/static", strip_prefix=True, allow=())
    assert refuses(stage.start(routes=(static, ADMIN)), get(b"/admin/static/admin"))
    assert stage.cross(get(b"/admin/static/a.css"))


def test_two_mounts_of_one_pool_can_each_have_their_own_insiders(stage):
    tenants = {"/one": "127.21.0.1", "/two": "127.22.0.1"}
    guarded = (
        Route("default", path=f"{path}/admin", strip_prefix=path, allow=(f"{ip}/32",))
        for path, ip in tenants.items()
    )
    stage.start(routes=(*guarded, *(Route("default", path=p, strip_prefix=True) for p in tenants)))
    assert stage.cross(get(b"/one/admin"), source=tenants["/one"])
    assert refuses(stage, get(b"/two/admin"), source=tenants["/one"])


def test_an_odd_path_is_served_where_no_path_is_guarded(stage):
    stage.backend = origin = stage.origin()
    routes = Route("default", host="www"), Route("p", path="/p"), Route("default", allow=OFFICE)
    stage.start(pools={"default": [origin], "p": [origin]}, routes=routes)
    for head in on(b"www", b"//img/../a.png"), get(b"/p/a/../b"):
        assert stage.cross(head)
    assert refuses(stage, get(b"//img/../a.png"))


def test_only_a_trusted_proxy_can_say_that_its_client_is_inside(stage):
    stage.start(routes=(ADMIN,), trusted_proxies=("127.20.0.9/32",))

    def said(chain):
        return get(b"/admin", b"X-Forwarded-For: " + chain)

    assert refuses(stage, said(INSIDER.encode()))
    for chain in b"192.0.2.1", b"127.20.0.1, 192.0.2.1":
        assert refuses(stage, said(chain), source="127.20.0.9")
    for chain in b"2001:db8::5", b"::ffff:127.20.0.1":
        assert stage.cross(said(chain), source="127.20.0.9")


def test_a_reload_shuts_out_a_connection_that_is_open(stage):
    stage.start(listeners=[Listener("::", 0)], routes=(ADMIN,))
    assert stage.cross(get(b"/admin"), source=INSIDER)
    client = stage.connect(source=INSIDER)
    stage.change(routes=(Route("default", allow=("10.0.0.0/8",)),))
    assert client.send(request()).refusal() == FORBIDDEN

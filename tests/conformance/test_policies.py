"""Timeouts, limits and headers: the top level's, then the pool's, then the route's."""

import re

import pytest

from stickylb.settings import (
    Computed,
    Headers,
    Limits,
    Listener,
    Pool,
    PoolTimeouts,
    RequestLimits,
    Route,
    RouteTimeouts,
    Timeouts,
)
from tests.harness.stage import GET, OK, SWITCHED, UPGRADE, get, post, request, values

ROUTES = Route("app", path="/app/own"), Route("app", path="/app")
PROXY = ("127.0.0.9/32",)
SOURCES = "client", "scheme", "host", "port", "backend", "forwarded"
ALL = {f"X-{source}": Computed(source) for source in SOURCES}


def start(stage, pool=None, route=None, **top):
    """/ is the default pool's, /app another's, and /app/own that one's through its own route."""
    stage.backend = origin = stage.origin()
    routes = Route("app", path="/app/own", **route or {}), ROUTES[1]
    own = {"app": Pool(**pool or {})}
    return stage.start(pools={"default": [origin], "app": [origin]}, routes=routes, own=own, **top)


def test_a_response_has_the_time_that_the_nearest_level_gives(stage):
    pool, route = {"timeouts": PoolTimeouts(response=0.1)}, {"timeouts": RouteTimeouts(response=60)}
    start(stage, pool, route)
    patient = [stage.ask(get(target)) for target in (b"/", b"/app/own")]
    assert stage.ask(get(b"/app"))[0].refusal()[0] == 504
    for client, backend in patient:
        backend.send(OK)
        client.expect(OK)


def test_a_pool_has_its_own_time_to_connect(stage):
    own = {"default": Pool(timeouts=PoolTimeouts(connect=0.1))}
    stage.start(stage.unresponsive(), own=own, timeouts=Timeouts(connect=600))
    assert stage.connect().send(GET).refusal()[0] == 502


def test_an_idle_tunnel_follows_its_own_routes_timeout_through_a_reload(stage):
    start(stage, route={"timeouts": RouteTimeouts(tunnel=3600)})
    tunnels = []
    for path in b"/app/own", b"/app":
        client, backend = stage.ask(UPGRADE.replace(b"/ws", path))
        backend.send(SWITCHED)
        tunnels.append((client.expect(SWITCHED), backend))
    stage.settle()
    stage.change(timeouts=Timeouts(tunnel=0.2))
    assert tunnels[1][0].ended() == b""
    tunnels[0][0].send(b"b")
    tunnels[0][1].expect(b"b")


def test_a_body_limit_can_be_lowered_and_turned_off(stage):
    pool, route = {"limits": RequestLimits(body=5)}, {"limits": RequestLimits(body=None)}
    start(stage, pool, route, limits=Limits(body=10))

    def upload(target, size):
        return post(size).replace(b"/ ", target + b" ") + bytes(size)

    for target, size in (b"/", 11), (b"/app", 6):
        assert stage.connect().send(upload(target, size)).refusal()[0] == 413
    for target, size in (b"/", 10), (b"/app", 5), (b"/app/own", 1000):
        client, backend = stage.ask(upload(target, size))
        backend.expect(bytes(size)).send(OK).close()
        client.expect(OK)


def test_each_level_that_gives_a_rate_counts_apart(stage):
    pool = {"limits": RequestLimits(client_rate=(2, 3600))}
    route = {"limits": RequestLimits(client_rate=(3, 3600))}
    start(stage, pool, route, limits=Limits(client_rate=(1, 3600)))
    for target, most in (b"/", 1), (b"/app", 2), (b"/app/own", 3):
        for _ in range(most):
            stage.cross(get(target), source="127.14.0.1")
        assert stage.connect(source="127.14.0.1").send(get(target)).refusal()[0] == 429


@pytest.mark.parametrize(
    ("block", "plain", "odd"),
    [
        (1, b"/app/own", b"/app/%6Fwn"),
        (2, b"/app/own", b"/app//own;a"),
        (3, b"/app", b"/app/own/.."),
    ],
)
def test_no_spelling_gets_round_a_routes_rate(stage, block, plain, odd):
    once, often = (RequestLimits(client_rate=(count, 3600)) for count in (1, 99))
    outer, inner = (once, often) if plain == b"/app" else (often, once)
    start(stage, {"limits": outer}, {"limits": inner}).cross(get(plain), source=f"127.14.{block}.1")
    assert stage.connect(source=f"127.14.{block}.1").send(get(odd)).refusal()[0] == 429
    assert stage.cross(get(odd), source=f"127.14.{block}.2")


def test_routes_that_inherit_a_rate_share_it(stage):
    start(stage, limits=Limits(client_rate=(2, 3600)))
    for target in b"/", b"/app":
        stage.cross(get(target), source="127.14.0.2")
    assert stage.connect(source="127.14.0.2").send(get(b"/app/own")).refusal()[0] == 429


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (b"/", [[b"top"], [b"top"], [b"top"]]),
        (b"/app", [[b"top"], [b"pool"], []]),
        (b"/app/own", [[b"top"], [b"127.0.0.1"], [b"route"]]),
    ],
)
def test_headers_merge_by_name_whatever_its_case(stage, target, expected):
    def both(headers):
        return {"headers": Headers(headers, headers)}

    pool, route = both({"b": "pool", "C": None}), both({"B": Computed("client"), "c": "route"})
    start(stage, pool, route, **both({"A": "top", "B": "top", "C": "top"}))
    theirs = OK.replace(b"OK\r\n", b"OK\r\nB: backend\r\nC: backend\r\n")
    for head in stage.cross(get(target, b"B: client", b"C: client"), theirs):
        assert [values(head, name) for name in (b"A", b"B", b"C")] == expected


def computed(head):
    return {source: b", ".join(values(head, b"X-" + source.encode())) for source in SOURCES}


def test_computed_values_say_what_we_saw_and_not_what_a_client_claims(stage):
    stage.start(headers=Headers(ALL, ALL))
    claims = b"X-client: 1.1.1.1", b"X_client: 2", b"X-Forwarded-Port: 1", b"X-Forwarded-Host: x"
    sent, got = stage.cross(
        request(*claims).replace(b"Host: h", b"Host: h:8", 1), source="127.0.0.7"
    )
    assert b"X_client" not in sent
    for head in sent, got:
        assert computed(head) == {
            "client": b"127.0.0.7",
            "scheme": b"http",
            "host": b"h:8",
            "port": b"%d" % stage.ports[0],
            "backend": b"A",
            "forwarded": b'for=127.0.0.7;host="h:8";proto=http',
        }


def test_computed_values_believe_a_trusted_proxy(stage):
    stage.start(headers=Headers(ALL), trusted_proxies=PROXY)
    said = b"For: 2001:db8::1", b"Proto: https", b"Host: a.test, b", b"Port: 443"
    sent, _ = stage.cross(request(*(b"X-Forwarded-" + x for x in said)), source="127.0.0.9")
    assert computed(sent) == {
        "client": b"2001:db8::1",
        "scheme": b"https",
        "host": b"a.test",
        "port": b"443",
        "backend": b"A",
        "forwarded": b'for="[2001:db8::1]";host="a.test";proto=https',
    }


def test_the_port_is_the_one_that_a_proxy_header_names(stage):
    listener = Listener("127.0.0.1", 0, proxy_protocol=True)
    stage.start(listeners=[listener], headers=Headers(ALL), trusted_proxies=PROXY)
    sent, _ = stage.cross(b"PROXY TCP4 192.0.2.1 192.0.2.2 5 4443\r\n" + GET, source="127.0.0.9")
    assert computed(sent)["port"] == b"4443"


def test_a_host_cannot_add_to_the_forwarded_header(stage):
    stage.start(headers=Headers(ALL))
    sent, _ = stage.cross(GET.replace(b"Host: h", b'Host: h";for=10.0.0.1;a="'))
    assert computed(sent)["forwarded"] == b"for=127.0.0.1;proto=http"


def test_a_request_that_fails_over_names_the_backend_that_gets_it(stage):
    first, second = stage.origin(), stage.origin()
    stage.start(first, second, headers=Headers({"Host": Computed("backend")}))
    client = stage.connect().send(GET)
    failing = first.accept()
    assert values(failing.head(), b"Host") == [b"A"]
    failing.close()
    serving = second.accept()
    assert values(serving.head(), b"Host") == [b"B"]
    serving.send(OK)
    client.expect(OK)


def test_each_request_gets_a_new_id_that_all_three_see(stage):
    stage.start(request_id=True)
    theirs, ids = OK.replace(b"OK\r\n", b"OK\r\nx-request-id: the backend's\r\n"), []
    for _ in range(2):
        sent, got = stage.cross(request(b"X-Request-Id: mine"), theirs)
        assert values(sent, b"X-Request-Id") == values(got, b"X-Request-Id")
        ids += [each.decode() for each in values(got, b"X-Request-Id")]
    assert [line["request_id"] for line in stage.logged("request")] == ids
    assert len({each for each in ids if re.fullmatch("[0-9a-f]{32}", each)}) == 2


@pytest.mark.parametrize(
    ("theirs", "is_kept"), [(b"Root=1-a;b,c", True), (b"a b", False), (b"x" * 201, False)]
)
def test_a_trusted_proxys_id_is_kept_if_it_is_one(stage, theirs, is_kept):
    stage.start(request_id=True, trusted_proxies=PROXY)
    for head in stage.cross(request(b"X-Request-Id: " + theirs), source="127.0.0.9"):
        (ours,) = values(head, b"X-Request-Id")
        assert (ours == theirs) is is_kept


@pytest.mark.parametrize("head", [GET, request(b"no colon"), GET.replace(b": h", b": h/")])
def test_our_own_responses_have_an_id_too(stage, head):
    stage.start(stage.origin(listening=False), request_id=True)
    (ours,) = values(stage.connect().send(head).head(), b"X-Request-Id")
    assert [line["request_id"] for line in stage.logged("request")] == [ours.decode()]


def test_without_the_key_an_id_crosses_like_any_header(stage):
    sent, got = stage.start().cross(request(b"X-Request-Id: mine"))
    assert (values(sent, b"X-Request-Id"), values(got, b"X-Request-Id")) == ([b"mine"], [])


def test_an_id_can_go_under_another_name(stage):
    sent, _ = stage.start(headers=Headers({"X-Trace": Computed("request_id")})).cross()
    assert values(sent, b"X-Trace") == [stage.logged("request")[0]["request_id"].encode()]
    assert not values(sent, b"X-Request-Id")


@pytest.mark.parametrize(
    ("name", "headers", "client", "chain"),
    [
        ("x-real-ip", [b"X-Real-IP: 192.0.2.1"], "192.0.2.1", b"192.0.2.1, 127.0.0.9"),
        ("x-real-ip", [b"X-Forwarded-For: 6.6.6.6"], "127.0.0.9", b"6.6.6.6, 127.0.0.9"),
        ("x-real-ip", [b"X-Real-IP: nobody"], "127.0.0.9", b"127.0.0.9"),
        ("x-who", [b"X-Who: 6.6.6.6", b"x-who: 192.0.2.1:5"], "192.0.2.1", b"192.0.2.1, 127.0.0.9"),
        (
            "forwarded",
            [b'Forwarded: for=6.6.6.6;a=", proto=https;For="[2001:db8::1]:5"'],
            "2001:db8::1",
            b"2001:db8::1, 127.0.0.9",
        ),
        (
            "forwarded",
            [b'Forwarded: host="a\\",for=6.6.6.6;x=";for=192.0.2.1;b=",for=6.6.6.6;"'],
            "192.0.2.1",
            b"192.0.2.1, 127.0.0.9",
        ),
        ("forwarded", [b"Forwarded: for=6.6.6.6, proto=https"], "127.0.0.9", b"127.0.0.9"),
    ],
)
def test_client_ip_header_names_the_client(stage, name, headers, client, chain):
    stage.start(client_ip_header=name, trusted_proxies=PROXY)
    sent, _ = stage.cross(request(*headers), source="127.0.0.9")
    assert values(sent, b"X-Forwarded-For") == [chain]
    untrusted, _ = stage.cross(request(*headers))
    assert not values(untrusted, name.encode())
    assert [line["client"] for line in stage.logged("request")] == [client, "127.0.0.1"]


@pytest.mark.parametrize(
    ("wanted", "sent"), [("x-real-ip", "X-Forwarded-For"), ("x-forwarded-for", "X-Real-IP")]
)
def test_a_proxy_that_names_the_client_in_another_header_is_logged_once(last_stage, wanted, sent):
    last_stage.start(client_ip_header=wanted, trusted_proxies=PROXY)
    for more in b"A: 1", b"B: 1":
        last_stage.cross(request(b"%b: 192.0.2.1" % sent.encode(), more), source="127.0.0.9")
    (complaint,) = last_stage.complaints()
    assert f"`client_ip_header: {sent}`" in complaint

"""Which pool serves a request."""

import random

import pytest

from stickylb.settings import Route
from tests.harness.stage import GET, OK, closing

ROUTES = (
    Route("both", host="*.example.com", path="/chat"),
    Route("host", host="www.example.com"),
    Route("path", path="/api/v1"),
)


@pytest.mark.parametrize(
    ("host", "target", "pool"),
    [
        (b"www.example.com", b"/chat", "both"),
        (b"a.b.example.com", b"/chat/1", "both"),
        (b"A.Example.COM.:8080", b"/chat?a", "both"),
        (b"h", b"http://a.example.com/chat", "both"),
        (b"www.example.com", b"/chatter", "host"),
        (b"www.example.com", b"/api/v1", "host"),
        (b"[::1]:80", b"/api/v1/", "path"),
        (b"example.com", b"/chat", "default"),
        (b"notexample.com", b"/chat", "default"),
        (b"h", b"/api/v10", "default"),
        (b"h", b"/API/v1", "default"),
        (b"h", b"/api%2Fv1", "default"),
        (b"", b"/?/api/v1", "default"),
    ],
)
def test_the_first_route_that_matches_wins(stage, host, target, pool):
    pools = {name: [stage.origin()] for name in ("default", "both", "host", "path")}
    client = stage.start(pools=pools, routes=ROUTES).connect()
    client.send(b"GET %b HTTP/1.1\r\nHost: %b\r\n\r\n" % (target, host))
    pools[pool][0].asked().send(OK)
    client.expect(OK)


def first_match(routes, host, path):
    """The rule as the manual gives it."""
    for route in routes:
        wanted = route.host or host
        is_its_host = wanted == host or (wanted[0] == "*" and host.endswith(wanted[1:]))
        if is_its_host and f"{path}/".startswith(f"{route.path or ''}/"):
            return route.pool
    return "default"


@pytest.mark.parametrize("count", [5, 50, 5000])
def test_any_number_of_routes_match_as_if_tried_in_order(stage, count):
    rng = random.Random(count)

    def host():
        return ".".join(rng.choices("abc", k=rng.randint(1, 3 if count < 99 else 6)))

    def path():
        return "".join(rng.choices(["/a", "/b", "/ab", "/"], k=rng.randint(0, 3))) + "/a"

    def route():
        its_host = rng.choice([host(), host(), f"*.{host()}", None])
        return Route(rng.choice("pqr"), its_host, rng.choice([path(), path(), None]))

    routes = tuple(each for _ in range(count) if (each := route()).host or each.path)
    origin = stage.origin()
    stage.start(pools={name: [origin] for name in ("default", *"pqr")}, routes=routes)
    asked, client = [(host(), path()) for _ in range(200)], stage.connect()
    for its_host, its_path in asked:
        client.send(f"GET {its_path} HTTP/1.1\r\nHost: {its_host}\r\n\r\n".encode())
        origin.asked().send(closing(OK)).close()
        client.expect(OK)
    served = [line["pool"] for line in stage.logged("request")]
    assert served == [first_match(routes, *each) for each in asked]
    assert len(set(served)) > 1


def test_one_connection_reaches_several_pools_and_none_stands_in_for_another(stage):
    pools = {"default": [stage.origin()], "path": [stage.origin(listening=False)]}
    client = stage.start(pools=pools, routes=ROUTES[2:]).connect().send(GET)
    pools["default"][0].asked().send(OK)
    client.expect(OK).send(GET.replace(b"/ ", b"/api/v1 "))
    assert client.refusal() == (502, "no backend could be reached")


def test_without_a_default_pool_the_rest_is_a_404(stage):
    stage.start(pools={"path": [stage.origin()]}, routes=ROUTES[2:])
    assert stage.connect().send(GET).refusal() == (404, "no route matches this request")

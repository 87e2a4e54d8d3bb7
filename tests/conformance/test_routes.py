"""Which pool serves a request."""

import pytest

from stickylb.settings import Route
from tests.harness.stage import GET, OK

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


def test_one_connection_reaches_several_pools_and_none_stands_in_for_another(stage):
    pools = {"default": [stage.origin()], "path": [stage.origin(listening=False)]}
    client = stage.start(pools=pools, routes=ROUTES[2:]).connect().send(GET)
    pools["default"][0].asked().send(OK)
    client.expect(OK).send(GET.replace(b"/ ", b"/api/v1 "))
    assert client.refusal() == (502, "no backend could be reached")


def test_without_a_default_pool_the_rest_is_a_404(stage):
    stage.start(pools={"path": [stage.origin()]}, routes=ROUTES[2:])
    assert stage.connect().send(GET).refusal() == (404, "no route matches this request")

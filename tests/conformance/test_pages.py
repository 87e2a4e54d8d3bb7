"""`error_page` and `maintenance`."""

import socket

import pytest

from stickylb.settings import Headers, Limits, Listener, Pool, Route, Timeouts
from tests.harness.stage import GET, SWITCHED, UPGRADE, get, post, request, values

PAGE = "<h1>Zurück in 5 Minuten</h1>".encode()
WITH_PAGE = {"error_page": "/page", "pages": {"/page": PAGE, "/other": b"<p>other"}}
HTML = b"Accept: text/html,application/xml;q=0.9,*/*;q=0.8"
CLOSED = 503, "the service is down for maintenance"


@pytest.mark.parametrize("accept", [HTML, b"Accept: a/b, TEXT/HTML ; level=1; q=0.01"])
def test_a_browser_gets_the_page_and_no_cache_keeps_it(stage, accept):
    cached = Headers(response={"Cache-Control": "max-age=600"})
    stage.start(stage.origin(listening=False), headers=cached, **WITH_PAGE)
    client = stage.connect().send(request(accept))
    head = client.head()
    assert (head[9:12], client.rest()) == (b"502", PAGE)
    assert values(head, b"Content-Type") == [b"text/html; charset=utf-8"]
    assert values(head, b"Content-Length") == [b"%d" % len(PAGE)]
    assert values(head, b"Cache-Control") == [b"no-store"]


@pytest.mark.parametrize(
    "accept", [b"*/*", b"text/htmlx", b"text/html;q=0", b"text/html; q=0.00, a"]
)
def test_a_program_gets_the_reason(stage, accept):
    stage.start(stage.origin(listening=False), **WITH_PAGE)
    refusal = stage.connect().send(request(b"Accept: " + accept)).refusal()
    assert refusal == (502, "no backend could be reached")


def test_the_page_stands_for_a_timeout_but_not_for_a_4xx_or_a_backends_own_error(stage):
    stage.start(limits=Limits(body=1), **WITH_PAGE)
    assert stage.connect().send(post(2, HTML)).refusal()[1] == "the request's body is too large"
    theirs = b"HTTP/1.1 503 No\r\nContent-Length: 0\r\n\r\n"
    assert stage.cross(request(HTML), theirs)[1] == theirs
    stage.change(timeouts=Timeouts(response=0.1))
    assert stage.ask(request(HTML))[0].refusal() == (504, PAGE.decode())


def test_a_connection_past_the_limit_gets_the_page_if_it_asks_for_it_in_time(stage):
    stage.start(limits=Limits(connections=1), **WITH_PAGE).ask()
    plain = 503, "the balancer has too many connections"
    silent, slow = stage.connect(), stage.connect().send(request(HTML)[:-2])
    assert stage.connect().send(request(HTML)).refusal() == (503, PAGE.decode())
    assert stage.connect().send(GET).refusal() == plain
    assert (silent.refusal(), slow.refusal()) == (plain, plain)
    leaving = stage.connect()
    leaving.socket.shutdown(socket.SHUT_WR)
    assert leaving.refusal() == plain
    assert stage.refusals() == {"connections": 5}


def test_a_head_request_gets_no_body(stage):
    stage.start(maintenance=True, **WITH_PAGE)
    client = stage.connect().send(request(HTML, line=b"HEAD / HTTP/1.1"))
    assert (values(client.head(), b"Content-Length"), client.rest()) == ([b"%d" % len(PAGE)], b"")


def test_one_pool_is_in_maintenance_with_its_own_page(stage):
    stage.backend = origin = stage.origin()
    own = {"app": Pool(error_page="/other", maintenance=True)}
    pools, routes = {"default": [origin], "app": [origin]}, (Route("app", path="/app"),)
    stage.start(pools=pools, routes=routes, own=own, **WITH_PAGE)
    assert stage.connect().send(get(b"/app", HTML)).refusal() == (503, "<p>other")
    assert values(stage.connect().send(get(b"/app")).head(), b"Retry-After") == [b"30"]
    assert stage.refusals() == {"maintenance": 2}
    assert stage.cross()


def test_maintenance_takes_nothing_new_and_cuts_nothing_that_is_open(stage):
    stage.start(listeners=[Listener("127.0.0.1", 0), Listener("127.0.0.1", 0, tcp="default")])
    client, backend = stage.ask(UPGRADE)
    backend.send(SWITCHED)
    client.expect(SWITCHED)
    stage.change(maintenance=True)
    assert stage.connect().send(GET).refusal() == CLOSED
    assert stage.connect(1).ended() == b""
    assert not stage.backend.was_dialled()
    client.send(b"still here")
    backend.expect(b"still here")

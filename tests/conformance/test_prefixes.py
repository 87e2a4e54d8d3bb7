"""`strip_prefix`: what the backend gets, and what its redirects become."""

import pytest

from stickylb.settings import Headers, Listener, Route
from tests.harness.stage import OK, SWITCHED, UPGRADE, closing, get, values

APP = Route("default", path="/app", strip_prefix=True)
PROXY = ("127.0.0.9/32",)


def redirect(location):
    return b"HTTP/1.1 302 Found\r\nlocation: %b\r\nContent-Length: 0\r\n\r\n" % location


@pytest.mark.parametrize(
    ("target", "stripped"),
    [
        (b"/app", b"/"),
        (b"/app?x", b"/?x"),
        (b"/app/", b"/"),
        (b"/app/app/a%2Fb;c//../d?e=/app&f=%20+", b"/app/a%2Fb;c//../d?e=/app&f=%20+"),
        (b"/app//\xff?\xc3\xa9", b"//\xff?\xc3\xa9"),
        (b"http://h/app/x", b"/x"),
    ],
)
def test_the_rest_of_the_target_crosses_unchanged(stage, target, stripped):
    sent, _ = stage.start(routes=(APP,)).cross(get(target, b"X-Forwarded-Prefix: /mine"))
    assert sent.startswith(b"GET %b HTTP/1.1\r\n" % stripped)
    assert values(sent, b"X-Forwarded-Prefix") == [b"/app"]


def test_other_routes_are_left_alone(stage):
    sent, got = stage.start(routes=(APP,)).cross(get(b"/apple"), redirect(b"/x"))
    assert sent.startswith(b"GET /apple ")
    assert (values(sent, b"X-Forwarded-Prefix"), values(got, b"Location")) == ([], [b"/x"])


def test_a_route_can_strip_only_the_start_of_its_path(stage):
    stage.start(routes=(Route("default", path="/app/admin", strip_prefix="/app"),))
    sent, got = stage.cross(get(b"/app/admin"), redirect(b"/login"))
    assert sent.startswith(b"GET /admin ")
    assert values(got, b"Location") == [b"/app/login"]


def test_a_request_that_is_sent_again_is_stripped_once(stage):
    first, second = stage.origin(), stage.origin()
    stage.start(first, second, routes=(APP,)).connect().send(get(b"/app/app/x"))
    first.asked().close()
    sent = second.accept().head()
    assert sent.startswith(b"GET /app/x ")
    assert values(sent, b"X-Forwarded-Prefix") == [b"/app"]


def test_a_websocket_is_stripped_too(stage):
    client = stage.start(routes=(APP,)).connect().send(UPGRADE.replace(b"/ws", b"/app/ws"))
    backend = stage.backend.accept()
    assert backend.head().startswith(b"GET /ws ")
    backend.send(SWITCHED + b"hello")
    client.expect(SWITCHED + b"hello")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (b"/", b"/app/"),
        (b"/login?next=/x#y", b"/app/login?next=/x#y"),
        (b"/apple", b"/app/apple"),
        (b"/\xe9", b"/app/\xe9"),
        (b"http://h/x/", b"http://h/app/x/"),
        (b"HTTP://H:80", b"HTTP://H:80/app/"),
        (b"//h/x", b"//h/app/x"),
        *((same, same) for same in (b"/app", b"/app/x", b"/app?x", b"http://h/app/x", b"")),
        *((same, same) for same in (b"x", b"../x", b"?x", b"mailto:a@h", b"app://h/x")),
        *((same, same) for same in (b"https://other/x", b"//other/x", b"http://h:81/x")),
    ],
)
def test_the_prefix_is_put_back_on_a_location_that_lacks_it(stage, theirs, ours):
    _, got = stage.start(routes=(APP,)).cross(get(b"/app/a"), redirect(theirs))
    assert values(got, b"Location") == [ours]


def test_a_relative_location_stays_under_a_prefix_that_had_no_slash(stage):
    _, got = stage.start(routes=(APP,)).cross(get(b"/app"), redirect(b"login"))
    assert values(got, b"Location") == [b"/app/login"]


def test_a_location_with_the_host_that_only_the_backend_knows_loses_it(stage):
    stage.start(routes=(APP,), headers=Headers({"Host": "inside:81"}))
    _, got = stage.cross(get(b"/app/a"), redirect(b"http://inside:81/b"))
    assert values(got, b"Location") == [b"/app/b"]


def test_a_redirect_does_not_take_a_client_out_of_https(stage, authority):
    stage.start(routes=(APP,), listeners=[Listener("127.0.0.1", 0, (authority.issue("h"),))])
    client = stage.connect().secure(authority.client(), "h").send(get(b"/app/a"))
    stage.backend.asked().send(closing(redirect(b"http://h/a/")))
    assert values(client.head(), b"Location") == [b"https://h/app/a/"]


@pytest.mark.parametrize(
    ("outer", "whole"),
    [(b"/site", b"/site/app"), (b"/site/", b"/site/app"), (b"//evil", b"/app"), (b"/\\e", b"/app")],
)
def test_a_trusted_proxys_prefix_comes_first(stage, outer, whole):
    stage.start(routes=(APP,), trusted_proxies=PROXY)
    asked = get(b"/app/a", b"X-Forwarded-Prefix: " + outer)
    sent, got = stage.cross(asked, redirect(b"/b"), source="127.0.0.9")
    assert values(sent, b"X-Forwarded-Prefix") == [whole]
    assert values(got, b"Location") == [whole + b"/b"]


@pytest.mark.parametrize("sign", [b"Sec-Fetch-Mode: navigate", b"Upgrade-Insecure-Requests: 1"])
def test_a_browser_that_opens_the_bare_prefix_is_sent_to_its_slash(stage, sign):
    head = stage.start(routes=(APP,)).connect().send(get(b"/app?x=1", sign)).head()
    assert (head[9:12], values(head, b"Location")) == (b"307", [b"/app/?x=1"])
    assert stage.cross(get(b"/app/?x=1", sign), OK)[0].startswith(b"GET /?x=1 ")

"""Each stream is routed, guarded, placed and logged as a request of its own."""

import pytest

from stickylb.ipc import messages
from stickylb.routing.router import token
from stickylb.settings import Headers, Limits, Listener, Route, Sticky
from tests.harness.http2 import connect, is_served
from tests.harness.stage import OK, values
from tests.harness.wire import eventually

ADMIN = Route("default", path="/admin", allow=("127.20.0.0/16",))
PAGE = b"<h1>Back soon</h1>" * 10_000  # more than a frame, and more than a default window


def test_streams_of_one_connection_go_to_the_pools_of_their_hosts_and_paths(stage):
    origins = {name: stage.origin() for name in ("default", "api", "shop")}
    routes = Route("api", path="/api"), Route("shop", host="shop.test")
    client = connect(stage.start(pools={k: [v] for k, v in origins.items()}, routes=routes))
    streams = {
        "default": client.get("/apiary"),
        "api": client.get("/api/x"),
        "shop": client.get(authority="Shop.test:443"),
    }
    for name, origin in origins.items():
        origin.asked().send(b"HTTP/1.1 200 OK\r\n\r\n" + name.encode()).close()
        assert streams[name].response() == (200, name.encode())


def test_a_stream_follows_the_newest_snapshot(stage):
    client, other = connect(stage.start()), stage.origin()
    assert is_served(stage, client)
    stage.change(other)
    stream = client.get()
    other.asked().send(OK)
    assert stream.response() == (200, b"ok")


@pytest.mark.parametrize("path", ["/admin", "//admin", "/x/../admin", "/%61dmin", "/admin#x"])
def test_a_guarded_path_is_refused_and_the_connection_goes_on(stage, path):
    client = connect(stage.start(routes=(ADMIN,)))
    assert client.get(path).response() == (403, b"this client's address is not allowed here\n")
    assert not stage.backend.was_dialled()
    assert is_served(stage, client)


def test_a_guarded_path_is_open_to_its_network(stage):
    stream = connect(stage.start(routes=(ADMIN,)), source="127.20.3.4").get("/admin")
    stage.backend.asked().send(OK)
    assert stream.response() == (200, b"ok")


def test_a_guarded_host_is_refused_however_it_is_given(stage):
    guarded = Route("default", host="admin.test", allow=("127.20.0.0/16",))
    client = connect(stage.start(routes=(guarded,)))
    assert client.get(authority="ADMIN.test.:80").head().status == 403
    assert client.get("/", ("host", "admin.test"), authority=None).head().status == 403


def test_a_prefix_is_stripped_and_put_back_on_a_redirect(stage):
    stage.start(routes=(Route("default", path="/app", strip_prefix=True),))
    stream, backend = connect(stage).get("/app/x?y"), stage.backend.accept()
    head = backend.head()
    assert (head[:9], values(head, b"X-Forwarded-Prefix")) == (b"GET /x?y ", [b"/app"])
    backend.send(b"HTTP/1.1 302 Found\r\nLocation: /login\r\nContent-Length: 0\r\n\r\n")
    assert stream.head().one("location") == "/app/login"


def test_header_rules_and_request_ids_apply(stage):
    rules = Headers(request={"X-In": "1", "X-Secret": None}, response={"X-Out": "2"})
    stream = connect(stage.start(headers=rules, request_id=True)).get("/", ("x-secret", "s"))
    backend = stage.backend.accept()
    sent = backend.head()
    backend.send(OK)
    got = stream.head()
    assert (values(sent, b"X-In"), values(sent, b"X-Secret"), got.one("x-out")) == ([b"1"], [], "2")
    assert values(sent, b"X-Request-Id") == [got.one("x-request-id").encode()]


def test_our_cookie_is_set_and_is_followed_from_any_crumb(stage):
    a, b = stage.origin(), stage.origin()
    client = connect(stage.start(a, b, sticky=Sticky("cookie").placing("ip")))
    cookies = {name: f"stickylb_default={token('default', name):016x}" for name in "AB"}
    first = client.get()
    a.asked().send(OK)
    assert first.head().one("set-cookie").startswith(cookies["A"] + "; ")
    second = client.get("/", ("cookie", "x=1"), ("cookie", cookies["B"]), ("cookie", "y=2"))
    b.asked().send(OK)
    assert second.response() == (200, b"ok")


def test_a_response_that_issues_a_key_waits_for_its_hold_and_holds_up_no_other(stage):
    stage.start(sticky=Sticky("header:session", hold=600, learn=True).placing("ip"))
    stage.worker.send(messages.Pause())  # so that it waits for control with no short limit
    stage.settle()
    client = connect(stage)
    stream = client.get()
    stage.backend.asked().send(OK.replace(b"OK", b"OK\r\nConnection: close\r\nSession: s3cret"))
    asked = stage.told(messages.Confirm)
    assert is_served(stage, client)
    assert not stream.header_lists
    stage.worker.send(messages.Waited(asked.ticket, True))
    assert stream.head().one("session") == "s3cret"


def test_streams_queue_for_a_slot_and_one_that_is_reset_leaves(stage):
    origin = stage.origin()
    client = connect(stage.start((origin, {"max_requests": 1})))
    client.get()
    backend = origin.asked()
    gone, kept = client.get("/gone"), client.post("/kept").send(b"body", end=True)
    eventually(lambda: stage.queued() == 2)
    gone.reset()
    eventually(lambda: stage.queued() == 1)
    assert backend.send(OK).head().startswith(b"POST /kept ")
    assert backend.chunked() == (b"body", b"")
    backend.send(OK)
    assert kept.response() == (200, b"ok")


def test_a_replayable_stream_moves_to_the_next_backend_with_its_body(stage):
    a, b = stage.origin(), stage.origin()
    stream = connect(stage.start(a, b)).post(method="PUT").send(b"body", end=True)
    for origin, answer in (a, b""), (b, OK):
        backend = origin.asked()
        assert backend.chunked() == (b"body", b"")
        backend.send(answer).close()
    assert stream.response() == (200, b"ok")


def test_a_post_is_never_sent_twice(stage):
    a, b = stage.origin(), stage.origin()
    stream = connect(stage.start(a, b)).post().send(b"body", end=True)
    a.asked().close()
    assert stream.head().status == 502
    assert not b.was_dialled()


def test_a_browser_gets_the_error_page_and_a_program_the_reason(stage):
    stage.start(stage.origin(listening=False), error_page="/page", pages={"/page": PAGE})
    client, html = connect(stage), ("accept", "text/html")
    assert client.get("/", html).response() == (502, PAGE)
    assert client.get("/", html, method="HEAD").response() == (502, b"")
    stream = client.get()
    assert stream.head().all("connection") == []
    assert stream.rest() == b"no backend could be reached\n"
    assert not client.ping().goaways


def test_each_stream_counts_against_its_clients_rate(stage):
    client = connect(stage.start(limits=Limits(client_rate=(2, 3600))), source="127.21.0.1")
    assert is_served(stage, client)
    assert is_served(stage, client)
    head = client.get().head()
    assert head.status == 429
    assert int(head.one("retry-after")) > 0


def test_a_connection_past_the_limit_gets_the_error_page(stage):
    stage.start(limits=Limits(connections=1), error_page="/page", pages={"/page": PAGE}).ask()
    assert connect(stage).get("/", ("accept", "text/html")).response() == (503, PAGE)


def test_a_body_past_the_limit_is_refused_and_never_ends_at_the_backend(stage):
    client = connect(stage.start(limits=Limits(body=5)))
    assert client.post("/", ("content-length", "6")).head().status == 413
    stream = client.post().send(b"1234")
    backend = stage.backend.asked().expect(b"4\r\n1234\r\n")
    assert stream.send(b"56", end=True).head().status == 413
    assert not backend.ended().endswith(b"0\r\n\r\n")
    assert is_served(stage, client)


def test_a_redirecting_listener_redirects_each_stream(stage, authority):
    secure = Listener("127.0.0.1", 0, (authority.issue("localhost"),))
    stage.start(listeners=[Listener("127.0.0.1", 0, redirect=True), secure])
    head = connect(stage).get("/x?y", authority="h:8080").head()
    assert (head.status, head.one("location")) == (308, f"https://h:{stage.ports[1]}/x?y")


def test_each_stream_has_a_line_in_the_log_and_is_counted(stage):
    client = connect(stage.start())
    stream = client.get("/a?secret", ("user-agent", "test/1"))
    stage.backend.asked().send(OK)
    stream.response()
    (line,) = eventually(lambda: stage.logged("request"))
    expected = {"protocol": "HTTP/2", "method": "GET", "host": "h", "path": "/a", "status": 200}
    expected |= {"bytes": 2, "backend": "A", "user_agent": "test/1", "client": "127.0.0.1"}
    assert {name: line[name] for name in expected} == expected
    assert stage.codes("A") == {200: 1}

"""The access log: enough to follow one request, one session or one tunnel."""

from hashlib import sha256

import pytest

from stickylb.holds.hold import RETURNED, Hold
from stickylb.routing.layout import text_key
from stickylb.routing.router import token
from stickylb.settings import Listener, Sticky, Timeouts
from tests.harness.stage import CHUNKED, GET, OK, SWITCHED, UPGRADE, get, request
from tests.harness.wire import eventually

TIMES = "seconds", "queue_seconds", "connect_seconds", "first_byte_seconds"
CLOSE_FRAME = b"\x88\x82mask\0\0"


def digest(key):
    return sha256(key).hexdigest()[:12]


def fields(stage, *names):
    return [tuple(line[name] for name in names) for line in stage.logged("request")]


def test_each_request_has_a_line_with_no_query(stage):
    stage.start().cross(get(b"/a%20b?token=secret", b"User-Agent: curl/8"))
    stage.connect().send(request(b"no colon")).refusal()
    served, refused = stage.logged("request")
    whole, *parts = map(served.pop, TIMES)
    assert 0 < sum(parts) <= whole + 0.001
    assert served == {
        "client": "127.0.0.1",
        "method": "GET",
        "host": "h",
        "path": "/a%20b",
        "status": 200,
        "bytes": 2,
        "pool": "default",
        "backend": "A",
        "protocol": "HTTP/1.1",
        "user_agent": "curl/8",
        "chosen_by": "ring",
        "retries": 0,
        "session": digest(b"127.0.0.1"),
    }
    assert refused == {
        "client": "127.0.0.1",
        "status": 400,
        "reason": "a header's name is malformed",
    }


def test_a_clients_text_is_cut_and_stays_text(stage):
    long = b"GET /%b HTTP/1.0\r\nHost: %b\r\nUser-Agent: %b\r\n\r\n"
    stage.start().cross(long % (b"p" * 20000, b"h" * 20000, b'"}\x1b[2J\xff' + b"u" * 20000))
    assert fields(stage, "host", "path", "user_agent", "protocol") == [
        ("h" * 255, "/" + "p" * 999, '"}\x1b[2J\udcff' + "u" * 249, "HTTP/1.0")
    ]


def test_the_first_byte_is_timed_apart_from_the_rest_and_from_the_queue(stage):
    origin = stage.origin()
    first, backend = stage.start((origin, {"max_requests": 1})).connect().send(GET), origin.asked()
    backend.send(CHUNKED)
    first.head()
    second = stage.connect().send(GET)
    eventually(stage.queued)
    backend.send(b"0\r\n\r\n").head()
    backend.send(OK)
    second.expect(OK)
    streamed, waited = stage.logged("request")
    assert streamed["seconds"] - streamed["first_byte_seconds"] >= waited["queue_seconds"] / 2 > 0
    assert (streamed["queue_seconds"], waited["connect_seconds"]) == (0, 0)


def test_a_request_that_got_no_answer_says_why_and_has_no_first_byte(stage):
    stage.start(stage.unresponsive(), timeouts=Timeouts(connect=0.2))
    stage.connect().send(GET).refusal()
    (line,) = stage.logged("request")
    assert line["reason"] == "no backend could be reached"
    assert line["connect_seconds"] >= 0.15
    assert "first_byte_seconds" not in line


def test_a_failover_shows_whether_or_not_the_owner_was_tried(stage):
    dead, alive = stage.origin(listening=False), stage.origin()
    stage.start(dead, alive).cross(origin=alive)
    stage.change((dead, {"state": "down"}), alive).cross(origin=alive)
    stage.change((dead, {"draining": True}), alive).cross(origin=alive)
    assert fields(stage, "backend", "chosen_by", "retries") == [
        ("B", "failover", 1),
        ("B", "failover", 0),
        ("B", "ring", 0),
    ]


def test_a_failure_with_nowhere_to_go_is_no_failover(stage):
    client, backend = stage.start().ask()
    backend.close()
    client.refusal()
    assert fields(stage, "backend", "chosen_by", "retries") == [("A", "ring", 0)]


def test_a_hold_is_named_and_a_key_is_followed_from_address_to_address(stage):
    owner, holder = stage.origin(), stage.origin()
    stage.start(owner, holder, sticky=Sticky("header:x-user", hold=600))
    key = text_key("s3cret", "stickylb").session
    stage.tables["default"].add(Hold(key, token("default", "B"), 1e12, 0, 0, RETURNED))
    for source in "127.0.0.2", "127.0.0.3":
        stage.cross(request(b"X-User: s3cret"), origin=holder, source=source)
    assert fields(stage, "chosen_by", "session") == [("hold", digest(b"s3cret"))] * 2
    assert "s3cret" not in str(stage.logged("request"))


def test_our_cookie_is_named_and_so_is_how_a_newcomer_was_placed(stage):
    stage.start(sticky=Sticky("cookie")).cross()
    for backend in "A", "gone":
        stage.cross(request(b"Cookie: stickylb_default=%016x" % token("default", backend)))
    assert fields(stage, "chosen_by") == [("random",), ("cookie",), ("failover",)]


def test_the_response_that_issues_a_key_begins_its_session(stage):
    stage.start(sticky=Sticky("cookie:SID", hold=600, learn=True)).cross()
    stage.cross(response=OK.replace(b"OK\r\n", b"OK\r\nSet-Cookie: SID=s3cret\r\n"))
    assert fields(stage, "session") == [("",), (digest(b"s3cret"),)]


def tunnel(stage):
    client, backend = stage.ask(UPGRADE + b"early")
    backend.send(SWITCHED + b"hi").expect(b"early")
    client.head()
    return client.expect(b"hi"), backend


def closed(stage):
    (line,) = eventually(lambda: stage.logged("tunnel closed"))
    return line


def test_a_tunnel_is_logged_when_it_opens_and_when_it_closes(stage):
    client, backend = tunnel(stage.start(request_id=True))
    (opened,) = stage.logged("request")
    assert (opened["status"], stage.logged("tunnel closed")) == (101, [])
    client.send(bytes(100_000)).close()
    assert len(backend.rest()) == 100_000
    backend.close()
    line = closed(stage)
    assert line.pop("seconds") > 0
    same = "client", "host", "path", "pool", "backend", "session", "request_id"
    assert line == {name: opened[name] for name in same} | {
        "bytes_from_client": 100_005,
        "bytes_from_backend": 2,
        "ended_by": "client",
        "reason": "closed",
    }


@pytest.mark.parametrize(
    ("end", "by", "reason"),
    [
        (lambda stage, client, backend: client.reset(), "client", "reset"),
        (lambda stage, client, backend: backend.reset(), "backend", "reset"),
        (lambda _, c, backend: (backend.close(), c.rest(), c.close()), "backend", "closed"),
        (
            lambda stage, *_: stage.change((stage.backend, {"draining": True, "evicted": True})),
            "balancer",
            "evicted",
        ),
    ],
)
def test_the_line_says_who_ended_a_tunnel(stage, end, by, reason):
    end(stage, *tunnel(stage.start()))
    line = closed(stage)
    assert (line["ended_by"], line["reason"]) == (by, reason)


def test_a_websocket_is_ended_by_whoever_sent_the_first_close_frame(stage):
    client, backend = tunnel(stage.start())
    client.send(CLOSE_FRAME)
    backend.expect(CLOSE_FRAME).send(b"\x88\0").close()
    client.rest()
    client.close()
    assert closed(stage)["ended_by"] == "client"


def test_an_idle_tcp_connection_is_logged_too(stage):
    stage.start(listeners=[Listener("127.0.0.1", 0, tcp="default")], timeouts=Timeouts(tunnel=0.5))
    stage.connect().send(b"ping")
    line = closed(stage)
    assert (line["ended_by"], line["reason"], line["bytes_from_client"]) == ("balancer", "idle", 4)

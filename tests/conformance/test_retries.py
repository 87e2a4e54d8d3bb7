"""What is tried again, where, and what the client hears when nothing can be."""

import ssl
import time
from contextlib import suppress

import pytest

from stickylb.ipc.counters import FAILOVERS
from stickylb.settings import Timeouts
from tests.harness.stage import CHUNKED, GET, OK, forwarded, post
from tests.harness.wire import eventually

CLOSED = 502, "the backend closed the connection"
UNREACHABLE = 502, "no backend could be reached"


def pair(stage, **settings):
    a, b = stage.origin(), stage.origin()
    stage.start(a, b, **settings)
    return a, b


def kept_alive(stage):
    client, backend = stage.ask()
    backend.send(OK)
    return client.expect(OK), backend


def test_any_request_moves_on_if_nothing_was_sent(stage):
    c = stage.origin()
    stage.start(stage.origin(listening=False), stage.origin(listening=False), c)
    client = stage.connect().send(post(3) + b"abc")
    c.accept().expect(forwarded(post(3)) + b"abc").send(OK)
    client.expect(OK)
    assert (stage.reported, stage.count(FAILOVERS)) == (["A", "B"], 2)
    assert stage.errors() == {"connect": 2}


def test_a_backend_that_does_not_accept_is_left_at_the_connect_timeout(stage):
    b = stage.origin()
    client = (
        stage.start(stage.unresponsive(), b, timeouts=Timeouts(connect=0.5)).connect().send(GET)
    )
    b.asked().send(OK)
    client.expect(OK)
    assert stage.logged("cannot connect to a backend")[0]["reason"] == "connection timed out"


def test_a_client_that_hangs_up_ends_the_dialling(stage):
    client = stage.start(stage.unresponsive(), timeouts=Timeouts(connect=600)).connect().send(GET)
    eventually(lambda: stage.gauges() == (1, 0, 1))
    client.close()
    eventually(lambda: stage.gauges() == (0, 0, 0))
    assert (stage.errors(), stage.reported) == ({}, [])


def test_no_backend_reachable_is_a_502(stage):
    stage.start(stage.origin(listening=False), stage.origin(listening=False))
    assert stage.connect().send(GET).refusal() == UNREACHABLE


def test_an_empty_pool_is_a_503(stage):
    stage.start(pools={"default": []})
    assert stage.connect().send(GET).refusal() == (503, "there is no backend")


@pytest.mark.parametrize("how", ["close", "reset"])
@pytest.mark.parametrize("sent", [GET, post(3, method=b"PUT")], ids=["GET", "PUT"])
def test_a_connection_closed_as_it_is_reused_costs_the_backend_nothing(stage, sent, how):
    a, _ = pair(stage)
    client, backend = kept_alive(stage)
    body = b"" if sent == GET else b"abc"
    client.send(sent + body)
    getattr(backend.expect(forwarded(sent) + body), how)()
    a.accept().expect(forwarded(sent) + body).send(OK)
    client.expect(OK)
    assert (stage.errors(), stage.reported, stage.count(FAILOVERS)) == ({}, [], 0)


def test_an_idempotent_request_moves_on_when_a_new_connection_fails_mid_upload(stage):
    _, b = pair(stage)
    head = post(4, method=b"PUT")
    client, backend = stage.ask(head + b"ab")
    backend.expect(b"ab").close()
    second = b.accept().expect(forwarded(head) + b"ab")
    client.send(b"cd")
    second.expect(b"cd").send(OK)
    client.expect(OK)
    assert (stage.errors(), stage.reported) == ({"reset": 1}, ["A"])


def test_a_request_that_kills_backends_meets_three_at_most(stage):
    origins = [stage.origin() for _ in range(4)]
    client = stage.start(*origins).connect().send(GET)
    for origin in origins[:3]:
        origin.asked().close()
    assert client.refusal() == CLOSED
    assert not origins[3].was_dialled()


@pytest.mark.parametrize(
    ("head", "size", "answered"),
    [(post(1), 1, b""), (post(70_000, method=b"PUT"), 70_000, b""), (GET, 0, b"HTTP/1.")],
    ids=["POST", "a body too large to keep", "part of an answer"],
)
def test_what_is_never_sent_twice(stage, head, size, answered):
    a, b = pair(stage)
    client, backend = kept_alive(stage)
    client.send(head + bytes(size))
    backend.expect(forwarded(head) + bytes(size)).send(answered).close()
    assert client.refusal() == CLOSED
    assert not a.was_dialled()
    assert not b.was_dialled()


def test_a_post_does_not_risk_a_connection_that_has_been_idle(stage):
    client, _ = kept_alive(stage.start())
    time.sleep(1.1)
    client.send(post(0))
    stage.backend.accept().expect(forwarded(post(0)))


@pytest.mark.parametrize("sent", [post(0), GET], ids=["POST", "GET"])
def test_a_backend_that_reads_and_hangs_gets_one_delivery_and_the_client_a_504(stage, sent):
    a, b = pair(stage, timeouts=Timeouts(response=0.1))
    client, backend = stage.ask(sent)
    assert client.refusal() == (504, "the backend did not answer in time")
    assert backend.ended() == b""
    assert not a.was_dialled()
    assert not b.was_dialled()
    assert (stage.errors(), stage.reported) == ({"timeout": 1}, [])


def test_an_applications_error_is_passed_on_and_blames_nobody(stage):
    pair(stage)
    client, backend = stage.ask()
    backend.send(OK.replace(b"200", b"503"))
    client.expect(OK.replace(b"200", b"503"))
    assert (stage.errors(), stage.reported) == ({}, [])


def test_a_unix_socket_is_a_backend(stage, tmp_path_factory):
    path = tmp_path_factory.mktemp("u") / "s"
    client, backend = kept_alive(stage.start(stage.origin(path=path)))
    client.send(GET)
    backend.expect(forwarded(GET))


@pytest.mark.parametrize(("name", "asked"), [("127.0.0.1", None), ("app.test", "app.test")])
def test_an_https_backend_is_verified(stage, authority, name, asked):
    origin = stage.origin(tls=authority.server(name))
    client = stage.start((origin, {"ca": authority.file, "server_name": asked})).connect().send(GET)
    backend = origin.accept().expect(forwarded(GET)).send(OK)
    client.expect(OK).send(GET)
    backend.expect(forwarded(GET))


@pytest.mark.parametrize("fault", ["name", "authority"])
def test_an_https_backend_that_fails_verification_gets_nothing(stage, authority, fault):
    origin = stage.origin(tls=authority.server("app.test"))
    fields = {"ca": authority.file} if fault == "name" else {"server_name": "app.test"}
    client = stage.start((origin, fields)).connect().send(GET)
    with suppress(ssl.SSLError, ConnectionError):
        assert origin.accept().ended() == b""
    assert client.refusal() == UNREACHABLE
    assert stage.errors() == {"tls": 1}
    assert "certificate not accepted" in stage.logged("cannot connect to a backend")[0]["reason"]


def test_an_https_backend_that_closes_while_the_client_is_behind_loses_nothing(stage, authority):
    origin = stage.origin(tls=authority.server("127.0.0.1"))
    client = stage.start((origin, {"ca": authority.file})).connect().send(GET)
    backend = origin.asked().send(b"HTTP/1.1 200 OK\r\n\r\n")
    sent = stage.fill(backend)
    backend.send(bytes(1000)).half_close()
    stage.settle()
    assert len(client.expect(CHUNKED).chunked()[0]) == sent + 1000

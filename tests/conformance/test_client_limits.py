"""Who counts as one client, and what counts against its limits."""

from itertools import count

import pytest

from stickylb.settings import Limits, Listener
from tests.harness.proxy_headers import v1
from tests.harness.stage import GET, OK, PLAIN, SWITCHED, UPGRADE, request
from tests.harness.wire import eventually

TOO_MANY = 429, "this client has too many connections"
TOO_FAST = 429, "this client has sent too many requests"
TCP = Listener("127.0.0.1", 0, tcp="default")
PROXIED = Listener("127.0.0.1", 0, proxy_protocol=True)
TRUSTED = ("127.0.0.1/32", "127.255.255.254/32")
ONE = Limits(client_connections=1)
_numbers = count(1)


@pytest.fixture
def number():
    """For a client that no other test has used, as a worker remembers rates."""
    return next(_numbers)


def is_served(stage, client, head=GET):
    client.send(head)
    stage.backend.asked().send(OK.replace(b"\r\n\r\n", b"\r\nConnection: close\r\n\r\n"))
    return client.expect(OK)


def test_a_websocket_counts_until_it_ends(stage):
    client, backend = stage.start(limits=ONE).ask(UPGRADE)
    backend.send(SWITCHED)
    client.head()
    assert stage.connect().refusal() == TOO_MANY
    client.close()
    backend.close()
    eventually(lambda: stage.gauges()[1:] == (0, 1))  # only the one that is being refused
    assert is_served(stage, stage.connect())
    assert stage.refusals() == {"client_connections": 1}


def test_a_tcp_connection_counts_and_one_too_many_is_closed(stage):
    first = stage.start(listeners=[TCP, PLAIN], limits=ONE).connect().send(b"up")
    backend = stage.backend.accept().expect(b"up")
    assert stage.connect().ended() == b""
    assert stage.connect(1).refusal() == TOO_MANY
    first.reset()
    backend.ended()
    eventually(lambda: stage.gauges()[1:] == (0, 1))
    stage.connect().send(b"again")
    stage.backend.accept().expect(b"again")


def test_a_handshake_that_never_ends_counts_and_one_that_fails_does_not(stage, authority):
    secure = Listener("127.0.0.1", 0, (authority.issue("localhost"),))
    silent = stage.start(listeners=[secure], limits=ONE).connect()
    refused = stage.connect().secure(authority.client())
    assert refused.head().startswith(b"HTTP/1.1 429 ")
    silent.send(b"not TLS at all\r\n").ended()
    stage.settle()
    assert is_served(stage, stage.connect().secure(authority.client()))


def test_ipv6_clients_count_by_their_prefix_and_the_proxy_is_exempt(stage):
    stage.start(listeners=[PROXIED], trusted_proxies=TRUSTED, limits=ONE)
    assert is_served(stage, stage.connect().send(v1("2001:db8:0:1::1")))
    assert is_served(stage, stage.connect().send(v1("2001:db8:0:2::1")))
    assert stage.connect().send(v1("2001:db8:0:1::2")).refusal() == TOO_MANY
    (line,) = stage.logged("refusing a client past limits.client_connections")
    assert line == {"client": "2001:db8:0:1::/64", "limit": 1}
    for _ in range(2):
        assert is_served(stage, stage.connect().send(b"PROXY UNKNOWN\r\n"))


def test_the_rate_is_of_the_client_behind_a_trusted_proxy_which_has_none_itself(stage, number):
    stage.start(trusted_proxies=TRUSTED, limits=Limits(client_rate=(2, 3600.0)))
    behind = request(b"X-Forwarded-For: 203.0.113.%d" % number)
    for head in behind, behind, GET, GET, GET:
        assert is_served(stage, stage.connect(), head)
    assert stage.connect().send(behind).refusal() == TOO_FAST
    assert stage.refusals() == {"client_rate": 1}


def test_a_client_cannot_escape_its_rate_by_naming_another(stage, number):
    stage.start(listeners=[PLAIN, TCP], limits=Limits(client_rate=(1, 3600.0)))
    source = f"127.0.9.{number}"
    assert is_served(stage, stage.connect(source=source))
    forged = request(b"X-Forwarded-For: 198.51.100.1")
    assert stage.connect(source=source).send(forged).refusal() == TOO_FAST
    assert stage.connect(1, source).ended() == b""
    assert not stage.backend.was_dialled()

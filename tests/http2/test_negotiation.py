"""How a client comes to speak HTTP/2, and when it is sent back to HTTP/1.1."""

import pytest
from h2.errors import ErrorCodes
from h2.settings import SettingCodes

from stickylb.settings import Listener, Timeouts
from tests.harness.http2 import PREFACE, Client, connect, is_served, offering
from tests.harness.proxy_headers import v1, v2
from tests.harness.stage import GET, OK, values

TRUSTED = ("127.0.0.1/32",)


def secure(authority, **options):
    return Listener("127.0.0.1", 0, (authority.issue("localhost"),), **options)


def handshake(wire, authority, *protocols):
    return wire.secure(offering(authority.client(), *protocols))


def test_one_plain_listener_serves_both_versions(stage):
    assert is_served(stage, connect(stage.start()))
    assert stage.cross()[1].startswith(b"HTTP/1.1 200")


def test_a_preface_may_come_a_byte_at_a_time(stage):
    wire = stage.start().connect()
    stage.feed(wire, (bytes([byte]) for byte in PREFACE))
    assert is_served(stage, Client(wire, preface=b""))


def test_a_method_that_begins_like_the_preface_is_http_1(stage):
    wire = stage.start().connect()
    stage.feed(wire, [b"P", b"R", b"I", b"NT / HTTP/1.1\r\nHost: h\r\n\r\n"])
    assert stage.backend.accept().head().startswith(b"PRINT / HTTP/1.1\r\n")


def test_half_a_preface_has_the_time_of_a_head(stage):
    wire = stage.start(timeouts=Timeouts(request_head=0.2)).connect().send(PREFACE[:10])
    assert wire.ended()[:12] in (b"", b"HTTP/1.1 408")


@pytest.mark.parametrize("offer", [["h2"], ["h2", "http/1.1"], ["http/1.1", "h2"]], ids=" ".join)
def test_alpn_chooses_http_2_whenever_it_is_offered(stage, authority, offer):
    wire = handshake(stage.start(listeners=[secure(authority)]).connect(), authority, *offer)
    assert wire.socket.selected_alpn_protocol() == "h2"
    Client(wire).get(scheme="https")
    assert values(stage.backend.accept().head(), b"X-Forwarded-Proto") == [b"https"]


@pytest.mark.parametrize("offer", [[], ["http/1.1"]], ids=["no ALPN", "http/1.1"])
def test_a_tls_client_that_does_not_offer_it_gets_http_1(stage, authority, offer):
    wire = handshake(stage.start(listeners=[secure(authority)]).connect(), authority, *offer)
    wire.send(GET)
    stage.backend.asked().send(OK)
    assert wire.read(len(OK)) == OK


def test_a_client_cannot_claim_https_by_its_scheme(stage):
    connect(stage.start()).get(scheme="https")
    assert values(stage.backend.accept().head(), b"X-Forwarded-Proto") == [b"http"]


@pytest.mark.parametrize("version", [v1, v2])
def test_the_preface_may_follow_a_proxy_header_in_the_same_read(stage, version):
    listener = Listener("127.0.0.1", 0, proxy_protocol=True)
    wire = stage.start(listeners=[listener], trusted_proxies=TRUSTED).connect()
    Client(wire, preface=version("203.0.113.7") + PREFACE).get()
    assert values(stage.backend.accept().head(), b"X-Forwarded-For") == [b"203.0.113.7"]


def test_alpn_works_behind_a_proxy_header(stage, authority):
    stage.start(listeners=[secure(authority, proxy_protocol=True)], trusted_proxies=TRUSTED)
    Client(handshake(stage.connect().send(v2("203.0.113.7")), authority, "h2")).get()
    assert values(stage.backend.accept().head(), b"X-Forwarded-For") == [b"203.0.113.7"]


def test_a_listener_with_it_off_refuses_the_preface_and_does_not_offer_it(stage, authority):
    stage.start(listeners=[Listener("127.0.0.1", 0, http2=False), secure(authority, http2=False)])
    assert stage.connect().send(PREFACE).refusal()[0] == 400
    wire = handshake(stage.connect(1), authority, "h2", "http/1.1")
    assert wire.socket.selected_alpn_protocol() == "http/1.1"


def test_a_tcp_listener_passes_the_preface_on_and_does_not_offer_it(stage, authority):
    stage.start(
        listeners=[Listener("127.0.0.1", 0, tcp="default"), secure(authority, tcp="default")]
    )
    stage.connect().send(PREFACE)
    stage.backend.accept().expect(PREFACE)
    wire = handshake(stage.connect(1), authority, "h2", "http/1.1")
    assert wire.socket.selected_alpn_protocol() != "h2"


def test_extended_connect_is_not_offered(stage):
    assert not connect(stage.start()).settings.get(SettingCodes.ENABLE_CONNECT_PROTOCOL)


@pytest.mark.parametrize("credentials", ["NTLM abc=", "Negotiate abc=", "Kerberos abc=", "ntlm a"])
def test_a_login_that_belongs_to_a_connection_is_sent_back_to_http_1(stage, credentials):
    client = connect(stage.start())
    stream = client.get("/", ("authorization", credentials))
    assert stream.until_reset() == ErrorCodes.HTTP_1_1_REQUIRED
    assert not stream.header_lists
    assert not stage.backend.was_dialled()
    assert is_served(stage, client)


def test_other_credentials_cross(stage):
    connect(stage.start()).get("/", ("authorization", "Bearer NTLM"))
    assert values(stage.backend.accept().head(), b"Authorization") == [b"Bearer NTLM"]

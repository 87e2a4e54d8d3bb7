"""The PROXY protocol: a listener that takes it, and a real HAProxy that sends it."""

import socket
import ssl
import subprocess

import pytest

from stickylb.settings import Listener, Timeouts
from tests.harness.clients import addresses
from tests.harness.proxy_headers import LOCAL, SIGNATURE, v1, v2
from tests.harness.stage import GET, OK, PATIENT, forwarded, request
from tests.harness.tools import tool
from tests.harness.wire import Wire, eventually

PROXIED = Listener("127.0.0.1", 0, proxy_protocol=True)
TRUSTED = ("127.0.0.1/32",)


def from_client(ip):
    return forwarded(GET).replace(b"127.0.0.1", ip.encode())


@pytest.mark.parametrize(
    ("header", "client"),
    [
        (v1("203.0.113.7"), "203.0.113.7"),
        (v1("2001:db8::1"), "2001:db8::1"),
        (v2("203.0.113.7", b"\x04\x03\xe8" + bytes(1000)), "203.0.113.7"),
        (v2("::ffff:203.0.113.7"), "203.0.113.7"),
        (b"PROXY UNKNOWN\r\n", "127.0.0.1"),
        (LOCAL, "127.0.0.1"),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("read", [1, 9999])
def test_the_headers_address_becomes_the_peer(stage, header, client, read):
    stage.start(listeners=[PROXIED], trusted_proxies=TRUSTED, timeouts=PATIENT)
    wire, data = stage.connect(), header + GET
    stage.feed(wire, (data[i : i + read] for i in range(0, len(data), read)))
    stage.backend.accept().expect(from_client(client))


def test_trust_is_judged_again_on_the_headers_address(stage):
    stage.start(listeners=[PROXIED], trusted_proxies=(*TRUSTED, "10.0.0.0/8"))
    for peer, chain in ("203.0.113.7", "203.0.113.7"), ("10.0.0.1", "198.51.100.9, 10.0.0.1"):
        stage.connect().send(v1(peer) + request(b"X-Forwarded-For: 198.51.100.9"))
        stage.backend.accept().expect(from_client(chain))


@pytest.mark.parametrize("version", [v1, v2])
def test_a_client_hello_may_come_in_the_same_packet(stage, authority, version):
    listener = Listener("127.0.0.1", 0, (authority.issue("localhost"),), proxy_protocol=True)
    client = stage.start(listeners=[listener], trusted_proxies=TRUSTED).connect()
    client.socket = authority.client().wrap_socket(
        client.socket, server_hostname="localhost", do_handshake_on_connect=False
    )

    with stage.frozen():
        socket.socket.send(client.socket, version("203.0.113.7"))
        client.socket.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            client.socket.do_handshake()
    Wire(client.socket).send(GET)
    stage.backend.accept().expect(from_client("203.0.113.7").replace(b"http", b"https"))


@pytest.mark.parametrize("secure", [False, True])
def test_health_connections_are_not_errors(stage, authority, secure):
    listener = Listener("127.0.0.1", 0, (authority.issue("localhost"),) * secure, True)
    stage.start(listeners=[listener], trusted_proxies=TRUSTED)
    for sent in b"", LOCAL, v1("127.0.0.1"):
        stage.connect().send(sent).reset()
        client = stage.connect().send(sent)
        client.half_close()
        assert client.ended() == b""
    assert stage.complaints() == stage.logged("request") == []


@pytest.mark.parametrize(
    ("trusted", "header"),
    [
        (("10.0.0.0/8",), v1("203.0.113.7")),
        (TRUSTED, b""),
        (TRUSTED, b"PROXY " + b"a" * 200),
        (TRUSTED, b"PROXY TCP4 ::1 ::1 1 1\r\n"),
        (TRUSTED, b"PROXY TCP4 1.1.1.1 1.1.1.1 1 65536\r\n"),
        (TRUSTED, SIGNATURE + b"\x11\x00\x00\x00"),
        (TRUSTED, SIGNATURE + b"\x21\x11\x00\x04abcd"),
    ],
    ids=["untrusted", "none", "long", "family", "port", "version", "short"],
)
def test_an_untrusted_sender_or_a_bad_header_is_refused(stage, trusted, header):
    client = stage.start(listeners=[PROXIED], trusted_proxies=trusted).connect()
    assert client.send(header + GET).ended() == b""
    assert stage.complaints() == ["refused a connection"]
    assert not stage.backend.was_dialled()


def test_a_header_has_the_time_of_a_head(stage):
    stage.start(listeners=[PROXIED], trusted_proxies=TRUSTED, timeouts=Timeouts(request_head=0.1))
    assert stage.connect().send(b"PROXY ").ended() == b""


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("option", ["send-proxy", "send-proxy-v2"])
def test_behind_haproxy(stage, authority, tmp_path, option, secure):
    listener = Listener("127.0.0.1", 0, (authority.issue("localhost"),) * secure, True)
    stage.start(listeners=[listener], trusted_proxies=TRUSTED)
    (source,), front = addresses(1), socket.create_server(("127.0.0.1", 0))
    config = tmp_path / "haproxy.cfg"
    config.write_text(
        "global\n maxconn 20\nlisten front\n mode tcp\n bind fd@0\n"
        " timeout connect 30s\n timeout client 30s\n timeout server 30s\n"
        f" server lb 127.0.0.1:{stage.ports[0]} {option} check inter 20ms fall 1000\n"
    )
    command = [tool("haproxy"), "-db", "-f", config]
    with front, subprocess.Popen(command, stdin=front) as haproxy:
        try:
            client = Wire.to(front.getsockname()[1], source)
            (client.secure(authority.client()) if secure else client).send(GET)
            expected = from_client(source).replace(b"http", b"https" if secure else b"http")
            stage.backend.accept().expect(expected).send(OK)
            client.expect(OK).close()
            eventually(lambda: stage.gauges() == (0, 0, 0))
        finally:
            haproxy.kill()
    assert stage.complaints() == []


@pytest.mark.parametrize(
    ("tlvs", "scheme"),
    [
        (b"\x20\x00\x05\x01\x00\x00\x00\x00", b"https"),
        (b"\x01\x00\x02h2" + b"\x20\x00\x0f\x05\0\0\0\0\x21\x00\x07TLSv1.3", b"https"),
        (b"\x20\x00\x05\x00\x00\x00\x00\x00", b"http"),
        (b"\x04\x00\x04\x20\x00\x05\x01", b"http"),
        (b"\x20\x00", b"http"),
    ],
    ids=["TLS", "after another TLV", "no TLS", "inside another TLV", "cut short"],
)
def test_a_tlv_says_whether_the_client_used_tls(stage, tlvs, scheme):
    stage.start(listeners=[PROXIED], trusted_proxies=TRUSTED)
    stage.connect().send(v2("203.0.113.7", tlvs) + GET)
    stage.backend.accept().expect(from_client("203.0.113.7").replace(b"http", scheme))

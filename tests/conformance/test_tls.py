"""Listeners that speak TLS, and those that send clients there."""

import random
import resource
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from stickylb.settings import Listener, Timeouts
from tests.harness.stage import GET, OK, PLAIN, SWITCHED, UPGRADE, closing, forwarded, post, request
from tests.harness.wire import eventually

REDIRECTING = Listener("127.0.0.1", 0, redirect=True)
SECURE_GET = forwarded(GET).replace(b"Proto: http", b"Proto: https")


@pytest.fixture(scope="module")
def secure(authority):
    return Listener("127.0.0.1", 0, (authority.issue("localhost"),))


def hello_for(name):
    """A ClientHello, even for a name that Python would not send."""
    outgoing, stand_in = ssl.MemoryBIO(), "x" * len(name)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=stand_in).do_handshake()
    return outgoing.read().replace(stand_in.encode(), name)


def names(wire):
    return [name for _, name in wire.socket.getpeercert()["subjectAltName"]]


@pytest.mark.parametrize("version", ["TLSv1_2", "TLSv1_3"])
def test_a_plain_and_a_secure_listener_serve_side_by_side(stage, authority, secure, version):
    context = authority.client()
    context.minimum_version = context.maximum_version = ssl.TLSVersion[version]
    context.set_alpn_protocols(["spdy/3", "http/1.1"])
    client = stage.start(listeners=[PLAIN, secure]).connect(1).secure(context).send(GET)
    backend = stage.backend.accept().expect(SECURE_GET).send(OK)
    assert client.expect(OK).socket.selected_alpn_protocol() == "http/1.1"
    stage.connect(0).send(GET)
    backend.expect(forwarded(GET))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tls_1_1_and_plain_http_are_refused(stage, authority, secure):
    context = authority.client()
    context.set_ciphers("ALL:@SECLEVEL=0")
    context.minimum_version = context.maximum_version = ssl.TLSVersion.TLSv1_1
    with pytest.raises((ssl.SSLError, ConnectionError)):
        stage.start(listeners=[secure]).connect().secure(context)
    assert not stage.connect().send(GET).ended().startswith(b"HTTP")
    assert not stage.backend.was_dialled()


def test_a_handshake_has_the_time_of_a_head(stage, secure):
    stage.start(listeners=[secure], timeouts=Timeouts(request_head=0.1))
    assert stage.connect().send(b"\x16\x03").ended() == b""


def test_sni_chooses_an_exact_name_then_a_wildcard_then_the_first(stage, authority):
    certificates = {n: authority.issue(n) for n in ("first.test", "*.b.test", "www.b.test")}
    stage.start(
        listeners=[Listener("127.0.0.1", 0, tuple(certificates.values()))],
    )
    context = authority.client()
    context.check_hostname = False
    for asked, expected in {
        "WWW.b.test": "www.b.test",
        "a.b.test": "*.b.test",
        "a.a.b.test": "first.test",
        "b.test": "first.test",
        None: "first.test",
    }.items():
        assert names(stage.connect().secure(context, asked)) == [expected]


def test_a_server_name_that_is_not_ascii_is_refused_in_silence(stage, authority):
    certificates = authority.issue("a.test"), authority.issue("b.test")
    client = stage.start(listeners=[Listener("127.0.0.1", 0, certificates)]).connect()
    assert client.send(hello_for(b"caf\xe9.test")).ended()[:1] != b"\x16"
    assert stage.complaints() == []


def test_a_snapshot_brings_renewed_certificates_and_connections_go_on(stage, authority):
    old, new = (Listener("127.0.0.1", 0, (authority.issue(x),)) for x in ("old.test", "new.test"))
    client = stage.start(listeners=[old]).connect().secure(authority.client(), "old.test")
    stage.change(listeners=(new, PLAIN))
    assert names(stage.connect().secure(authority.client(), "new.test")) == ["new.test"]
    client.send(GET)
    stage.backend.asked().send(OK)
    client.expect(OK)


@pytest.mark.parametrize("first", [0, 1], ids=["client", "backend"])
def test_a_secure_tunnel_delivers_all_that_was_sent_before_a_close(stage, authority, secure, first):
    stage.start(listeners=[secure]).limit_send_buffers(65536)
    client = stage.connect().secure(authority.client()).send(UPGRADE)
    backend = stage.backend.asked().send(SWITCHED)
    client.expect(SWITCHED).send(b"up")
    backend.expect(b"up").send(b"down")
    one, other = (client.expect(b"down"), backend)[:: -1 if first else 1]
    sent = stage.fill(one)
    one.send(bytes(1000)).close()
    stage.settle()
    assert len(other.ended()) == sent + 1000


@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
def test_a_large_download_reaches_a_slow_reader_whole(stage, authority, secure, version):
    body = random.Random(1).randbytes(8 << 20)
    head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body)
    client = stage.start(listeners=[secure]).connect()
    client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    client.secure(authority.client())
    client.send(request(b"Connection: close", line=b"GET / HTTP/" + version))
    with ThreadPoolExecutor() as threads:
        threads.submit(stage.backend.asked().send, head + body)
        client.expect(closing(head))
        received = b""
        while piece := client.read(1 << 20):
            received += piece
            time.sleep(0.1)
    whole = received == body
    assert whole


def test_a_large_upload_crosses_and_a_refusal_arrives(stage, authority, secure):
    client = stage.start(listeners=[secure]).connect().secure(authority.client())
    with ThreadPoolExecutor() as threads:
        threads.submit(client.send, post(16 << 20) + bytes(16 << 20))
        backend = stage.backend.asked()
        assert len(backend.read(16 << 20)) == 16 << 20
    backend.close()
    assert client.head().startswith(b"HTTP/1.1 502 ")


def test_a_client_that_never_says_goodbye_is_let_go(stage, authority, secure):
    client = stage.start(listeners=[secure]).connect().secure(authority.client())
    client.send(request(b"Connection: close"))
    stage.backend.asked().send(OK)
    client.expect(closing(OK))
    eventually(lambda: stage.gauges() == (0, 0, 0))


@pytest.mark.parametrize(
    ("host", "target", "location"),
    [
        (b"example.com", b"/a%2F?b", b"example.com/a%2F?b"),
        (b"example.com:80", b"//other.test", b"example.com//other.test"),
        (b"[::1]:8080", b"/", b"[::1]:PORT/"),
        (b"h", b"http://example.com?a", b"example.com/?a"),
        (b"h", b"/.well-known/acme-challenge/../../a", b"h/.well-known/acme-challenge/../../a"),
    ],
)
def test_a_redirect_keeps_the_host_and_the_target(stage, secure, host, target, location):
    client = stage.start(listeners=[REDIRECTING, secure]).connect()
    head = client.send(b"POST %b HTTP/1.1\r\nHost: %b\r\n\r\n" % (target, host)).head()
    assert head.startswith(b"HTTP/1.1 308 ")
    assert (
        b"\r\nLocation: https://%b\r\n" % location.replace(b"PORT", b"%d" % stage.ports[1]) in head
    )


def test_a_redirect_needs_a_valid_host(stage):
    client = stage.start(listeners=[REDIRECTING]).connect()
    assert client.send(GET.replace(b": h", b": a@b/")).refusal()[0] == 400


@pytest.mark.parametrize(
    "sent",
    [
        request(line=b"GET /.well-known/acme-challenge/a-B_1 HTTP/1.1"),
        request(b"X-Forwarded-Proto: https"),
    ],
)
def test_a_challenge_and_what_a_trusted_proxy_took_over_tls_are_not_redirected(stage, sent):
    client, backend = stage.start(listeners=[REDIRECTING], trusted_proxies=("127.0.0.1/32",)).ask(
        sent
    )
    backend.send(OK)
    client.expect(OK)


def test_writes_to_a_client_that_is_lost_mid_download_log_nothing(stage, authority, secure):
    client = stage.start(listeners=[secure]).connect().secure(authority.client()).send(GET)
    backend = stage.backend.asked().send(b"HTTP/1.1 200 OK\r\nContent-Length: 9999999\r\n\r\n")
    client.head()
    with stage.frozen():  # so that one turn of its loop reads the backend many times
        backend.flood()
        client.reset()
    assert backend.ended() == b""
    assert stage.complaints() == []


def test_certificates_that_cannot_be_loaded_leave_the_last_ones_in_use(last_stage, authority):
    old, new = (Listener("127.0.0.1", 0, (authority.issue(x),)) for x in ("old.test", "new.test"))
    stage, key = last_stage.start(listeners=[old]), Path(new.certificates[0].key)
    whole = key.read_bytes()
    key.write_bytes(whole[:40])
    stage.change(listeners=(new, PLAIN))
    assert set(stage.complaints()) == {"cannot load certificates"}
    assert names(stage.connect().secure(authority.client(), "old.test")) == ["old.test"]
    key.write_bytes(whole)
    assert names(stage.change().connect().secure(authority.client(), "new.test")) == ["new.test"]


def test_a_worker_that_had_no_descriptor_for_new_certificates_takes_them(last_stage, authority):
    old, new = (Listener("127.0.0.1", 0, (authority.issue(x),)) for x in ("old.test", "new.test"))
    stage, pid = last_stage.start(listeners=[old], pools={}), last_stage.worker.process.pid
    _, hard = limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, hard))
    stage.change(listeners=(new, PLAIN))
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert stage.complaints() in ([], ["cannot load certificates"])  # not each engine needs one
    assert names(stage.change().connect().secure(authority.client(), "new.test")) == ["new.test"]

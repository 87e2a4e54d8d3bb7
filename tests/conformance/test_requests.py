"""A request reaches the backend as it was sent, or not at all."""

import gzip
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from stickylb.settings import Headers, Listener
from tests.harness.stage import FORWARDED, GET, OK, closing, forwarded, get, post, request

METHODS = b"""DELETE GET POST PUT OPTIONS TRACE COPY LOCK MKCOL MOVE PROPFIND PROPPATCH SEARCH
BIND REBIND UNBIND ACL REPORT MKACTIVITY CHECKOUT MERGE M-SEARCH NOTIFY SUBSCRIBE UNSUBSCRIBE PATCH
PURGE MKCALENDAR LINK UNLINK SOURCE QUERY UNLOCK BAN VERSION-CONTROL RPC_IN_DATA DESCRIBE"""
HTTP1_ONLY = Listener("127.0.0.1", 0, http2=False)
LAST = b"0\r\n\r\n"


def crosses(stage, sent, expected=None):
    client = stage.start().connect().send(sent)
    stage.backend.accept().expect(expected or forwarded(sent)).send(OK)
    return client


def test_every_method_crosses_with_its_body(stage):
    client, backend = stage.start().ask()
    backend.send(OK)
    for method in METHODS.split():
        client.expect(OK).send(post(3, method=method) + b"abc")
        backend.expect(forwarded(post(3, method=method)) + b"abc").send(OK)
    client.expect(OK)


@pytest.mark.parametrize(
    "target",
    [
        *(b"/a%2Fb", b"//a//b", b"/a%2Bb?c=%2B+d", b"/a?", b"/a??b", b"/../a/./b", b"/%zz%"),
        *(b"/a;b=c", b"/a#b", b'/{a}|"b"^[c]\\', b"/caf\xc3\xa9?q=caf\xc3\xa9", b"/?\xff"),
    ],
)
def test_the_target_is_unchanged(stage, target):
    crosses(stage, request(line=b"GET %b HTTP/1.1" % target)).expect(OK)


def test_options_for_the_whole_server_keeps_its_headers_as_they_are(stage):
    crosses(stage, b"OPTIONS * HTTP/1.1\r\nAccept: */*\r\nhOST: h\r\n\r\n").expect(OK)


@pytest.mark.parametrize(
    ("target", "path"),
    [(b"http://h/a?b", b"/a?b"), (b"HTTPS://u@h", b"/"), (b"http://h?a", b"/?a")],
)
def test_an_absolute_target_overrules_host_and_becomes_a_path(stage, target, path):
    sent = b"GET %b HTTP/1.1\r\nHost: other\r\n\r\n" % target
    crosses(stage, sent, forwarded(request(line=b"GET %b HTTP/1.1" % path))).expect(OK)


def test_an_absolute_target_does_not_overrule_a_fixed_host(stage):
    stage.start(headers=Headers(request={"Host": "app.test"}))
    stage.connect().send(b"GET https://other.test/x HTTP/1.1\r\nHost: h\r\n\r\n")
    lines = stage.backend.accept().head().splitlines()
    assert [x for x in lines if x.startswith((b"GET", b"Host"))] == [
        b"GET /x HTTP/1.1",
        b"Host: app.test",
    ]


@pytest.mark.parametrize(
    ("sent", "clean"),
    [
        *(
            (x, x)
            for x in (request(b"Content-Type: a", b"Content-Type: b"), request(b"Cookie: \1"))
        ),
        (request(b"Sec-WebSocket-Key1: a"), request(b"Sec-WebSocket-Key1: a")),
        (b"GET / HTTP/1.1\nHost: h\nA: 1\r\nB:\t2 \n\n", request(b"A: 1", b"B: 2")),
        (b"\r\n\nGET  /  HTTP/1.2\r\nHost: h\r\n\n", GET),
        (request(b"Content-Length: 000"), request(b"Content-Length: 0")),
    ],
)
def test_a_sloppy_head_is_sent_on_clean_and_its_connection_goes_on(stage, sent, clean):
    client = crosses(stage, sent, forwarded(clean)).expect(OK).send(GET)
    stage.backend.wires[0].expect(forwarded(GET)).send(OK)
    client.expect(OK)


def test_headers_keep_their_order_case_repeats_and_bytes(stage):
    sent = (
        b"GET / HTTP/1.1\r\nzeta: 1\r\nhOsT: h\r\nCookie: a=1\r\nZETA: 2\r\nCookie: b=2\r\n"
        b"X-Latin: caf\xe9 \xff\xfe\r\nX-Empty: \r\nX_Under: a\tb  c\r\n\r\n"
    )
    crosses(stage, sent).expect(OK)


def test_a_large_cookie_crosses(stage):
    crosses(stage, request(b"Cookie: a=" + b"x" * 30000)).expect(OK)


def test_a_compressed_body_stays_compressed(stage):
    body = gzip.compress(b"a" * 1000)
    head = post(len(body), b"Content-Encoding: gzip")
    crosses(stage, head + body, forwarded(head) + body).expect(OK)


def test_hop_by_hop_headers_stop_here(stage):
    sent = request(
        *(b"X-Early: 1", b"Connection: x-early , Keep-Alive", b"Keep-Alive: timeout=5"),
        *(b"TE: trailers", b"Proxy-Connection: keep-alive", b"Proxy-Authorization: Basic eA=="),
        *(b"Upgrade: foo", b"Trailer: X", b"connection: X-LATE", b"X-Late: 1", b"X-Kept: 1"),
    )
    crosses(stage, sent, forwarded(request(b"X-Kept: 1"))).expect(OK)


def test_connection_cannot_name_away_the_framing_or_the_clients_identity(stage):
    sent = post(1, b"Connection: Content-Length, Host, X-Forwarded-For") + b"a"
    crosses(stage, sent, forwarded(post(1)) + b"a").expect(OK)


def test_a_chunked_body_loses_its_extensions_and_trailers_and_the_next_request_is_served(stage):
    client = stage.start().connect()
    client.send(post(None) + b"3;x=y\r\nabc\r\n2 ; a=b\r\nde\r\n0\r\nX-Trailer: 1\r\n\r\n" + GET)
    backend = stage.backend.accept()
    backend.expect(
        b"POST / HTTP/1.1\r\nHost: h\r\n%bTransfer-Encoding: chunked\r\n\r\n" % FORWARDED
    )
    assert backend.chunked() == (b"abcde", b"")
    backend.send(OK).expect(forwarded(GET)).send(OK)
    client.expect(OK * 2)


def test_tiny_chunks_cross_whole_and_give_others_their_turn(stage):
    count, chunk = 20_000, b"1\r\na\r\n"
    (client, backend), (other, its_backend) = stage.start().ask(post(None)), stage.ask()
    with stage.frozen():
        client.send(chunk * count + LAST + GET)
        its_backend.send(OK)
    first = int(backend.through(b"\r\n"), 16)
    assert first <= 1000
    other.expect(OK)
    assert backend.expect(b"a" * first + b"\r\n").chunked() == (b"a" * (count - first), b"")
    backend.send(OK).expect(forwarded(GET))


def test_an_empty_chunked_body_is_ended(stage):
    _, backend = stage.start().ask(post(None) + LAST)
    assert backend.chunked() == (b"", b"")


@pytest.mark.parametrize("chunk", [None, 7, 100_000])
def test_a_large_body_crosses_whole(stage, chunk):
    body = random.Random(1).randbytes(200_000 if chunk == 7 else 5_000_000)
    sent = post(len(body)) + body
    if chunk:
        pieces = (body[i : i + chunk] for i in range(0, len(body), chunk))
        sent = post(None) + b"".join(b"%x\r\n%b\r\n" % (len(x), x) for x in pieces) + LAST
    client = stage.start().connect()
    with ThreadPoolExecutor() as threads:
        threads.submit(client.send, sent)
        backend = stage.backend.asked()
        whole = (backend.chunked()[0] if chunk else backend.read(len(body))) == body
    assert whole


def test_an_http_1_0_request_gains_a_host(stage):
    client = stage.start().connect().send(b"GET / HTTP/1.0\r\n\r\n")
    host, backend = b"127.0.0.1:%d" % stage.ports[0], stage.backend.accept()
    assert backend.head() == forwarded(GET).replace(b"Host: h", b"Host: " + host)
    backend.send(OK)
    assert client.rest() == closing(OK)


def test_an_http_1_0_client_may_keep_its_connection(stage):
    sent = request(b"Connection: Keep-Alive", line=b"GET / HTTP/1.0")
    client, backend = stage.start().ask(sent)
    backend.send(OK)
    client.expect(OK.replace(b"\r\n\r\n", b"\r\nConnection: keep-alive\r\n\r\n")).send(sent)
    backend.expect(forwarded(GET))


def test_a_clients_close_does_not_cost_the_backend_connection(stage):
    client, backend = stage.start().ask(request(b"Connection: close"))
    backend.send(OK)
    assert client.rest() == closing(OK)
    stage.connect().send(GET)
    backend.expect(forwarded(GET))


@pytest.mark.parametrize("behind_a_late_body", [False, True])
@pytest.mark.parametrize("count", [2, 31, 32, 33, 200])
def test_pipelined_requests_are_answered_in_order(stage, count, behind_a_late_body):
    heads = [request(line=b"GET /%d HTTP/1.1" % i) for i in range(count)]
    client, backend = stage.start().ask(post(1) if behind_a_late_body else GET)
    client.send(b"x" * behind_a_late_body + b"".join(heads))
    backend.expect(b"x" * behind_a_late_body).send(OK)
    client.expect(OK)
    for i, head in enumerate(heads):
        answer = b"HTTP/1.1 200 %d\r\nContent-Length: 0\r\n\r\n" % i
        backend.expect(forwarded(head)).send(answer)
        client.expect(answer)


def test_pipelined_uploads_keep_their_own_bodies(stage):
    bodies = [bytes([65 + i]) * size for i, size in enumerate([1, 300_000, 131_073, 0, 70_000] * 3)]
    client = stage.start().connect()
    with ThreadPoolExecutor() as threads:
        threads.submit(client.send, b"".join(post(len(body)) + body for body in bodies))
        backend = stage.backend.accept()
        for body in bodies:
            backend.expect(forwarded(post(len(body))) + body).send(OK)
    client.expect(OK * len(bodies))


def test_a_pipelined_fault_is_refused_in_its_turn(stage):
    client, backend = stage.start().ask()
    stage.feed(client, [request(b"no colon")])
    backend.send(OK)
    assert client.expect(OK).refusal() == (400, "a header's name is malformed")


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (post(1, b"Transfer-Encoding: chunked") + LAST, 400),
        (post(None, b"Content-Length: 5") + LAST, 400),
        (post(1, b"Content-Length: 2") + b"ab", 400),
        (post(1, b"Content-Length: 1") + b"a", 400),
        (post(None, b"Transfer-Encoding: chunked") + LAST, 400),
        (post(1, b"Transfer-Encoding: ") + b"a", 400),
        *((request(b"Content-Length: " + x), 400) for x in (b"-1", b"+1", b"1, 1", b"0x1", b"")),
        (request(b"Content-Length: " + b"9" * 30), 400),
        (request(b"Content-Length : 0"), 400),
        (request(b"Transfer-Encoding: identity"), 400),
        (request(b"Transfer-Encoding: chunked, gzip") + LAST, 400),
        (request(b"Transfer-Encoding: gzip, chunked") + LAST, 501),
        (request(b"Transfer-Encoding: chunked", line=b"POST / HTTP/1.0") + LAST, 400),
        *((post(None) + x, 400) for x in (b"z\r\n", b"1\r\nab\r\n", b"1\na\n0\n\n", b"-1\r\n")),
        *((request(x), 400) for x in (b"A: 1\r\n 2", b"A: 1\rB: 2", b"A: \0")),
        *((request(x), 400) for x in (b"A:\r\n 2", b": 1", b"A B: 1", b"A", b"Host: other")),
        (b"GET / HTTP/1.1\r\n\r\n", 400),
        *(
            (post(None) + x, 400)
            for x in (b"1;\nx\r\n", b"0\r\n\n", b"0\r\n" + GET, b"f" * 16 + LAST)
        ),
        (b"\x16\x03\x01\x02\x00\x01\x00", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
        *((request(line=b"GET %b HTTP/1.1" % x), 400) for x in (b"/a b", b"a", b"*", b"http://[")),
        (request(line=b"GET /\1 HTTP/1.1"), 400),
        (request(line=b"head / HTTP/1.1"), 400),
        (b"GET /\r\n", 400),
        *((request(line=x), 400) for x in (b"GET /", b"GET / RTSP/1.0", b"POST / RTSP/1.1")),
        (request(line=b"GET http://[]@ HTTP/1.1"), 400),
        *((get(x.encode()), 400) for x in ("hé://h/", "http://[::1]:\u0663/")),
        (request(line=b"GET / HTTP/2.0"), 505),
        *((request(line=b"CONNECT %b HTTP/1.1" % x), 501) for x in (b"h:443", b"/")),
    ],
)
def test_a_faulty_request_reaches_no_backend_and_ends_its_connection(stage, sent, status):
    assert stage.start(listeners=[HTTP1_ONLY]).connect().send(sent).refusal()[0] == status
    assert not stage.backend.was_dialled()


def test_a_bad_chunk_in_a_later_read_ends_both_connections(stage):
    client, backend = stage.start().ask(post(None) + b"1\r\na\r\n")
    backend.expect(b"1\r\na\r\n")
    assert client.send(b"zz\r\n").refusal() == (400, "the request's body is malformed")
    assert backend.ended() == b""


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"\x16\x03\x01\x02\x00\x01\x00", "does not begin with a method"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "HTTP/2"),
        (request(line=b"GET /a b HTTP/1.1"), "percent-encoded"),
        (request(b"A: 1", b" 2"), "folded"),
        (b"GET / HTTP/1.1\r\n\r\n", "no Host"),
        (b"GET / HTTP/1.1\r\nHost: a b\r\n\r\n", "not a host"),
        (b"GET / HTTP/1.1\r\nHost: user@h/admin?\r\n\r\n", "not a host"),
        (request(b"Host: h"), "repeats its Host"),
    ],
)
def test_a_refusal_names_the_mistakes_that_ordinary_clients_make(stage, sent, cause):
    assert cause in stage.start(listeners=[HTTP1_ONLY]).connect().send(sent).refusal()[1]

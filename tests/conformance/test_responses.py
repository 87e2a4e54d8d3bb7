"""A response reaches the client as it was sent, or visibly does not."""

import gzip

import pytest

from tests.harness.stage import CHUNKED, GET, OK, SWITCHED, closing, forwarded, post, request

HEAD = request(line=b"HEAD / HTTP/1.1")
OLD_GET = request(b"Connection: keep-alive", line=b"GET / HTTP/1.0")
UNFRAMED = b"HTTP/1.1 200 OK\r\n\r\n"
CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
ZIPPED = gzip.compress(b"a" * 1000, mtime=0)


def response(*headers, line=b"HTTP/1.1 200 OK"):
    return b"\r\n".join((line, *headers, b"\r\n"))


def both_go_on(client, backend):
    client.send(GET)
    backend.expect(forwarded(GET)).send(OK)
    client.expect(OK)


@pytest.mark.parametrize(
    ("asked", "sent"),
    [
        (GET, response(b"content-LENGTH:0", b"Set-Cookie: a", b"X:  \xff ", b"set-cookie: b")),
        (GET, response(b"Content-Length: 0", b"X-Empty:", line=b"HTTP/1.1 599 caf\xe9")),
        (GET, response(b"Content-Encoding: gzip", b"Content-Length: %d" % len(ZIPPED)) + ZIPPED),
        (GET, response(b"Set-Cookie: " + b"x" * 30000, b"Content-Length: 0")),
        (GET, response(line=b"HTTP/1.1 204 No Content")),
        (GET, response(b"Content-Length: 0", line=b"HTTP/1.1 204 No Content")),
        (GET, response(line=b"HTTP/1.1 304 Not Modified")),
        (GET, response(b"Content-Length: 9", line=b"HTTP/1.1 304 Not Modified")),
        (GET, response(b"Link: </a>", line=b"HTTP/1.1 103 Early Hints") + CONTINUE + OK),
        (GET, response(line=b"HTTP/1.1 102 Processing") + OK),
        (HEAD, response(b"Content-Length: 9")),
        (HEAD, UNFRAMED),
    ],
    ids=lambda value: repr(value[:40]),
)
def test_a_response_crosses_byte_for_byte(stage, asked, sent):
    client, backend = stage.start().ask(asked)
    backend.send(sent)
    both_go_on(client.expect(sent), backend)


BOTH = b"Content-Length: 9", b"Transfer-Encoding: chunked"
NOT_MODIFIED = b"HTTP/1.1 304 Not Modified"


@pytest.mark.parametrize(
    ("asked", "sent", "clean"),
    [
        (GET, OK.replace(b"\r", b""), OK),
        (GET, OK.replace(b" OK", b""), OK.replace(b"OK", b"")),
        (GET, b"\r\nHTTP/1.2  200\tOK\nContent-Length: 02\r\n\nok", OK),
        (GET, response(b"Content-Length: 2", b"content-length: 2") + b"ok", OK),
        (GET, response(b"Content-Length: 2, 2") + b"ok", OK),
        (GET, (CHUNKED + b"2\r\nok\r\n0\r\n\r\n").replace(b"\r", b""), None),
        (GET, CHUNKED + b"2 \r\nok\r\n0\r\nA : 1\r\n 2\r\nB: \0\r\n\r\n", None),
        (HEAD, response(*BOTH), UNFRAMED),
        (GET, response(*BOTH, line=NOT_MODIFIED), response(line=NOT_MODIFIED)),
    ],
    ids=lambda value: repr(value)[:60],
)
def test_a_sloppy_response_is_sent_on_clean(stage, asked, sent, clean):
    client, backend = stage.start().ask(asked)
    backend.send(sent)
    both_go_on(client.expect(clean or CHUNKED + b"2\r\nok\r\n0\r\n\r\n"), backend)


def test_a_426_says_what_to_upgrade_to(stage):
    line, upgrade = b"HTTP/1.1 426 Upgrade Required", (b"Connection: Upgrade", b"Upgrade: TLS/1.2")
    client, backend = stage.start().ask()
    backend.send(response(*upgrade, b"Content-Length: 0", line=line))
    both_go_on(client.expect(response(b"Content-Length: 0", *upgrade, line=line)), backend)


def test_head_of_a_chunked_resource_has_no_body(stage):
    client, backend = stage.start().ask(HEAD)
    backend.send(CHUNKED)
    both_go_on(client.expect(UNFRAMED), backend)


def test_hop_by_hop_headers_stop_here(stage):
    client, backend = stage.start().ask()
    hops = b"X-A: 1", b"Connection: x-a, Upgrade, Content-Length", b"Upgrade: h2,h2c", b"TE: x"
    more = b"keep-alive: timeout=5", b"Proxy-Authenticate: Basic", b"CONNECTION: X-B", b"x-b: 1"
    backend.send(response(*hops, b"Content-Length: 2", *more) + b"ok")
    both_go_on(client.expect(OK), backend)


def test_chunks_and_trailers_cross(stage):
    client, backend = stage.start().ask()
    backend.send(
        CHUNKED + b"2 ; a=b\r\nab\r\n1\r\nc\r\n0\r\nX-Sum: \xff\r\nTE: x\r\nX-B: 2\r\n\r\n"
    )
    assert client.expect(CHUNKED).chunked() == (b"abc", b"X-Sum: \xff\r\nX-B: 2\r\n")
    both_go_on(client, backend)


@pytest.mark.parametrize("closes", [False, True])
def test_tiny_chunks_cross_whole_in_several_turns(stage, closes):
    client, backend = stage.start().ask()
    with stage.frozen():
        backend.send(CHUNKED + b"1\r\na\r\n" * 20_000 + b"0\r\n\r\n")
        if closes:
            backend.close()
    first = int(client.expect(CHUNKED).through(b"\r\n"), 16)
    assert first <= 1000
    assert client.expect(b"a" * first + b"\r\n").chunked() == (b"a" * (20_000 - first), b"")
    if not closes:
        both_go_on(client, backend)


@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
def test_a_body_that_ends_with_a_close_is_chunked_for_the_client(stage, version):
    client, backend = stage.start().ask()
    backend.send(UNFRAMED.replace(b"1.1", version) + b"abc").close()
    assert client.expect(CHUNKED).chunked() == (b"abc", b"")
    client.send(GET)
    stage.backend.asked()


def test_an_http_1_0_client_gets_no_chunks_and_no_1xx(stage):
    client, backend = stage.start().ask(OLD_GET)
    backend.send(CONTINUE + CHUNKED + b"3\r\nabc\r\n0\r\nX: 1\r\n\r\n")
    assert client.rest() == closing(UNFRAMED) + b"abc"


@pytest.mark.parametrize(
    ("asked", "sent", "expected"),
    [
        (GET, closing(OK), OK),
        (GET, OK.replace(b"OK\r\n", b"OK\r\nProxy-Connection: close\r\n"), OK),
        (GET, OK.replace(b"1.1", b"1.0"), OK),
        (GET, OK + OK, OK),
        (GET, CHUNKED + b"0\r\n\r\n" + OK, CHUNKED + b"0\r\n\r\n"),
        (GET, CHUNKED + b"0\r\n\r\njunk", CHUNKED + b"0\r\n\r\n"),
        (HEAD, OK, OK[:-2]),
        (GET, OK[:-2].replace(b"200", b"204"), UNFRAMED.replace(b"200", b"204")),
    ],
)
def test_a_spent_backend_connection_is_not_used_again(stage, asked, sent, expected):
    client, backend = stage.start().ask(asked)
    backend.send(sent)
    client.expect(expected).send(GET)
    assert backend.ended() == b""
    stage.backend.asked().send(OK)
    client.expect(OK)


def test_what_a_backend_says_unasked_reaches_nobody(stage):
    client, backend = stage.start().ask()
    backend.send(OK)
    client.expect(OK)
    assert backend.send(response(line=b"HTTP/1.1 408 Request Timeout")).ended() == b""
    client.send(GET)
    stage.backend.asked().send(OK)
    client.expect(OK)


@pytest.mark.parametrize(
    "sent",
    [
        *(b"SSH-2.0-x\r\n", b"\r\n\r\nx", SWITCHED),
        *(response(line=x) for x in (b"HTTP/2 200 OK", b"HTTP/1.1 20 OK", b"HTTP/1.1 099 X")),
        *(response(line=x) for x in (b"ICE/1.0 200 OK", b"HTTP/1.1 2000 OK", b"HTTP/1.1 200 a\nb")),
        *(response(x) for x in (b"A: 1\r\n 2", b"A:\r\n 2", b"A: 1\rB: 2", b"A")),
        *(response(x) for x in (b"A:\n 2", b"A:\r 2", b"A: \0", b"Content-Length : 0")),
        *(response(b"Content-Length:" + x) for x in (b"-1", b"1,2", b"", b"\r\n 0", b"9" * 5000)),
        response(b"Content-Length: 1", b"Content-Length: 2"),
        response(b"Content-Length: 5", b"Transfer-Encoding: chunked"),
        response(b"Transfer-Encoding: chunked", b"Content-Length: 5"),
        response(b"Transfer-Encoding: chunked", b"Transfer-Encoding: chunked"),
        *(response(b"Transfer-Encoding: " + x) for x in (b"gzip", b"gzip, chunked", b"")),
        CHUNKED.replace(b"1.1", b"1.0"),
        CHUNKED + b"zz\r\n",
    ],
    ids=lambda value: repr(value[:70]),
)
def test_a_malformed_response_is_a_502_and_ends_its_connection(stage, sent):
    client, backend = stage.start().ask()
    backend.send(sent)
    assert client.refusal() == (502, "the backend's response is malformed")
    assert backend.ended() == b""
    assert (stage.errors(), stage.reported) == ({"malformed": 1}, [])


def test_endless_1xx_responses_are_a_502(stage):
    client, backend = stage.start().ask()
    backend.send(CONTINUE * 101)
    assert client.expect(CONTINUE * 100).refusal()[0] == 502


def test_a_refusal_of_head_has_no_body(stage):
    client, backend = stage.start().ask(HEAD)
    backend.send(b"nonsense")
    assert client.head().startswith(b"HTTP/1.1 502 Bad Gateway\r\n")
    assert client.rest() == b""


@pytest.mark.parametrize(
    ("sent", "seen", "end"),
    [
        (OK[:-1], OK[:-1], "close"),
        (OK[:-1], OK[:-1], "reset"),
        (CHUNKED + b"5\r\nab", CHUNKED + b"2\r\nab\r\n", "close"),
        (CHUNKED + b"2\r\nab\r\n0\r\n", CHUNKED + b"2\r\nab\r\n", "close"),
        (CHUNKED + b"2\r\nab\r\n", CHUNKED + b"2\r\nab\r\n", "garble"),
        (UNFRAMED + b"ab", CHUNKED + b"2\r\nab\r\n", "reset"),
    ],
)
def test_a_response_that_is_cut_short_looks_so(stage, sent, seen, end):
    client, backend = stage.start().ask()
    backend.send(sent)
    client.expect(seen)
    backend.send(b"zz\r\n") if end == "garble" else getattr(backend, end)()
    assert client.ended() == b""
    assert not stage.backend.was_dialled()


@pytest.mark.parametrize("cause", ["backend", "client"])
def test_only_a_reset_shows_an_http_1_0_client_a_cut(stage, cause):
    client, backend = stage.start().ask(OLD_GET)
    backend.send(CHUNKED + b"2\r\nab\r\n")
    client.expect(closing(UNFRAMED) + b"ab")
    backend.close() if cause == "backend" else client.half_close()
    client.expect_reset()


def test_the_head_and_each_event_arrive_as_they_are_sent(stage):
    client, backend = stage.start().ask()
    for piece in (CHUNKED, *(b"9\r\ndata: %d\n\n\r\n" % i for i in range(3)), b"0\r\n\r\n"):
        backend.send(piece)
        client.expect(piece)


def test_the_backend_decides_on_an_expectation(stage):
    head = post(2, b"Expect: 100-continue")
    client = stage.start().connect().send(head)
    backend = stage.backend.accept().expect(forwarded(head)).send(CONTINUE)
    client.expect(CONTINUE).send(b"ab")
    backend.expect(b"ab").send(OK)
    client.expect(OK).send(head)

    refused = response(b"Content-Length: 0", line=b"HTTP/1.1 417 Expectation Failed")
    backend.expect(forwarded(head)).send(refused)
    assert client.rest() == closing(refused)
    assert backend.ended() == b""


@pytest.mark.parametrize("backend_closes", [False, True])
def test_an_answer_before_the_upload_ends_reaches_a_client_that_sends_on(stage, backend_closes):
    client, backend = stage.start().ask(post(1 << 30))
    client.flood()
    with stage.frozen():
        backend.send(OK)
        if backend_closes:
            backend.close()
    client.send(bytes(4 << 20))
    assert client.rest() == closing(OK)
    assert stage.errors() == {}


def test_an_answer_is_read_even_if_a_write_fails_first(stage):
    client, backend = stage.start().ask(post(100))
    with stage.frozen():
        client.send(b"a")
        backend.send(OK).reset()
    assert client.rest() == closing(OK)


def test_both_bodies_may_flow_at_once(stage):
    client, backend = stage.start().ask(post(3))
    backend.send(CHUNKED)
    client.expect(closing(CHUNKED))
    for _ in range(3):
        client.send(b"a")
        backend.expect(b"a").send(b"1\r\nA\r\n")
        client.expect(b"1\r\nA\r\n")
    backend.send(b"0\r\n\r\n")
    assert client.rest() == b"0\r\n\r\n"

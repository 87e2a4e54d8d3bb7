"""Neither the size of a read nor the speed of a reader changes what arrives."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.stage import (
    CHUNKED,
    GET,
    OK,
    PATIENT,
    SWITCHED,
    UPGRADE,
    closing,
    forwarded,
    post,
)

MOST_IN_TRANSIT = 64 << 20  # the kernel's buffers, and far less than `flood` offers
HINTS = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"
# Whether a POST takes an idle backend connection depends on that connection's age, so none is kept.
LAST = closing(OK)


def ways_to_split(data):
    yield [data[i : i + 1] for i in range(len(data))]
    for i in range(1, len(data)):
        yield [data[:i], data[i:]]


def test_requests_may_be_split_anywhere(stage):
    client, head = stage.start(timeouts=PATIENT).connect(), post(3, b"X-Empty: ", b"X: a \xff")
    for pieces in ways_to_split(head + b"abc" + GET):
        stage.feed(client, pieces)
        for expected in forwarded(head) + b"abc", forwarded(GET):
            assert stage.backend.accept().expect(expected).send(LAST).ended() == b""
            client.expect(OK)


def test_a_chunked_request_may_be_split_anywhere(stage):
    client = stage.start(timeouts=PATIENT).connect()
    for pieces in ways_to_split(post(None) + b"2;x\r\nab\r\n1\r\nc\r\n0\r\nX: 1\r\n\r\n"):
        stage.feed(client, pieces)
        backend = stage.backend.asked()
        assert backend.chunked() == (b"abc", b"")
        assert backend.send(LAST).ended() == b""
        client.expect(OK)


def test_heads_with_bare_line_feeds_may_be_split_anywhere(stage):
    client, backend = stage.start().ask()
    splits = ways_to_split(b"\r\nGET / HTTP/1.1\nHost: h\n\r\n")
    for up, down in zip(splits, ways_to_split(b"\nHTTP/1.1 204 No Content\n\n"), strict=False):
        stage.feed(backend, down)
        stage.feed(client.expect(b"HTTP/1.1 204 No Content\r\n\r\n"), up)
        backend.expect(forwarded(GET))


def test_a_response_may_be_split_anywhere(stage):
    client, backend = stage.start().ask()
    for pieces in ways_to_split(HINTS + OK.replace(b"OK", b"OK\r\nConnection: keep-alive")):
        stage.feed(backend, pieces)
        client.expect(HINTS + OK).send(GET)
        backend.expect(forwarded(GET))


def test_a_chunked_response_may_be_split_anywhere(stage):
    client, backend = stage.start().ask()
    for pieces in ways_to_split(CHUNKED + b"2;x\r\nab\r\n1\r\nc\r\n0\r\nE:\r\nX: 1\r\n\r\n"):
        stage.feed(backend, pieces)
        assert client.expect(CHUNKED).chunked() == (b"abc", b"E: \r\nX: 1\r\n")
        client.send(GET)
        backend.expect(forwarded(GET))


def test_an_upgrade_may_be_split_anywhere(stage):
    stage.start(timeouts=PATIENT)
    splits = zip(ways_to_split(UPGRADE + b"up"), ways_to_split(SWITCHED + b"down"), strict=False)
    for up, down in splits:
        client = stage.connect()
        stage.feed(client, up)
        backend = stage.backend.asked()
        stage.feed(backend, down)
        client.expect(SWITCHED + b"down").close()
        assert backend.rest() == b"up"
        backend.close()


def test_a_client_that_does_not_read_holds_the_backend_back(stage):
    client, backend = stage.start().ask()
    backend.send(b"HTTP/1.1 200 OK\r\n\r\n")
    sent = backend.flood()
    assert sent < MOST_IN_TRANSIT
    backend.close()
    assert len(client.expect(CHUNKED).chunked()[0]) == sent


def test_large_bodies_that_readers_take_in_parts_are_never_mixed(stage):
    stage.start().limit_send_buffers(8192)
    bodies = [random.Random(seed).randbytes(2 << 20) for seed in range(2)]
    head, exchanges = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (2 << 20), []
    with ThreadPoolExecutor() as threads:
        for body in bodies:
            client, backend = stage.ask()
            threads.submit(backend.send, head + body)
            exchanges.append((client.expect(head), body))
        for at in range(0, 2 << 20, 1 << 17):
            alike = [wire.read(1 << 17) == body[at : at + (1 << 17)] for wire, body in exchanges]
            assert alike == [True, True]


def test_a_backend_that_does_not_read_holds_the_client_back(stage):
    client, backend = stage.start().ask(post(1 << 30))
    sent = client.flood()
    assert sent < MOST_IN_TRANSIT
    assert len(backend.read(sent)) == sent


def test_pipelining_without_reading_is_held_back(stage):
    client, backend = stage.start().ask(GET * 2)
    backend.send(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (1 << 30))
    client.socket.settimeout(0.3)
    with pytest.raises(TimeoutError):
        client.send(GET * (MOST_IN_TRANSIT // len(GET)))
    backend.close()


@pytest.mark.parametrize("how", ["close", "reset", "half_close"])
@pytest.mark.parametrize(
    ("asked", "answered"),
    [
        (GET, b""),
        (post(9) + b"a", b""),
        (UPGRADE, b""),
        (GET, HINTS),
        (GET, OK[:-1]),
        (GET * 3, b""),
    ],
    ids=["waiting", "uploading", "upgrading", "informed", "downloading", "pipelining"],
)
def test_a_client_that_hangs_up_frees_its_backend_connection(stage, asked, answered, how):
    client, backend = stage.start().ask(asked)
    backend.send(answered)
    client.expect(answered)
    getattr(client, how)()
    assert backend.ended() == (b"a" if asked.startswith(b"POST") else b"")
    assert [line["status"] for line in stage.logged("request")] == [
        200 if b"200" in answered else 499
    ]
    assert (stage.errors(), stage.reported) == ({}, [])


def test_a_client_that_hangs_up_while_it_is_behind_frees_its_backend_connection(stage):
    client, backend = stage.start().ask()
    backend.send(b"HTTP/1.1 200 OK\r\n\r\n").flood()
    client.close()
    assert backend.ended() == b""

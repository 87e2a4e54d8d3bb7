"""Each limit, at its edge."""

import sys

import pytest

from stickylb.ipc.counters import REFUSED
from stickylb.settings import Limits, Listener
from tests.harness.stage import (
    CHUNKED,
    GET,
    OK,
    PLAIN,
    SWITCHED,
    UPGRADE,
    closing,
    forwarded,
    post,
    request,
)
from tests.harness.wire import eventually
from tests.harness.workers import cap_memory

HEAD, HEADER = 65536, 32768
EMPTY = b"HTTP/1.1 204 No Content\r\n\r\n"
TOO_LARGE = 431, "the request's head is too large"
BODY_TOO_LARGE = 413, "the request's body is too large"


def padded(head, size):
    """To exactly `size` bytes, with three more headers."""
    spare = size - len(head) - 3 * len(b"A: \r\n")
    values = b"a" * 20000, b"a" * 20000, b"a" * (spare - 40000)
    return head[:-2] + b"".join(b"A: %b\r\n" % value for value in values) + b"\r\n"


def with_header(head, size):
    """Whose name and value come to `size` bytes."""
    return head[:-2] + b"A: " + b"a" * (size - 1) + b"\r\n\r\n"


def pieces(data, size):
    return [data[i : i + size] for i in range(0, len(data), size)]


@pytest.mark.parametrize("read", [1000, 1 << 20])
@pytest.mark.parametrize(("grow", "limit"), [(padded, HEAD), (with_header, HEADER)])
def test_a_request_head_may_reach_its_limits_and_not_pass_them(stage, grow, limit, read):
    client = stage.start().connect()
    stage.feed(client, pieces(grow(GET, limit), read))
    backend = stage.backend.accept().expect(forwarded(grow(GET, limit)))
    other = stage.connect()
    stage.feed(other, pieces(grow(GET, limit + 1), read))
    assert other.refusal() == TOO_LARGE
    backend.send(OK)
    client.expect(OK)


@pytest.mark.parametrize("before", [[GET], [post(1), b"a"]], ids=["a head", "a body"])
def test_a_head_is_measured_when_it_begins_in_the_read_of_another_request(stage, before):
    client, head = stage.start().connect(), padded(GET, HEAD + 1)
    stage.feed(client, [*before[:-1], before[-1] + head[:40000], head[40000:]])
    stage.backend.asked().send(OK)
    assert client.expect(OK).refusal() == TOO_LARGE


@pytest.mark.parametrize(
    "sent",
    [
        request(line=b"GET /%b HTTP/1.1" % (b"a" * HEADER)),
        request(*[b"A: 1"] * 1000),
        GET[:-2] + b"A:" + b" " * 2 * HEAD,
        b"\r\n" * HEAD,
    ],
    ids=["target", "count", "spaces", "blank lines"],
)
def test_every_way_to_a_large_head_is_a_431(stage, sent):
    assert stage.start().connect().send(sent).refusal() == TOO_LARGE


@pytest.mark.parametrize(
    "sent",
    [
        request(line=b"GET http://%b[ HTTP/1.1" % (b"@" * 500_000)),
        request(line=b"GET http://%b@[ HTTP/1.1" % (b"@[]" * 150_000)),
        request(line=b"GET%b/ x" % (b" " * 500_000)),
        post(None) + b"0" * 250_000 + b" " * 250_000 + b"x\r\n",
    ],
    ids=["at signs", "brackets", "spaces", "zeros"],
)
def test_no_long_line_takes_time_by_the_square_of_its_length(stage, sent):
    """That would be hours, for which no test waits."""
    assert stage.start(limits=Limits(head=1 << 20)).connect().send(sent).refusal()[0] == 400


def test_endless_chunk_extensions_are_refused_both_ways(stage):
    client, _ = stage.start().ask(post(None))
    assert client.send(b"1;" + b"a" * 2 * HEAD).refusal()[0] == 400
    client, backend = stage.ask()
    backend.send(CHUNKED)
    client.expect(CHUNKED)
    backend.send(b"1;" + b"a" * HEAD)
    assert client.ended() == b""


@pytest.mark.parametrize("read", [1000, 1 << 20])
@pytest.mark.parametrize(("grow", "limit"), [(padded, HEAD), (with_header, HEADER)])
def test_a_response_head_may_reach_its_limits_and_not_pass_them(stage, grow, limit, read):
    client, backend = stage.start().ask()
    stage.feed(backend, pieces(grow(EMPTY, limit), read))
    client.expect(grow(EMPTY, limit)).send(GET)
    backend.head()
    stage.feed(backend, pieces(grow(EMPTY, limit + 1), read))
    assert client.refusal()[0] == 502


def test_limits_head_can_be_lowered(stage):
    client, backend = stage.start(limits=Limits(head=1024)).ask()
    backend.send(with_header(EMPTY, 513))
    assert client.refusal()[0] == 502
    assert stage.connect().send(with_header(GET, 513)).refusal() == TOO_LARGE


def test_a_declared_length_past_limits_body_is_refused_unread(stage):
    stage.start(limits=Limits(body=10))
    assert stage.connect().send(post(11, b"Expect: 100-continue")).refusal() == BODY_TOO_LARGE
    assert stage.connect().send(post(8 << 20) + bytes(8 << 20)).refusal() == BODY_TOO_LARGE
    assert not stage.backend.was_dialled()
    head = request(b"Content-Length: " + b"0" * 5000 + b"10")
    stage.ask(head + bytes(10))[1].expect(bytes(10))


def test_a_chunked_body_past_limits_body_never_looks_whole(stage):
    ten = b"a\r\n0123456789\r\n"
    client, backend = stage.start(limits=Limits(body=10)).ask(post(None) + ten + b"0\r\n\r\n")
    backend.expect(ten + b"0\r\n\r\n").send(closing(OK))
    client.expect(OK)

    client, backend = stage.ask(post(None) + ten)
    backend.expect(ten)
    assert client.send(b"1\r\na\r\n0\r\n\r\n").refusal() == BODY_TOO_LARGE
    assert backend.ended() == b""


def test_connections_past_the_limit_are_refused_at_once_until_there_is_room(stage, authority):
    secure = Listener("127.0.0.1", 0, (authority.issue("localhost"),))
    stage.start(listeners=[PLAIN, secure], limits=Limits(connections=2))
    (first, backend), (tunnelled, far) = stage.ask(), stage.ask(UPGRADE)
    far.send(SWITCHED)
    tunnelled.expect(SWITCHED)

    third = stage.connect().send(GET)
    assert third.refusal() == (503, "the balancer has too many connections")
    assert stage.connect(1).ended() == b""
    assert stage.count(REFUSED) == 2

    backend.send(OK)
    first.expect(OK).close()
    third.close()
    eventually(lambda: stage.gauges()[2] == 1)
    stage.connect().send(GET)
    backend.expect(forwarded(GET))


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_pipelined_heads_of_many_tiny_headers_fit_under_a_cap_on_memory(last_stage):
    """Parsed, each head would take forty times its bytes."""
    stage, head = last_stage.start(), request(*(b"%x: 1" % number for number in range(990)))
    cap_memory(stage.worker.process.pid, 64 << 20)
    waiting = [stage.ask(head * 40) for _ in range(100)]
    client, backend = stage.ask()
    backend.send(OK)
    client.expect(OK)
    client, backend = waiting[0]
    for _ in range(39):
        backend.send(OK).expect(forwarded(head))
        client.expect(OK)
    assert stage.complaints() == []

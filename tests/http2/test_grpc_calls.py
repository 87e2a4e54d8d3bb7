"""Calls from a real gRPC client to a real gRPC server."""

import json
import queue
import random

import grpc
import pytest
from grpc import StatusCode

from stickylb.settings import Listener, Timeouts
from tests.harness.http2 import HTTP2
from tests.harness.http2_grpc import BINARY, DETAILS
from tests.harness.http2_load import Repeating
from tests.harness.wire import PATIENCE, eventually


@pytest.fixture
def server(grpc_server):
    return grpc_server()


@pytest.fixture
def client(stage, server, grpc_client):
    stage.start((server, HTTP2))
    return grpc_client()


class Chat:
    """A call that streams both ways."""

    def __init__(self, client):
        self._outbox = queue.Queue()
        self.call = client.call("Chat", iter(self._outbox.get, None), "stream_stream")
        self.call.add_done_callback(lambda _: self._outbox.put(None))

    def say(self, message):
        self._outbox.put(message)
        return next(self.call)

    def end(self):
        self._outbox.put(None)
        return list(self.call), self.call.code()


def ending(call):
    """The status with which a stream of answers breaks off."""
    with pytest.raises(grpc.RpcError) as raised:
        next(call)
    return raised.value.code()


@pytest.mark.parametrize("size", [0, 5, 12 << 20])
def test_a_unary_call(client, size):
    message = random.Random(size).randbytes(size)
    assert client.call("Echo", message) == message


def test_a_stream_of_requests(client):
    messages = [b"%d," % number for number in range(3000)]
    assert client.call("Join", iter(messages), "stream_unary") == b"".join(messages)


def test_a_stream_of_answers(client):
    words = [b"%d" % number for number in range(3000)]
    assert list(client.call("Split", b" ".join(words), "unary_stream")) == words


def test_streams_both_ways_take_turns(client):
    chat = Chat(client)
    assert [chat.say(b"word %d" % n) for n in range(50)] == [b"WORD %d" % n for n in range(50)]
    assert chat.end() == ([], StatusCode.OK)


def test_more_calls_at_once_than_a_connection_takes_are_all_answered(client):
    echo, messages = client.method("Echo"), [b"%d" % number for number in range(400)]
    calls = [echo.future(message, timeout=PATIENCE) for message in messages]
    assert [call.result() for call in calls] == messages


def test_a_compressed_message_crosses(client):
    assert client.call("Echo", bytes(100_000), compression=grpc.Compression.Gzip) == bytes(100_000)


def test_metadata_crosses_before_and_after(client):
    sent = [("tenant", "a"), ("tenant", "b"), ("trace-bin", BINARY)]
    answer, call = client.method("Metadata").with_call(b"", metadata=sent, timeout=PATIENCE)
    seen = [tuple(pair) for pair in json.loads(answer)]
    assert {*sent[:2], ("trace-bin", BINARY.hex()), ("x-forwarded-for", "127.0.0.1")} <= set(seen)
    assert ("before", "1") in call.initial_metadata()
    assert list(call.trailing_metadata()) == [("after", "2"), ("after", "3"), ("after-bin", BINARY)]


def test_an_error_with_no_answer_keeps_its_status_and_details(client):
    error = client.failure("Fail")
    assert (error.code(), error.details()) == (StatusCode.NOT_FOUND, DETAILS)
    assert ("cause-bin", BINARY) in error.trailing_metadata()


def test_an_error_after_an_answer_keeps_its_status_and_details(client):
    call = client.call("Break", b"first", "unary_stream")
    assert (next(call), ending(call), call.details()) == (b"first", StatusCode.ABORTED, DETAILS)


def test_an_error_that_comes_during_an_upload_keeps_its_status(client):
    for _ in range(10):
        error = client.failure("Unknown", bytes(2 << 20))
        assert (error.code(), error.details()) == (StatusCode.UNIMPLEMENTED, "Method not found!")


def test_the_server_learns_the_deadline(client):
    assert 400 < float(client.call("Deadline", timeout=500)) < 510


def test_a_call_that_passes_its_deadline_ends_on_both_sides(stage, client, server):
    client.call("Echo")
    assert client.failure("Wait", timeout=0.5).code() == StatusCode.DEADLINE_EXCEEDED
    eventually(lambda: not any(context.is_active() for context in server.waiting))
    eventually(lambda: stage.gauges()[0] == 0)


@pytest.mark.parametrize("has_answered", [False, True])
def test_cancelling_reaches_the_server(client, server, has_answered):
    if has_answered:
        call = client.call("Watch", b"first", "unary_stream", timeout=None)
        next(call)
    else:
        call = client.method("Wait").future(b"")
    (context,) = eventually(lambda: server.waiting)
    assert context.is_active()
    call.cancel()
    eventually(lambda: not context.is_active())
    assert client.call("Echo", b"after") == b"after"


def test_tls_on_both_sides(stage, authority, grpc_server, grpc_client):
    certificate = authority.issue("127.0.0.1")
    backend = grpc_server(certificate=certificate), HTTP2 | {"ca": authority.file}
    stage.start(backend, listeners=[Listener("127.0.0.1", 0, (certificate,))])
    client = grpc_client(authority.file)
    assert ["x-forwarded-proto", "https"] in json.loads(client.call("Metadata"))
    assert client.call("Echo", bytes(2 << 20)) == bytes(2 << 20)


def test_no_call_is_lost_or_repeated_on_the_way_to_a_backend_that_stops_gracefully(
    stage, grpc_server, grpc_client
):
    a, b = grpc_server("A"), grpc_server("B")
    stage.start((a, HTTP2), (b, HTTP2))
    client, numbers, answered = grpc_client(), iter(range(1 << 30)), []

    def call():
        message = b"%d" % next(numbers)
        ended = client.method("Name").future(message, timeout=PATIENCE)
        # A stopping grpcio server itself cancels the calls that it has taken but not yet begun.
        # None of the balancer's own errors has that status.
        if ended.code() != StatusCode.CANCELLED:
            ended.result()
            answered.append(message)

    watch = client.call("Watch", b"first", "unary_stream")
    assert next(watch) == b"first"
    with Repeating([call] * 4) as load:
        load.rounds()
        stopped = a.stop(grace=PATIENCE)
        load.rounds(20)
    a.release.set()
    assert list(watch) == [b"released"]
    assert stopped.wait(PATIENCE)
    assert a.served
    assert b.served
    served = a.served + b.served
    assert len(set(served)) == len(served)
    assert set(answered) <= set(served)


def test_a_backend_that_stops_at_once_leaves_its_calls_unavailable(client, server):
    chat = Chat(client)
    chat.say(b"a")
    server.stop()
    assert ending(chat.call) == StatusCode.UNAVAILABLE


def test_our_own_error_reaches_a_real_client_as_a_status(stage, grpc_client):
    stage.start((stage.origin(listening=False), HTTP2))
    error = grpc_client().failure("Echo", bytes(1 << 20))
    assert (error.code(), error.details()) == (
        StatusCode.UNAVAILABLE,
        "no backend could be reached",
    )


def test_quiet_streams_outlast_the_idle_and_response_timeouts(stage, client, server):
    chat, watch = Chat(client), client.call("Watch", b"first", "unary_stream")
    assert (chat.say(b"a"), next(watch)) == (b"A", b"first")
    stage.change(timeouts=Timeouts(idle=0.5, response=0.5))
    unspoken = Chat(client)
    stage.worker.beats(10)
    server.release.set()
    assert (chat.say(b"b"), unspoken.say(b"c"), next(watch)) == (b"B", b"C", b"released")

"""The balancer's own errors, as the statuses that a gRPC client understands."""

from urllib.parse import unquote

import pytest

from stickylb.settings import Limits, Route, Timeouts
from tests.harness.http2 import HTTP2, Server, connect, start_with_http2_backend
from tests.harness.wire import eventually

DEADLINE_EXCEEDED, PERMISSION_DENIED, RESOURCE_EXHAUSTED = 4, 7, 8
UNIMPLEMENTED, INTERNAL, UNAVAILABLE = 12, 13, 14
GRPC = "content-type", "application/grpc"
MESSAGE = b"\0\0\0\0\2hi"


def call(client, *headers, content_type=GRPC[1], **pseudo):
    """The head alone."""
    return client.post(
        "/s/M", ("content-type", content_type), ("te", "trailers"), *headers, **pseudo
    )


def status_in(fields):
    assert unquote(fields.one("grpc-message")).strip()
    return int(fields.one("grpc-status"))


def trailers_only(stream):
    """The gRPC status of a response that is one header list."""
    head = stream.head()
    assert (head.status, stream.has_ended, stream.data) == (200, True, b"")
    assert head.one("content-type").startswith("application/grpc")
    assert head.all("content-length") in ([], ["0"])
    return status_in(head)


def answering(stage, **settings):
    """A client's stream and the backend's, once one message has crossed each way."""
    stream = call(connect(start_with_http2_backend(stage, **settings))).send(MESSAGE)
    asked = Server(stage.backend).asked().respond(GRPC, body=MESSAGE, end=False)
    assert (stream.head().status, stream.read(len(MESSAGE))) == (200, MESSAGE)
    return stream, asked


def final_status(stream):
    assert stream.rest() == b""
    return status_in(stream.head())


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({"routes": (Route("default", allow=("127.20.0.0/16",)),)}, [], PERMISSION_DENIED),
        ({"limits": Limits(body=1)}, [("content-length", "7")], RESOURCE_EXHAUSTED),
        ({"limits": Limits(head=4096)}, [("x", "v" * 2500)], RESOURCE_EXHAUSTED),
        ({"maintenance": True}, [], UNAVAILABLE),
        ({}, [("host", "other")], INTERNAL),
    ],
    ids=["403", "413", "431", "503", "400"],
)
def test_a_refusal_is_a_status(stage, settings, headers, status):
    client = connect(start_with_http2_backend(stage, **settings))
    assert trailers_only(call(client, *headers)) == status


def test_a_call_with_no_route_is_unimplemented(stage):
    stage.start(pools={"api": [(stage.origin(), HTTP2)]}, routes=(Route("api", path="/api"),))
    assert trailers_only(call(connect(stage))) == UNIMPLEMENTED


def test_a_call_past_its_clients_rate_is_resource_exhausted(stage):
    start_with_http2_backend(stage, limits=Limits(client_rate=(1, 3600)))
    client = connect(stage, source="127.22.0.1")
    call(client)
    Server(stage.backend).asked()
    assert trailers_only(call(client)) == RESOURCE_EXHAUSTED


@pytest.mark.parametrize("content_type", ["application/grpc", "application/grpc+proto"])
def test_a_backend_that_cannot_be_reached_is_unavailable(stage, content_type):
    stage.start((stage.origin(listening=False), HTTP2))
    assert trailers_only(call(connect(stage), content_type=content_type)) == UNAVAILABLE
    assert [line["status"] for line in eventually(lambda: stage.logged("request"))] == [502]


@pytest.mark.parametrize("content_type", ["application/grpc-web", "application/grpcx"])
def test_other_types_get_ordinary_responses(stage, content_type):
    stream = call(connect(stage.start(maintenance=True)), content_type=content_type)
    assert stream.head().status == 503


def test_a_backends_own_trailers_only_response_stays_one_header_list(stage):
    stream = call(connect(start_with_http2_backend(stage))).send(MESSAGE, end=True)
    error = ("grpc-status", "5"), ("grpc-message", "gone")
    Server(stage.backend).asked().respond(GRPC, *error, body=b"")
    assert trailers_only(stream) == 5


def test_a_backend_that_dies_in_an_answer_ends_the_call_as_unavailable(stage):
    stream, asked = answering(stage)
    asked.connection.wire.close()
    assert final_status(stream) == UNAVAILABLE


def test_a_stream_of_requests_past_the_limit_of_a_body_ends_as_resource_exhausted(stage):
    stream, asked = answering(stage, limits=Limits(body=10))
    assert final_status(stream.send(MESSAGE)) == RESOURCE_EXHAUSTED
    asked.until_reset()
    assert not asked.has_ended


def test_a_whole_request_with_no_answer_has_the_response_timeout(stage):
    client = connect(start_with_http2_backend(stage, timeouts=Timeouts(response=0.3)))
    stream = call(client).send(MESSAGE, end=True)
    Server(stage.backend).asked()
    assert trailers_only(stream) == DEADLINE_EXCEEDED


def test_a_request_that_is_still_open_has_the_tunnel_timeout(stage):
    client = connect(start_with_http2_backend(stage, timeouts=Timeouts(tunnel=0.3)))
    stream = call(client).send(MESSAGE)
    Server(stage.backend).asked()
    assert trailers_only(stream) == DEADLINE_EXCEEDED


@pytest.mark.parametrize("is_whole", [False, True])
def test_an_answer_that_has_begun_has_the_tunnel_timeout(stage, is_whole):
    stream, asked = answering(stage, timeouts=Timeouts(tunnel=0.6))
    if is_whole:
        stream.send(end=True)
    assert final_status(stream) == DEADLINE_EXCEEDED
    assert asked.until_reset()


def test_a_quiet_answer_has_neither_the_idle_nor_the_response_timeout(stage):
    stream, asked = answering(stage, timeouts=Timeouts(idle=0.5, response=0.5))
    stream.send(end=True)
    stage.worker.beats(9)
    asked.send(MESSAGE)
    assert stream.read(len(MESSAGE)) == MESSAGE

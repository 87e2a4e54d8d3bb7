"""A stop, a retirement and a changed listener send a GOAWAY in two steps, and lose no request."""

import socket

import pytest
from h2.errors import ErrorCodes

from stickylb.ipc.messages import Retire, Stop
from stickylb.settings import Listener, Timeouts
from tests.harness.http2 import LARGEST, PREFACE, Client, GoAway, connect, is_served
from tests.harness.stage import CHUNKED, OK
from tests.harness.wire import eventually

WARNING = GoAway(LARGEST, ErrorCodes.NO_ERROR)
CAUSES = {
    "stop": lambda stage: stage.worker.send(Stop(False)),
    "retire": lambda stage: stage.worker.send(Retire()),
    "changed listener": lambda stage: stage.change(
        listeners=[Listener("127.0.0.1", 0, tcp="default")]
    ),
    "removed listener": lambda stage: stage.remove_listener(0),
}
each_cause = pytest.mark.parametrize("cause", CAUSES.values(), ids=CAUSES)
each_ending = pytest.mark.parametrize("message", [Stop(False), Retire()], ids=repr)


@pytest.fixture
def stage(last_stage):
    return last_stage


def exit_status(stage):
    return stage.worker.process.wait(30)


@each_cause
def test_a_request_that_crosses_the_first_goaway_is_served(stage, cause):
    client = connect(stage.start())
    early, early_backend = client.get(), stage.backend.asked()
    client.answers_pings = False
    cause(stage)
    client.wait(lambda: client.goaways and client.unanswered_pings)
    assert client.goaways == [WARNING]
    late, late_backend = client.post().send(b"body", end=True), stage.backend.asked()
    client.answer_pings()
    client.wait(lambda: len(client.goaways) > 1)
    assert client.goaways[1] == (late.id, ErrorCodes.NO_ERROR)
    assert late_backend.chunked() == (b"body", b"")
    for stream, backend in (late, late_backend), (early, early_backend):
        backend.send(OK)
        assert stream.response() == (200, b"ok")
    assert client.until_closed() == (late.id, ErrorCodes.NO_ERROR)


@each_ending
def test_an_idle_connection_is_sent_away_and_the_worker_exits(stage, message):
    client = connect(stage.start())
    assert is_served(stage, client)
    stage.worker.send(message)
    assert client.until_closed() == (1, ErrorCodes.NO_ERROR)
    assert client.goaways[0] == WARNING
    client.wire.close()
    assert exit_status(stage) == 0


def test_a_stream_beyond_the_last_goaway_reaches_no_backend(stage):
    client = connect(stage.start())
    stream, backend = client.get(), stage.backend.asked()
    stage.worker.send(Retire())
    client.wait(lambda: len(client.goaways) > 1)
    client.get()
    client.ping()
    stage.settle()
    assert not stage.backend.was_dialled()
    backend.send(OK)
    assert stream.response() == (200, b"ok")


def test_a_retired_worker_keeps_an_event_stream_and_exits_after_it(stage):
    client = connect(stage.start(timeouts=Timeouts(shutdown=0.01)))
    stream, backend = client.get(), stage.backend.asked().send(CHUNKED)
    stage.worker.send(Retire())
    client.wait(lambda: len(client.goaways) > 1)
    stage.worker.beats(3)
    backend.send(b"5\r\nevent\r\n0\r\n\r\n")
    assert stream.response() == (200, b"event")
    client.wire.close()
    assert exit_status(stage) == 0


@each_ending
def test_a_response_that_waits_for_window_is_still_delivered(stage, message):
    client = connect(stage.start(), initial_window_size=0)
    stream = client.get()
    stage.backend.asked().send(OK)
    assert stream.head().status == 200
    stage.worker.send(message)
    client.wait(lambda: len(client.goaways) > 1)
    assert stream.grant(2).rest() == b"ok"


def test_a_preface_that_comes_after_a_retirement_is_sent_away_too(stage):
    wire = stage.start().connect()
    stage.feed(wire, [PREFACE[:5]])
    stage.worker.send(Retire())
    stage.settle()
    client = Client(wire, preface=PREFACE[5:])
    assert is_served(stage, client)
    assert client.until_closed() == (1, ErrorCodes.NO_ERROR)


@pytest.mark.parametrize("at_once", [False, True])
def test_a_stop_cuts_a_stream_that_outlasts_its_time(stage, at_once):
    client = connect(stage.start(timeouts=Timeouts(shutdown=600 if at_once else 0.1)))
    stream = client.get()
    stage.backend.asked().send(CHUNKED)
    stream.head()
    stage.worker.send(Stop(at_once))
    client.until_closed()
    assert (stream.has_ended, exit_status(stage)) == (False, 0)


def test_a_snapshot_that_leaves_the_listener_alone_sends_nobody_away(stage):
    client = connect(stage.start())
    stage.change(timeouts=Timeouts(idle=600)).settle()
    assert is_served(stage, client)
    assert not client.ping().goaways


def test_a_client_that_says_goaway_still_gets_its_answers(stage):
    client = connect(stage.start())
    stream, backend = client.get(), stage.backend.asked()
    client.go_away(0)
    client.ping()
    backend.send(OK)
    assert stream.response() == (200, b"ok")


def test_the_end_of_a_download_reaches_a_reader_that_comes_back_long_after(last_stage):
    """It is all in the kernel by then, which drops it if the client speaks to a closed socket."""
    stage, size = last_stage.start(), 300_000
    stage.limit_send_buffers(1 << 20)
    client = connect(stage)
    client.wire.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    stream = client.get()
    head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size
    stage.backend.asked().send(head + bytes(size))
    eventually(lambda: stage.codes("A"))
    stage.worker.send(Retire())
    stage.worker.beats(50)
    assert len(stream.grant(1).response()[1]) == size

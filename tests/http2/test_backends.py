"""Backends with `http2: true`, for clients of either version."""

from select import select

import pytest
from h2.errors import ErrorCodes

from stickylb.settings import Timeouts
from tests.harness.http2 import HTTP2, PREFACE, Server, connect, offering, start_with_http2_backend
from tests.harness.stage import GET, OK, SWITCHED, UPGRADE, get, post, request, values
from tests.harness.wire import eventually

MOST_STREAMS = 100
REPLAYABLE = 1 << 20


def ask(stage, **settings):
    """An HTTP/2 client's stream, and the backend's stream once the head has crossed."""
    stream = connect(start_with_http2_backend(stage, **settings)).get()
    return stream, Server(stage.backend).asked()


def is_being_dialled(origin):
    return bool(select([origin.socket], [], [], 0)[0])


# What crosses.


def test_an_http_1_request_becomes_a_stream_and_its_response_comes_back(stage):
    hop_by_hop = b"Connection: keep-alive, X-Hop", b"X-Hop: 1", b"Keep-Alive: 5", b"TE: gzip"
    client = start_with_http2_backend(stage).connect().send(get(b"/x?y", b"X-Mine: A", *hop_by_hop))
    asked = Server(stage.backend).stream()
    assert dict(asked.head()) == {
        ":method": "GET",
        ":scheme": "http",
        ":authority": "h",
        ":path": "/x?y",
        "x-mine": "A",
        "x-forwarded-for": "127.0.0.1",
        "x-forwarded-proto": "http",
        "x-forwarded-host": "h",
    }
    assert asked.rest() == b""
    asked.respond(("content-length", "2"), ("set-cookie", "a"), ("set-cookie", "b"), status=404)
    head = client.head()
    assert head.startswith(b"HTTP/1.1 404 ")
    assert (values(head, b"Set-Cookie"), client.read(2)) == ([b"a", b"b"], b"ok")


@pytest.mark.parametrize(
    "upload",
    [post(5) + b"hello", post(None) + b"2\r\nhe\r\n3\r\nllo\r\n0\r\nX: y\r\n\r\n"],
    ids=["length", "chunked"],
)
def test_an_http_1_body_becomes_data(stage, upload):
    start_with_http2_backend(stage).connect().send(upload)
    asked = Server(stage.backend).stream()
    assert asked.head().all("transfer-encoding") == []
    assert (asked.rest(), asked.header_lists) == (b"hello", [])


def test_an_http_1_client_gets_chunks_and_trailers(stage):
    client = start_with_http2_backend(stage).connect().send(GET)
    Server(stage.backend).asked().respond(end=False).send_headers([("x-sum", "1")], end=True)
    assert values(client.head(), b"Transfer-Encoding") == [b"chunked"]
    assert client.chunked() == (b"ok", b"x-sum: 1\r\n")


def test_an_http_1_client_can_tell_where_an_empty_response_ends(stage):
    client = start_with_http2_backend(stage).connect().send(GET)
    Server(stage.backend).asked().respond(body=b"")
    head = client.head()
    assert values(head, b"Content-Length") == [b"0"] or client.chunked() == (b"", b"")


def test_a_head_request_gets_the_length_and_no_body(stage):
    stream = connect(start_with_http2_backend(stage)).get(method="HEAD")
    Server(stage.backend).asked().respond(("content-length", "7"), body=b"")
    assert (stream.head().one("content-length"), stream.rest()) == ("7", b"")


@pytest.mark.parametrize("version", [1, 2])
def test_te_trailers_crosses(stage, version):
    start_with_http2_backend(stage)
    if version == 1:
        stage.connect().send(request(b"TE: trailers", b"Connection: TE"))
    else:
        connect(stage).get("/", ("te", "trailers"))
    assert Server(stage.backend).stream().head().all("te") == ["trailers"]


def test_both_directions_of_a_stream_flow_at_once(stage):
    stream = connect(start_with_http2_backend(stage)).post()
    asked = Server(stage.backend).asked().respond(body=b"", end=False)
    assert stream.head().status == 200
    for word in b"one", b"two":
        stream.send(word)
        asked.send(asked.read(3).upper())
        assert stream.read(3) == word.upper()
    stream.send(end=True)
    assert asked.rest() == b""
    asked.send_headers([("x-sum", "1")], end=True)
    assert (stream.rest(), stream.head()) == (b"", [("x-sum", "1")])


def test_informational_responses_cross(stage):
    stream, asked = ask(stage)
    asked.send_headers([(":status", "103"), ("link", "</a>")])
    assert stream.head() == [(":status", "103"), ("link", "</a>")]
    asked.respond()
    assert stream.response() == (200, b"ok")


@pytest.mark.parametrize(
    "header",
    [("x", "a\r\nb: c"), ("Upper", "x"), ("transfer-encoding", "chunked"), ("content-length", "x")],
    ids=repr,
)
def test_a_malformed_response_is_a_bad_gateway(stage, header):
    client = start_with_http2_backend(stage).connect().send(post(0))
    Server(stage.backend).asked().respond(header, body=b"", end=False)
    assert client.refusal()[0] == 502


def test_data_past_a_responses_length_never_reaches_an_http_1_client(stage):
    client = start_with_http2_backend(stage).connect().send(GET)
    asked = Server(stage.backend).asked().respond(("content-length", "2"), body=b"o", end=False)
    client.head()
    asked.send(b"k" + OK, end=True)
    assert client.ended() in (b"", b"o", b"ok")


# Cuts.


@pytest.mark.parametrize("cut", ["reset", "reset with NO_ERROR", "close"])
def test_a_cut_response_is_cut_for_clients_of_both_versions(stage, cut):
    stream, first = ask(stage)
    wire, server = stage.connect().send(GET), first.connection
    answers = [asked.respond(end=False) for asked in (first, server.asked())]
    wire.through(b"2\r\nok\r\n")
    assert stream.read(2) == b"ok"
    if cut == "close":
        server.wire.close()
    else:
        for answer in answers:
            answer.reset(ErrorCodes.CANCEL if cut == "reset" else ErrorCodes.NO_ERROR)
    assert (stream.until_reset(), wire.ended()) == (ErrorCodes.INTERNAL_ERROR, b"")


def test_an_answer_that_stops_an_upload_arrives_whole(stage):
    stream = connect(start_with_http2_backend(stage)).post().send(b"part")
    asked = Server(stage.backend).asked()
    with stage.frozen():
        asked.respond(status=413).reset(ErrorCodes.NO_ERROR)
    assert stream.response() == (413, b"ok")


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_client_that_leaves_cancels_its_stream_and_the_connection_is_kept(stage, has_begun):
    stream, asked = ask(stage)
    if has_begun:
        asked.respond(end=False)
        stream.head()
    stream.reset()
    assert asked.until_reset() == ErrorCodes.CANCEL
    wire = stage.connect().send(GET)
    again = asked.connection.asked()
    wire.close()
    assert again.until_reset() == ErrorCodes.CANCEL


def test_a_silent_stream_gives_504_and_is_cancelled(stage):
    stream, asked = ask(stage, timeouts=Timeouts(response=0.5))
    assert (stream.head().status, asked.until_reset()) == (504, ErrorCodes.CANCEL)


# Connections.


@pytest.mark.parametrize("limit", [2, 1000])
def test_streams_share_a_connection_up_to_its_limit_and_then_take_another(stage, limit):
    client = connect(start_with_http2_backend(stage))
    client.get()
    first = Server(stage.backend, max_concurrent_streams=limit)
    first.asked()
    for _ in range(min(limit, MOST_STREAMS) - 1):
        client.get()
        first.asked()
    assert not stage.backend.was_dialled()
    beyond = client.get()
    Server(stage.backend).asked().respond()
    assert beyond.response() == (200, b"ok")


@pytest.mark.parametrize(
    "headers",
    [[], [("content-length", "100000")], [("content-length", "1"), ("cookie", "c" * 9000)]],
    ids=["an upload with no length", "a large upload", "a large head"],
)
def test_a_request_that_could_harm_other_streams_has_a_connection_to_itself(stage, headers):
    stream, asked = ask(stage)
    stream.connection.post("/", *headers)
    alone = Server(stage.backend).asked()
    stream.connection.get()
    assert asked.connection.stream().head().one(":method") == "GET"
    assert len(alone.connection.ping().streams) == 1


def test_a_burst_of_requests_shares_one_new_connection(stage):
    client = connect(stage.start())

    def shares():
        origin = stage.origin()
        stage.change((origin, HTTP2))
        streams = [client.get() for _ in range(5)]
        server = Server(origin)
        eventually(lambda: len(server.ping().streams) == len(streams) or is_being_dialled(origin))
        for stream in streams:
            stream.reset()
        return len(server.streams) == len(streams)

    # A request waits only briefly for the dial of another, which a busy machine may outlast.
    assert any(shares() for _ in range(5))


def test_nothing_is_sent_until_the_backend_has_answered_a_ping(stage):
    stream = connect(start_with_http2_backend(stage, timeouts=Timeouts(connect=30))).get()
    server = Server(stage.backend)
    server.answers_pings = False
    server.wait(lambda: server.unanswered_pings)
    assert not server.ping().streams
    server.answer_pings()
    server.asked().respond()
    assert stream.response() == (200, b"ok")


@pytest.mark.parametrize("answer", [b"HTTP/1.1 400 Bad Request\r\n\r\n", b""], ids=["400", "none"])
def test_a_backend_that_does_not_speak_it_is_a_failure_to_connect(stage, answer):
    a, b = stage.origin(), stage.origin()
    client = stage.start((a, HTTP2), b, timeouts=Timeouts(connect=0.5)).connect()
    client.send(post(4) + b"body")
    a.accept().expect(PREFACE).send(answer)
    b.asked().expect(b"body").send(OK)
    client.expect(OK)
    assert stage.reported == ["A"]


def test_under_tls_it_is_agreed_by_alpn(stage, authority):
    origin = stage.origin(tls=offering(authority.server("127.0.0.1"), "http/1.1", "h2"))
    stream = connect(stage.start((origin, HTTP2 | {"ca": authority.file}))).get()
    server = Server(origin)
    assert server.wire.socket.selected_alpn_protocol() == "h2"
    asked = server.stream()
    assert asked.head().one(":scheme") == "https"
    asked.respond()
    assert stream.response() == (200, b"ok")


def test_a_tls_backend_without_the_setting_is_not_offered_it(stage, authority):
    origin = stage.origin(tls=offering(authority.server("127.0.0.1"), "h2", "http/1.1"))
    connect(stage.start((origin, {"ca": authority.file}))).get()
    assert origin.asked().socket.selected_alpn_protocol() != "h2"


def test_it_is_spoken_over_a_unix_socket(stage, tmp_path_factory):
    origin = stage.origin(path=tmp_path_factory.mktemp("unix") / "s")
    stream = connect(stage.start((origin, HTTP2))).get()
    Server(origin).asked().respond()
    assert stream.response() == (200, b"ok")


def test_a_change_of_the_setting_takes_no_connection_of_the_other_version(stage):
    stream, asked = ask(stage)
    asked.respond()
    stream.response()
    stage.change(stage.backend)
    assert stage.cross()[0].startswith(b"GET / HTTP/1.1\r\n")


def test_max_requests_counts_streams(stage):
    origin = stage.origin()
    client = connect(stage.start((origin, HTTP2 | {"max_requests": 1})))
    client.get()
    server = Server(origin)
    first, second = server.asked(), client.get()
    eventually(stage.queued)
    first.respond()
    server.asked().respond()
    assert second.response() == (200, b"ok")


def test_an_upgrade_goes_over_http_1(stage):
    client, backend = start_with_http2_backend(stage).ask(UPGRADE)
    backend.send(SWITCHED + b"hello")
    assert client.expect(SWITCHED).read(5) == b"hello"


def test_a_login_that_belongs_to_a_connection_goes_over_http_1_and_stays_there(stage):
    client = start_with_http2_backend(stage).connect().send(request(b"Authorization: NTLM abc="))
    backend = stage.backend.accept()
    assert values(backend.head(), b"Authorization") == [b"NTLM abc="]
    backend.send(OK)
    client.expect(OK).send(get(b"/next"))
    assert backend.head().startswith(b"GET /next HTTP/1.1\r\n")


# Sending again.


def uploaded(stage, size):
    """A client's POST, and the backend's stream once all its body has crossed."""
    stream = connect(start_with_http2_backend(stage)).post()
    asked = Server(stage.backend).asked()
    stream.send(b"x" * size, end=True)
    assert asked.rest() == b"x" * size
    return stream, asked


@pytest.mark.parametrize("size", [0, 4, REPLAYABLE])
def test_a_post_beyond_a_goaway_is_sent_again_and_nobody_is_blamed(stage, size):
    stream, asked = uploaded(stage, size)
    asked.connection.go_away(0)
    stage.settle()
    assert not stream.connection.ping().streams[stream.id].header_lists
    again = Server(stage.backend).asked()
    assert again.rest() == b"x" * size
    again.respond()
    assert (stream.response(), stage.reported) == ((200, b"ok"), [])


def test_a_post_that_was_refused_is_sent_again(stage):
    stream, asked = uploaded(stage, 4)
    asked.reset(ErrorCodes.REFUSED_STREAM)
    server = asked.connection
    stage.settle()
    assert not stream.connection.ping().streams[stream.id].header_lists
    eventually(lambda: len(server.ping().streams) > 1 or is_being_dialled(stage.backend))
    again = (server if len(server.streams) > 1 else Server(stage.backend)).asked()
    assert again.rest() == b"xxxx"
    again.respond()
    assert stream.response() == (200, b"ok")


def test_a_reset_of_one_stream_is_an_answer_that_blames_nobody(stage):
    stream, asked = ask(stage)
    asked.reset(ErrorCodes.INTERNAL_ERROR)
    assert stream.response() == (502, b"the backend reset the stream\n")
    assert (stage.errors(), stage.reported, stage.backend.was_dialled()) == ({}, [], False)


def test_a_backend_that_refuses_every_stream_is_passed_over(stage):
    a, b, servers = stage.origin(), stage.origin(), []
    stream = connect(stage.start((a, HTTP2), b)).post().send(b"body", end=True)

    def refuse_and_look():
        if is_being_dialled(a):
            servers.append(Server(a))
            servers[-1].asked().reset(ErrorCodes.REFUSED_STREAM)
        return is_being_dialled(b)

    eventually(refuse_and_look)
    b.asked().send(OK)
    assert stream.response() == (200, b"ok")
    assert len(servers) <= 3


def test_a_refused_body_that_was_too_large_to_keep_is_not_sent_again(stage):
    stream, asked = uploaded(stage, REPLAYABLE + 1)
    asked.reset(ErrorCodes.REFUSED_STREAM)
    assert stream.head().status == 502


@pytest.mark.parametrize("end", ["reset", "NO_ERROR", "INTERNAL_ERROR"])
def test_a_post_that_the_backend_may_have_acted_on_is_not_sent_again(stage, end):
    stream, asked = uploaded(stage, 4)
    if end == "reset":
        asked.reset(ErrorCodes.INTERNAL_ERROR)
    else:
        asked.connection.go_away(asked.id, ErrorCodes[end])
        asked.connection.wire.close()
    assert stream.head().status == 502
    assert not stage.backend.was_dialled()


def test_after_a_goaway_open_streams_finish_and_new_ones_take_a_new_connection(stage):
    old, asked = ask(stage)
    asked.connection.go_away(asked.id)
    asked.connection.ping()
    new = old.connection.get()
    Server(stage.backend).asked().respond()
    asked.respond()
    assert old.response() == new.response() == (200, b"ok")

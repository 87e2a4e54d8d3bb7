"""What the proxy assumes of aiohttp, httptools and uvloop beyond their documentation.

A failure here, on a new release, means that a workaround needs another look.
"""

import asyncio
import gzip
import socket
from types import SimpleNamespace

import pytest
import uvloop
from aiohttp import web
from aiohttp.http_exceptions import LineTooLong
from aiohttp.http_writer import _serialize_headers
from aiohttp.web_protocol import MAX_MSG_QUEUE_SIZE, _ErrInfo
from httptools import HttpParserError, HttpResponseParser
from multidict import CIMultiDict

from tests.harness.stage import CHUNKED, GET, OK, UPGRADE, closing, post, request


def fed(*reads, **options):
    """A handler whose task never runs, so that what it parses stays in its queue."""
    handler = web.RequestHandler(web.Server(None), loop=asyncio.get_running_loop(), **options)
    for data in reads:
        handler.data_received(data)
    return handler


async def test_a_request_is_queued_with_its_raw_target_and_headers():
    handler = fed(request(b"x: \xff", line=b"GET //%2F? HTTP/1.1"))
    ((message, body),) = handler._messages
    assert (message.path, message.raw_headers) == ("//%2F?", ((b"Host", b"h"), (b"x", b"\xff")))
    assert (handler._request_count, body.at_eof(), body.total_bytes) == (1, True, 0)


async def test_bodies_are_inflated_unless_it_is_told_not_to():
    zipped = gzip.compress(b"abc")
    sent = post(len(zipped), b"Content-Encoding: gzip") + zipped
    assert fed(sent)._messages[0][1].read_nowait() == b"abc"
    assert fed(sent, auto_decompress=False)._messages[0][1].read_nowait() == zipped


def test_its_writer_does_not_keep_bytes_that_are_not_utf_8():
    try:
        written = _serialize_headers("HTTP/1.1 200 OK", CIMultiDict(A="\udcff"))
    except ValueError:
        written = b""
    assert b"\xff" not in written


async def test_a_parse_error_is_queued_and_the_body_never_ends():
    (_, body), (error, _) = fed(post(None), b"zz\r\n")._messages
    assert isinstance(error, _ErrInfo)
    assert (body.is_eof(), body.exception()) == (False, None)


async def test_a_parse_error_takes_the_requests_of_its_read_with_it():
    ((error, _),) = fed(GET + b"nonsense\r\n")._messages
    assert isinstance(error, _ErrInfo)


async def test_the_last_trailer_becomes_a_header_of_the_next_request():
    _, (second, _) = fed(post(None) + b"0\r\nX-Leak: 1\r\n\r\n" + GET)._messages
    assert second.headers["X-Leak"] == "1"


async def test_what_follows_a_declined_upgrade_is_lost():
    handler = fed(request(b"Connection: Upgrade", b"Upgrade: h2c") + GET, b"")
    assert (len(handler._messages), handler._message_tail) == (1, b"")


async def test_what_follows_a_websocket_request_is_kept_up_to_a_bound():
    handler = fed(UPGRADE + b"a", b"b", read_bufsize=3)
    assert (handler._upgraded, handler._message_tail, handler._buffer_paused) == (
        True,
        b"ab",
        False,
    )
    handler.data_received(b"c")
    assert handler._buffer_paused


async def test_each_header_and_their_number_are_bounded():
    assert isinstance(fed(request(b"A: " + b"a" * 8191))._messages[0][0].exc, LineTooLong)
    assert fed(request(*[b"A: 1"] * 128))._messages[0][0].message == "Too many headers received"


async def test_the_sum_of_the_headers_and_chunk_extensions_are_not():
    assert len(fed(request(*[b"A: " + b"a" * 8000] * 100))._messages[0][0].raw_headers) == 101
    assert len(fed(post(None), b"1;" + b"a" * 1_000_000)._messages) == 1


async def test_a_full_queue_stops_the_parser_until_it_is_drained():
    handler = fed(GET * (MAX_MSG_QUEUE_SIZE + 1))
    assert (len(handler._messages), handler._buffer_paused) == (MAX_MSG_QUEUE_SIZE, True)
    while handler._messages:
        handler._messages.popleft()
        handler._parser.message_consumed()
    handler._resume_reading_if_drained()
    assert (len(handler._messages), handler._buffer_paused) == (1, False)


async def test_a_request_taken_before_its_body_ends_stops_the_parser_one_early():
    handler = fed(post(1))
    handler._messages.popleft()
    handler._parser.message_consumed()
    handler.data_received(b"a" + GET * 100)
    assert (len(handler._messages), handler._buffer_paused) == (MAX_MSG_QUEUE_SIZE - 1, False)


async def test_a_full_body_stops_reading_until_it_is_read():
    handler = fed(post(100), bytes(21), read_bufsize=10)
    assert handler._reading_paused
    handler._messages[0][1].read_nowait()
    assert not handler._reading_paused


async def test_a_handler_that_is_closing_discards_the_rest_of_an_upload():
    handler = fed(post(2) + b"a")
    handler.close()  # which is all that pre_shutdown() does
    handler.data_received(b"b")
    assert (handler._close, handler._messages[0][1].total_bytes) == (True, 1)


async def test_a_handler_does_not_keep_a_half_closed_connection():
    assert not fed(UPGRADE).eof_received()


def test_httptools_takes_what_follows_the_answer_to_head_for_its_body():
    bodies = []
    parser = HttpResponseParser(SimpleNamespace(on_body=bodies.append))
    parser.feed_data(OK[:-2] + b"HT")
    assert bodies == [b"HT"]


def test_httptools_validates_without_callbacks_and_reads_one_response_after_another():
    parser = HttpResponseParser(SimpleNamespace(on_header=None))
    parser.feed_data(OK + OK.replace(b"200", b"404"))
    assert parser.get_status_code() == 404
    with pytest.raises(HttpParserError):
        parser.feed_data(CHUNKED[:-2] + b"Content-Length: 1\r\n\r\n")


@pytest.mark.parametrize("name", [b"Connection", b"Proxy-Connection"])
def test_httptools_reads_nothing_after_either_kind_of_close(name):
    parser = HttpResponseParser(None)
    parser.feed_data(closing(OK).replace(b"Connection", name))
    with pytest.raises(HttpParserError):
        parser.feed_data(OK)


def test_a_paused_tls_transport_drops_what_it_holds_when_the_stream_ends(authority):
    async def received():
        loop, (near, far) = asyncio.get_running_loop(), socket.socketpair()
        reader = asyncio.StreamReader()
        (sender, _), (receiver, _) = await asyncio.gather(
            loop.connect_accepted_socket(asyncio.Protocol, near, ssl=authority.server("a.test")),
            loop.create_connection(
                lambda: asyncio.StreamReaderProtocol(reader),
                sock=far,
                ssl=authority.client(),
                server_hostname="a.test",
            ),
        )
        receiver.pause_reading()
        sender.write(b"lost")
        sender.abort()
        return await reader.read()

    assert uvloop.run(received()) == b""

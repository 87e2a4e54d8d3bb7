"""What this engine assumes of aiohttp and uvloop beyond their documentation.

A failure here, on a new release, means that a workaround needs another look.
"""

import asyncio
import re
import socket
import tomllib
from pathlib import Path

import aiohttp
import pytest
import uvloop
from aiohttp import EMPTY_PAYLOAD, HttpVersion11, web
from aiohttp.base_protocol import BaseProtocol
from aiohttp.http import HttpProcessingError, HttpRequestParser

from tests.harness.stage import GET, post, request

ROOT = Path(__file__).parents[2]


def parser():
    loop = asyncio.get_running_loop()
    return HttpRequestParser(BaseProtocol(loop), loop, limit=1, auto_decompress=False)


def test_the_release_that_is_pinned_is_the_one_that_is_tested():
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert f"aiohttp=={aiohttp.__version__}" in wanted


def test_we_share_no_private_name_with_the_handler():
    """A private name of ours that aiohttp also used would change what it does, unseen."""
    source = (ROOT / "stickylb/proxy/http/client.py").read_text()
    theirs = {name for name in dir(web.RequestHandler) if re.fullmatch(r"_[a-z_]+", name)}
    assert theirs & set(re.findall(r"self\.(_[a-z_]+[a-z])\b", source)) == set()


async def test_a_head_gives_one_message_with_its_raw_target_and_headers():
    ((message, body),) = parser().feed_data(request(b"x:  \xff ", line=b"GET //%2F? HTTP/1.1"))[0]
    assert (message.path, message.raw_headers) == ("//%2F?", ((b"Host", b"h"), (b"x", b"\xff")))
    assert message.version is HttpVersion11
    assert body is EMPTY_PAYLOAD


@pytest.mark.parametrize("length", [1, None])
async def test_a_head_that_announces_a_body_is_told_apart(length):
    assert parser().feed_data(post(length))[0][0][1] is not EMPTY_PAYLOAD


async def test_one_bodiless_request_leaves_nothing_for_the_next():
    shared = parser()
    for first in [request(b"A: 1", b"Content-Encoding: gzip", b"Content-Length: 0")] * 100:
        shared.feed_data(first)
        assert repr(shared.feed_data(GET)) == repr(parser().feed_data(GET))


@pytest.mark.parametrize(
    "head",
    [
        *(request(x) for x in (b"A: 1\r\n 2", b"A:\r\n 2", b"A: 1\nB: 2", b"A: 1\rB: 2", b"A: \0")),
        *(request(x) for x in (b"A : 1", b"A", b"Host: other")),
        *(request(line=b"GET /%c HTTP/1.1" % byte) for byte in (*range(32), 127)),
        request(line=b"get / HTTP/1.1"),
        b"GET / HTTP/1.1\r\n\r\n",
    ],
)
async def test_what_we_would_not_send_on_as_it_is_the_parser_refuses(head):
    with pytest.raises(HttpProcessingError):
        parser().feed_data(head)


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

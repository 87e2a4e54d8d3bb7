"""Clients that come from addresses of their own in 127.0.0.0/8."""

import asyncio
import socket
from contextlib import asynccontextmanager
from typing import NamedTuple

import aiohttp
import pytest


class Reply(NamedTuple):
    status: int
    headers: object
    body: bytes

    @property
    def backend(self):
        return self.headers.get("X-Backend")


def addresses(count, block=1):
    """`count` distinct client addresses. Another `block` gives others."""
    with socket.socket() as sock:
        try:
            sock.bind(("127.1.0.1", 0))
        except OSError:
            pytest.skip("this system has only 127.0.0.1 on loopback")
    return [f"127.{block}.{i // 250}.{i % 250 + 1}" for i in range(count)]


def session(source=None, **options):
    connector = aiohttp.TCPConnector(local_addr=source and (source, 0))
    return aiohttp.ClientSession(
        connector=connector, cookie_jar=aiohttp.DummyCookieJar(), **options
    )


async def fetch(url, source=None, method="GET", **options):
    """One request on a connection of its own, with none of aiohttp's retries behind it."""
    async with session(source) as client:
        client._retry_connection = False
        async with client.request(method, url, allow_redirects=False, **options) as response:
            return Reply(response.status, response.headers, await response.read())


async def placement(url, sources):
    """The backend that answers each client."""
    turn = asyncio.Semaphore(20)

    async def ask(source):
        async with turn:
            reply = await fetch(url, source)
        assert reply.status == 200, reply
        return reply.backend

    return dict(zip(sources, await asyncio.gather(*map(ask, sources)), strict=True))


@asynccontextmanager
async def websocket(url, source=None, **options):
    async with session(source) as client, client.ws_connect(url, **options) as socket_:
        yield socket_


async def echoed_by(tunnel):
    """The backend at the other end of a WebSocket, which must still be open."""
    await tunnel.send_str("hello")
    return (await tunnel.receive_str()).removesuffix(" hello")

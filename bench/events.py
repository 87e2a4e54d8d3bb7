"""Both ends of an endless stream of server-sent events, numbered so that a lost one shows."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import count

import aiohttp

from bench.rig import Fault

EVERY = 0.1


@asynccontextmanager
async def event_origin(address: str) -> AsyncIterator[None]:
    """Serves on the caller's event loop, for the length of the block."""

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
            for number in count():
                writer.write(b"data: %d\n\n" % number)
                await writer.drain()
                await asyncio.sleep(EVERY)
        writer.close()

    server = await asyncio.start_server(serve, *address.split(":"))
    try:
        yield
    finally:
        server.close()


async def events(url: str, patience: float) -> AsyncGenerator[int, None]:
    """Yields each event's number. It ends only by raising, as the origin never ends a stream."""
    timeout = aiohttp.ClientTimeout(sock_connect=patience, sock_read=patience)
    async with (
        aiohttp.ClientSession(timeout=timeout, raise_for_status=True) as session,
        session.get(f"{url}/events") as response,
    ):
        for number in count():
            if (event := await response.content.readuntil(b"\n\n")) != b"data: %d\n\n" % number:
                raise Fault(f"an event was lost or cut: {event[:40]!r}" if event else "it ended")
            yield number

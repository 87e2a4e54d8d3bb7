"""What the clients of a soak do."""

import asyncio
import random
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from socket import SO_LINGER, SOL_SOCKET

import aiohttp
from h2.connection import H2Connection
from h2.events import DataReceived, StreamEnded

from bench.instance import Instance
from bench.origin import SIZES
from bench.rig import Fault
from bench.websocket import ECHOED, HANDSHAKE, SENT

UPLOAD = bytes(256 << 10)


class Clients:
    """One method for each thing that clients do, well or badly."""

    def __init__(self, instance: Instance, session: aiohttp.ClientSession) -> None:
        self._address = instance.place.address
        self._session, self._has_http2 = session, instance.place.proxy.is_native

    def habits(self) -> list[Callable[[], Awaitable[None]]]:
        return [
            *(self.download, self.upload, self.chunked_upload, self.websocket),
            *(self.abort_head, self.abort_download, self.abort_upload, self.abort_websocket),
            *[self.http2] * self._has_http2,
        ]

    async def download(self) -> None:
        async with self._session.get("/large", headers=_someone()) as response:
            _expect(len(await response.read()) == SIZES["/large"])

    async def upload(self, chunked: bool | None = None) -> None:
        async with self._session.post(
            "/upload", data=UPLOAD, chunked=chunked, headers=_someone()
        ) as response:
            _expect((await response.read()).startswith(b"for "))

    async def chunked_upload(self) -> None:
        await self.upload(chunked=True)

    async def websocket(self) -> None:
        async with self._connection(HANDSHAKE, abort=False) as (reader, writer):
            _expect(b" 101 " in await reader.readuntil(b"\r\n\r\n"))
            for _ in range(20):
                writer.write(SENT)
                _expect(await reader.readexactly(len(ECHOED)) == ECHOED)

    async def abort_head(self) -> None:
        async with self._connection(b"GET /small HTTP/1.1\r\nHost: loc"):
            await asyncio.sleep(0.01)

    async def abort_download(self) -> None:
        async with self._connection(b"GET /huge HTTP/1.1\r\nHost: localhost\r\n\r\n") as (
            reader,
            _,
        ):
            _expect(b" 200 " in (await reader.readexactly(100_000))[:16])

    async def abort_upload(self) -> None:
        head = b"POST /upload HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000\r\n\r\n"
        async with self._connection(head + UPLOAD):
            await asyncio.sleep(0.01)

    async def abort_websocket(self) -> None:
        async with self._connection(HANDSHAKE) as (reader, writer):
            _expect(b" 101 " in await reader.readuntil(b"\r\n\r\n"))
            writer.write(SENT)

    async def http2(self) -> None:
        """Four streams are read to their ends, one is reset, and one is open at the abort."""
        client, size, ended = H2Connection(), 0, 0
        client.initiate_connection()
        client.increment_flow_control_window(1 << 20)
        for number, path in enumerate(["/huge"] * 2 + ["/small"] * 4):
            head = {":method": "GET", ":scheme": "http", ":authority": "localhost", ":path": path}
            client.send_headers(2 * number + 1, (head | _someone()).items(), end_stream=True)
        async with self._connection(client.data_to_send()) as (reader, writer):
            while ended < 4:
                _expect(bool(data := await reader.read(65536)))
                for event in client.receive_data(data):
                    ended += isinstance(event, StreamEnded)
                    if isinstance(event, DataReceived) and event.stream_id > 3:
                        size += len(event.data)
            _expect(size == 4 * SIZES["/small"])
            client.reset_stream(1)
            writer.write(client.data_to_send())
            await asyncio.sleep(0.01)

    @asynccontextmanager
    async def _connection(
        self, request: bytes, abort: bool = True
    ) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
        host, _, port = self._address.partition(":")
        reader, writer = await asyncio.open_connection(host, port)
        try:
            writer.write(request)
            yield reader, writer
        finally:
            if abort and not writer.is_closing() and random.random() < 0.5:  # RST, not FIN
                linger = struct.pack("ii", 1, 0)
                writer.get_extra_info("socket").setsockopt(SOL_SOCKET, SO_LINGER, linger)
            writer.transport.abort()


def _someone() -> dict[str, str]:
    return {"X-Forwarded-For": f"198.19.{random.randrange(256)}.{random.randrange(256)}"}


def _expect(condition: bool) -> None:
    if not condition:
        raise Fault("a wrong reply")

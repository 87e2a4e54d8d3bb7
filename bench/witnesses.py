"""Clients that never retry or reconnect unasked, and that count every harm which they suffer.

They speak HTTP themselves, because libraries send a request again when a kept connection closes.
"""

import asyncio
import random
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import aclosing, closing, contextmanager
from ipaddress import IPv4Address

import aiohttp

from bench.events import events
from bench.instance import Instance
from bench.origin import WHICH
from bench.rig import Fault
from bench.websocket import ECHOED, HANDSHAKE, SENT

PATIENCE = 30.0
ECHO_EVERY = 1.0
AT_ONCE = 32  # connections, when every client is asked
BODY = bytes(16 << 10)
_FIRST_CLIENT = IPv4Address("10.0.0.1")


class Connection:
    """It is opened by a request, and kept until a response says that it closes."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def send(self, data: bytes) -> asyncio.StreamReader:
        self._streams = self._streams or await asyncio.open_connection(*self._address.split(":"))
        reader, writer = self._streams
        writer.write(data)
        return reader

    async def ask(self, method: str, path: str, client: str, body: bytes = b"") -> str:
        fields = f"Host: localhost\r\nX-Forwarded-For: {client}\r\nContent-Length: {len(body)}"
        try:
            async with asyncio.timeout(PATIENCE):
                request = f"{method} {path} HTTP/1.1\r\n{fields}\r\n\r\n"
                reader = await self.send(request.encode() + body)
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                length = re.search(rb"\r\ncontent-length: (\d+)", head)
                if not (head.startswith(b"http/1.1 200") and length):
                    raise Fault(f"the reply began {head[:12]!r}")
                reply = (await reader.readexactly(int(length[1]))).decode()
            if f" {client}," not in reply:
                raise Fault("the reply was another client's")
        except BaseException:
            self.close()
            raise
        if b"\r\nconnection: close" in head:
            self.close()
        return reply

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
            self._streams = None


class Witnesses:
    """Clients are named in X-Forwarded-For, to a proxy in front of `http_origin`."""

    def __init__(self, instance: Instance) -> None:
        self._address, self._url = instance.place.address, instance.url
        self.homes: dict[str, str] = {}  # the backend that first answered each client
        self.moved: set[str] = set()
        self.done: Counter[str] = Counter()
        self.harms: defaultdict[str, Counter[str]] = defaultdict(Counter)  # each by its reason
        self.longest_request = self.longest_echo = 0.0
        self.leaving = asyncio.Event()  # once it is set, each client has one more turn

    @contextmanager
    def _counting(self, harm: str) -> Iterator[None]:
        try:
            yield
        except ConnectionRefusedError:
            self.harms["refused"]["nothing listened"] += 1
        except (OSError, EOFError, aiohttp.ClientError, Fault) as error:
            self.harms[harm][str(error) if isinstance(error, Fault) else type(error).__name__] += 1

    def _turns(self) -> Iterator[None]:
        """The last begins after `leaving` is set, so that no harm before then goes unnoticed."""
        while not self.leaving.is_set():
            yield
        yield

    async def visit(self, numbers: range) -> dict[str, str]:
        """Asks once as each of these clients, and returns the backend that answered each."""

        async def work() -> None:
            with closing(Connection(self._address)) as connection:
                for client in remaining:
                    with self._counting("failed"):
                        reached[client] = await self._get(connection, client)

        reached: dict[str, str] = {}
        remaining = (str(_FIRST_CLIENT + number) for number in numbers)
        await asyncio.gather(*(work() for _ in range(AT_ONCE)))
        return reached

    async def _get(self, connection: Connection, client: str) -> str:
        backend = (await connection.ask("GET", WHICH, client)).partition(" ")[0]
        if backend != self.homes.get(client, backend):
            self.moved.add(client)
        return backend

    async def keep_asking(self, method: str, keep_alive: bool, pause: float) -> None:
        """Each request is made as one of the clients in `homes`."""
        with closing(Connection(self._address)) as connection:
            for _ in self._turns():
                client = str(_FIRST_CLIENT + random.randrange(len(self.homes)))
                began = time.monotonic()
                with self._counting("failed"):
                    if method == "GET":
                        await self._get(connection, client)
                    else:
                        await connection.ask(method, "/upload", client, BODY)
                    self.done["requests"] += 1
                self.longest_request = max(self.longest_request, time.monotonic() - began)
                if not keep_alive:
                    connection.close()
                await asyncio.sleep(pause)

    async def keep_echoing(self, tried: asyncio.Event) -> None:
        """One WebSocket. `tried` is set once its handshake has succeeded or failed."""
        with closing(Connection(self._address)) as connection, self._counting("closed"):
            try:
                async with asyncio.timeout(PATIENCE):
                    head = await (await connection.send(HANDSHAKE)).readuntil(b"\r\n\r\n")
            finally:
                tried.set()
            if not head.startswith(b"HTTP/1.1 101"):
                raise Fault(f"the reply began {head[:12]!r}")
            await asyncio.sleep(random.uniform(0, ECHO_EVERY))
            for _ in self._turns():
                began = time.monotonic()
                async with asyncio.timeout(PATIENCE):
                    if await (await connection.send(SENT)).readexactly(len(ECHOED)) != ECHOED:
                        raise Fault("a wrong echo")
                self.longest_echo = max(self.longest_echo, time.monotonic() - began)
                self.done["echoes"] += 1
                await asyncio.sleep(ECHO_EVERY)

    async def keep_listening(self) -> None:
        """One event stream."""
        with self._counting("cut"):
            async with aclosing(events(self._url, PATIENCE)) as stream:
                for _ in self._turns():
                    await anext(stream)
                    self.done["events"] += 1

"""A client with one session, which goes round the balancers and never retries.

It reads HTTP itself, since libraries retry, and some take a reset for the end of a body.
"""

import asyncio
import json
from hashlib import sha256
from http.client import parse_headers
from io import BytesIO
from itertools import count, cycle

import aiohttp

from tests.chaos.history import BY_ADDRESS, BY_APP_COOKIE, BY_HEADER, BY_OUR_COOKIE, Request
from tests.harness.clients import websocket

KINDS = {"count": 4, "post": 4, "websocket": 1, "length": 1, "chunked": 1, "close": 1}
PATIENCE = 15
SPREAD_WITHIN = 1.0  # a newcomer's wait for the hold on its address to reach every balancer
BURST = 60  # requests at once, which is more than a backend's slots and its queue can take
_COOKIES = {BY_APP_COOKIE: "SID", BY_OUR_COOKIE: f"stickylb_{BY_OUR_COOKIE}"}


class Client:
    def __init__(self, address, ports, rng, clock, requests, pool=BY_ADDRESS, name=""):
        """A client that shares its address has a `name`."""
        self.address, self._ports, self._rng = address, ports, rng
        self.pool, self._name, self.key = pool, name, None
        self._clock, self._requests = clock, requests
        self._numbers, self._kept = count(1), {}

    async def run(self, arrives, pause, stop):
        """One request at a time at each balancer, so that a frozen one holds up no other."""
        await asyncio.sleep(arrives)
        turns, pending = cycle(self._rng.sample(sorted(self._ports), len(self._ports))), {}
        while (await self.ask(next(turns), "count")).error and not stop.is_set():
            await asyncio.sleep(0.2)
        await asyncio.sleep(SPREAD_WITHIN if self.pool == BY_ADDRESS else 0)
        async with asyncio.TaskGroup() as tasks:
            while not stop.is_set():
                (kind,) = self._rng.choices(list(KINDS), list(KINDS.values()))
                old = kind in ("chunked", "close") and self._rng.random() < 0.4
                if (balancer := next(turns)) not in pending or pending[balancer].done():
                    asking = self.ask(balancer, kind, "1.0" if old else "1.1")
                    pending[balancer] = tasks.create_task(asking)
                wait = tasks.create_task(stop.wait())
                await asyncio.wait([wait], timeout=pause * self._rng.uniform(0.5, 1.5))
                wait.cancel()

    async def call_in(self):
        """Begin a session, and use it at once at the other balancers. Says whether it lives on."""
        first, *others = self._rng.sample(sorted(self._ports), len(self._ports))
        try:
            if (await self.ask(first, "count")).error:
                return False
            await asyncio.gather(*(self.ask(balancer, "count") for balancer in others))
            if ends := self._rng.random() < 0.25:
                await self.ask(first, "end")
            return not ends
        finally:
            self.close()

    async def burst(self, balancer, seconds):
        """Begin a session, and keep its backend at work. It takes no notice of Retry-After."""
        if (await self.ask(balancer, "count", "1.0")).error:
            return
        await asyncio.sleep(SPREAD_WITHIN if self.pool == BY_ADDRESS else 0)
        end = self._clock() + seconds

        async def keep_asking():
            while self._clock() < end:
                if (await self.ask(balancer, "work", "1.0")).error:
                    await asyncio.sleep(0.5)

        await asyncio.gather(*(keep_asking() for _ in range(BURST)))

    async def ask(self, balancer, kind, version="1.1"):
        client, number = self._name or self.address, next(self._numbers)
        request = Request(client, number, kind, balancer, self._clock(), version)
        request.pool, request.key = self.pool, self.key
        self._requests.append(request)
        try:
            async with asyncio.timeout(PATIENCE):
                await (self._converse if kind == "websocket" else self._exchange)(request)
        except aiohttp.WSServerHandshakeError as error:
            request.error, request.retry_after = str(error.status), error.headers.get("Retry-After")
        except (OSError, EOFError, aiohttp.ClientError, aiohttp.WSMessageTypeError) as error:
            request.error = type(error).__name__
        except (ValueError, asyncio.LimitOverrunError) as error:
            request.stamps.append({"garbled": repr(error)})
        request.ended = self._clock()
        return request

    def _target(self, request):
        return f"/{request.kind}?number={request.number}&name={self._name}"

    def _headers(self, request):
        if request.key is None:
            return {"Host": self.pool}
        if self.pool == BY_HEADER:
            return {"Host": self.pool, "Mcp-Session-Id": request.key}
        return {"Host": self.pool, "Cookie": f"{_COOKIES[self.pool]}={request.key}"}

    def _take_key(self, request, headers):
        name, _, value = headers.get("Set-Cookie", "").partition(";")[0].partition("=")
        if self.pool == BY_HEADER and request.key is None:
            request.given = headers.get("Mcp-Session-Id")
        elif name == _COOKIES.get(self.pool):
            request.given = value or None
        self.key = request.given or self.key

    async def _converse(self, request):
        url = f"http://127.0.0.1:{self._ports[request.balancer]}{self._target(request)}"
        async with websocket(url, self.address, headers=self._headers(request)) as socket:
            request.answered = self._clock()
            self._take_key(request, socket._response.headers)
            for _ in range(4):
                await socket.send_str("count")
                request.stamps.append(await socket.receive_json())
                await asyncio.sleep(0.2)

    async def _exchange(self, request):
        reader, writer = await self._connect(request.balancer)
        try:
            method = {"post": "POST", "work": "POST", "end": "DELETE"}.get(request.kind, "GET")
            sent = "x" * 100 if method == "POST" else ""
            fields = self._headers(request) | {"Content-Length": len(sent)}
            lines = [f"{method} {self._target(request)} HTTP/{request.version}"]
            lines += [f"{name}: {value}" for name, value in fields.items()]
            writer.write("\r\n".join([*lines, "", sent]).encode())
            status = int((await reader.readuntil(b"\r\n"))[9:12])
            headers = parse_headers(BytesIO(await reader.readuntil(b"\r\n\r\n")))
            request.answered = self._clock() if status == 200 else 0.0
            body = await _read_body(reader, headers)
        except BaseException:
            writer.close()
            raise
        if request.version == "1.1" and headers["Connection"] != "close":
            self._kept[request.balancer] = reader, writer
        else:
            writer.close()
        if status != 200:
            request.error, request.retry_after = str(status), headers["Retry-After"]
            return
        self._take_key(request, headers)
        line, whole, payload = body.partition(b"\n")
        request.stamps = [json.loads(line)] if whole else []
        request.intact = bool(whole) and request.stamps[0]["sha256"] == sha256(payload).hexdigest()

    async def _connect(self, balancer):
        if kept := self._kept.pop(balancer, None):
            if not (kept[0].at_eof() or kept[1].is_closing()):
                return kept
            kept[1].close()
        port = self._ports[balancer]
        return await asyncio.open_connection("127.0.0.1", port, local_addr=(self.address, 0))

    def close(self):
        while self._kept:
            self._kept.popitem()[1][1].close()


async def _read_body(reader, headers):
    if headers["Content-Length"]:
        return await reader.readexactly(int(headers["Content-Length"]))
    if headers["Transfer-Encoding"] != "chunked":
        return await reader.read()
    chunks = []
    while not chunks or chunks[-1]:
        size = int(await reader.readuntil(b"\r\n"), 16)
        chunks.append((await reader.readexactly(size + 2))[:-2])
    return b"".join(chunks)

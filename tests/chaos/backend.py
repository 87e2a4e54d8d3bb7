"""A backend that counts each client's requests in memory, and writes down each one that it gets.

Every answer opens with a stamp: a line of JSON that says whose it is. Answers are slow on purpose,
so that faults fall inside them. In the pools that learn, it issues a key to a request without one.
It serves another backend's key like its own, as the checks go by where each request arrived.

Every request and probe waits its turn for one of two threads. That takes no time unless some are
at work: those for /work, and every request while the backend is slow. A line on its input makes it
"slow", "hang", "reset" or "well". Probes pass while it hangs or resets.
"""

import asyncio
import json
import os
import secrets
import socket
import struct
import sys
import time
from collections import Counter
from hashlib import sha256

from aiohttp import web

PIECES, PIECE, PAUSE = 10, 8192, 0.08
POST_TAKES = 0.3
THREADS, WORK_TAKES = 2, 0.15


class Backend:
    def __init__(self, name, record):
        self._name, self._counters = name, Counter()
        self._record = os.open(record, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._threads, self.state = asyncio.Semaphore(THREADS), "well"

    def _stamp(self, request):
        """One unbuffered write, which the kernel keeps if we are killed."""
        client = request.query.get("name") or request.headers["X-Forwarded-For"]
        number = int(request.query["number"])
        self._counters[client] += 1
        stamp = {"backend": self._name, "client": client, "number": number}
        stamp["count"] = self._counters[client]
        os.write(self._record, json.dumps(stamp | {"time": time.monotonic()}).encode() + b"\n")
        return stamp

    async def handle(self, request):
        kind = request.path[1:]
        if kind == "healthz":
            async with self._threads:
                return web.Response()
        stamp, arrived = self._stamp(request), time.monotonic()
        if self.state in ("hang", "reset"):
            return await _drop(request.transport, self.state)
        async with self._threads:
            if kind == "work" or self.state == "slow":
                await asyncio.sleep(WORK_TAKES)
        if kind == "websocket":
            return await self._converse(request)
        if kind in ("length", "chunked", "close"):
            took = time.monotonic() - arrived + (PIECES - 1) * PAUSE
            return await self._download(request, kind, _body(stamp, took, PIECES * PIECE))
        if kind == "post":
            await request.read()
            await asyncio.sleep(POST_TAKES)
        body = _body(stamp, time.monotonic() - arrived)
        return web.Response(body=body, headers=self._session_headers(request, kind == "end"))

    def _session_headers(self, request, ends):
        fresh = f"{self._name}-{secrets.token_hex(16)}"
        if request.host == "header":
            # An MCP server repeats the key in each response to a session that it has.
            key = request.headers.get("Mcp-Session-Id", fresh)
            return {"Mcp-Session-Id": key} if key.startswith(f"{self._name}-") else {}
        if request.host == "app-cookie" and (ends or "SID" not in request.cookies):
            return {"Set-Cookie": "SID=; Max-Age=0" if ends else f"SID={fresh}; Path=/"}
        return {}

    async def _converse(self, request):
        websocket = web.WebSocketResponse()
        await websocket.prepare(request)
        async for _ in websocket:
            await websocket.send_json(self._stamp(request))
        return websocket

    async def _download(self, request, framing, body):
        response = web.StreamResponse()
        if framing == "close":
            await _send_until_close(request.transport, body)
            return response
        response.content_length = len(body) if framing == "length" else None
        await response.prepare(request)
        async for piece in _slowly(body):
            await response.write(piece)
        return response


def _body(stamp, took, size=0):
    """The answer's last byte is sent no sooner than `took` after the request's arrival."""
    payload = os.urandom(size)
    stamp = stamp | {"took": took, "sha256": sha256(payload).hexdigest()}
    return json.dumps(stamp).encode() + b"\n" + payload


async def _drop(transport, how):
    """A request that hangs is never answered, even once the backend is well."""
    if transport is not None:
        while how == "hang" and not transport.is_closing():
            await asyncio.sleep(0.5)
        if not transport.is_closing():
            _reset_on_close(transport, True)
            transport.abort()
    raise ConnectionResetError


def _reset_on_close(transport, resets):
    sock = transport.get_extra_info("socket")
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))


async def _slowly(body):
    for at in range(0, len(body), PIECE):
        await asyncio.sleep(PAUSE if at else 0)
        yield body[at : at + PIECE]


async def _send_until_close(transport, body):
    """Our death must be a reset. Nobody could tell a plain close from the end of the body."""
    if transport is None or transport.is_closing():
        return
    _reset_on_close(transport, True)
    transport.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
    async for piece in _slowly(body):
        if transport.is_closing():
            return
        transport.write(piece)
    if not transport.is_closing():
        _reset_on_close(transport, False)
        transport.close()


async def _main(name, port, record):
    backend = Backend(name, record)

    async def handle(request):
        try:
            return await backend.handle(request)
        except ConnectionError:
            return web.Response(status=499)

    server = web.Server(handle, access_log=None)
    await asyncio.get_running_loop().create_server(server, "127.0.0.1", int(port), backlog=1024)
    print("listening", flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        backend.state = line.strip()
        print(backend.state, flush=True)
    os._exit(0)  # so that it cannot outlive the run


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))

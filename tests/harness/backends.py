"""A backend that says who it is. Run as a script, it is a process that can be killed or frozen.

/healthz   200, or 503 while `healthy` is false
/ws        a WebSocket that answers each text with "NAME TEXT", and echoes bytes
/events    an event stream, with an event "NAME" at once and another when `release` is set
/wait      answers once `release` is set
…/mcp      a session in Mcp-Session-Id: issued if there is none, 404 if unknown, ended by DELETE
…/login    a new session in the cookie SID, which …/me needs (or 401), and …/logout ends
…/reply    has each query parameter as a header, and `status` as its status
any other  JSON of the request's method, target, headers and body size
"""

import asyncio
import os
import secrets
import sys

from aiohttp import WSMsgType, web


class App:
    def __init__(self, name, port, host="127.0.0.1"):
        self.name, self.host, self.port = name, host, port
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self.healthy = True
        self.probes = self.requests = self.waiting = 0
        self.release = asyncio.Event()
        self.sessions = set()
        self._runner = None

    def entry(self, **more):
        """For `backends` in a configuration."""
        return {"name": self.name, "address": self.address, **more}

    async def start(self, ssl_context=None):
        application = web.Application()
        application.router.add_route("*", "/{rest:.*}", self._handle)
        self._runner = web.AppRunner(
            application, access_log=None, shutdown_timeout=0.01, handler_cancellation=True
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, self.port, ssl_context=ssl_context).start()
        return self

    async def stop(self):
        runner, self._runner = self._runner, None
        if runner is not None:
            await runner.cleanup()

    async def _handle(self, request):
        headers = {"X-Backend": self.name}
        if request.path == "/healthz":
            self.probes += 1
            return web.Response(status=200 if self.healthy else 503, headers=headers)
        self.requests += 1
        if request.path == "/ws":
            return await self._echo(request, headers)
        if request.path == "/events":
            return await self._stream(request, headers)
        if special := getattr(self, f"_at_{request.path.rpartition('/')[2]}", None):
            response = special(request)
            response.headers.update(headers)
            return response
        if request.path == "/wait":
            self.waiting += 1
            try:
                await self.release.wait()
            finally:
                self.waiting -= 1
        size = 0
        async for piece in request.content.iter_any():
            size += len(piece)
        seen = {"method": request.method, "target": request.raw_path, "size": size}
        return web.json_response(seen | {"headers": list(request.headers.items())}, headers=headers)

    def _issue(self):
        self.sessions.add(key := secrets.token_hex(16))
        return key

    def _at_mcp(self, request):
        key = request.headers.get("Mcp-Session-Id") or self._issue()
        status = 200 if key in self.sessions else 404
        if request.method == "DELETE":
            self.sessions.discard(key)
        return web.Response(status=status, headers={"Mcp-Session-Id": key})

    def _at_login(self, request):
        self.sessions.discard(request.cookies.get("SID"))
        return web.Response(headers={"Set-Cookie": f"SID={self._issue()}; Path=/; HttpOnly"})

    def _at_me(self, request):
        return web.Response(status=200 if request.cookies.get("SID") in self.sessions else 401)

    def _at_logout(self, request):
        self.sessions.discard(request.cookies.get("SID"))
        response = web.Response()
        response.del_cookie("SID")
        return response

    def _at_reply(self, request):
        headers = [pair for pair in request.query.items() if pair[0] != "status"]
        return web.Response(status=int(request.query.get("status", 200)), headers=headers)

    async def _stream(self, request, headers):
        response = web.StreamResponse(headers=headers | {"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(f"data: {self.name}\n\n".encode())
        await self.release.wait()
        await response.write(f"data: {self.name}\n\n".encode())
        return response

    async def _echo(self, request, headers):
        socket = web.WebSocketResponse(max_msg_size=0)
        socket.headers.update(headers)
        await socket.prepare(request)
        async for message in socket:
            if message.type is WSMsgType.TEXT:
                await socket.send_str(f"{self.name} {message.data}")
            elif message.type is WSMsgType.BINARY:
                await socket.send_bytes(message.data)
        return socket


class AppProcess(App):
    async def start(self, prefix=()):
        """`prefix` is a command to run it under, such as `ip netns exec NAME`."""
        self.process = await asyncio.create_subprocess_exec(
            *prefix,
            *(sys.executable, "-P", __file__, self.name, str(self.port), self.host),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
        )
        assert await self.process.stdout.readline() == b"listening\n"
        return self

    async def stop(self):
        """With SIGKILL."""
        if self.process.returncode is None:
            self.process.kill()
        await self.process.wait()


async def _main(name, port, host):
    await App(name, int(port), host).start()
    print("listening", flush=True)
    await asyncio.to_thread(sys.stdin.read)  # so that it cannot outlive the tests
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))

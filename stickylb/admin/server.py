"""The admin listener: health, metrics, the API and the dashboard."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from stickylb.admin import guard, metrics
from stickylb.admin.api import Api
from stickylb.admin.exposition import Exposition
from stickylb.admin.guard import Problem
from stickylb.admin.ring import RingApi
from stickylb.control import sockets
from stickylb.control.operations import Operations
from stickylb.ipc.snapshot import Listener
from stickylb.proxy.listener import Acceptor
from stickylb.proxy_protocol import Ends

MOST_CONNECTIONS = 256
LARGEST_BODY = 65536
IDLE = 75.0
_BACKEND = "/api/pools/{pool}/backends/{name:[^/]+}"
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_DASHBOARD = Path(__file__).with_name("dashboard")
_FILE_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_PAGE_HEADERS = _HEADERS | {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Referrer-Policy": "same-origin",
}


class _Connection(web.RequestHandler):
    ip: str | None = None  # from a PROXY header
    welcome = True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if not self.welcome:
            transport.close()


class AdminServer:
    def __init__(self, operations: Operations) -> None:
        """Takes the port, or raises CannotStart."""
        self._operations = operations
        self._runner = web.AppRunner(self._application(), shutdown_timeout=0.5)
        self._exposition, self._scraping = Exposition(), asyncio.Lock()
        listener = operations.settings.admin.listen
        (sock,) = sockets.listen(listener, "admin.listen")
        self._acceptor = Acceptor(
            operations.admin_listener(), sock, self._connection, self._has_room
        )
        operations.on_reload(self._configure)

    async def start(self) -> None:
        await self._runner.setup()
        await self._acceptor.start()

    def _configure(self) -> None:
        self._acceptor.configure(self._operations.admin_listener())

    def _has_room(self) -> bool:
        assert self._runner.server is not None
        count = len(self._runner.server.connections) + len(self._acceptor.greeting)
        return count < MOST_CONNECTIONS

    def _connection(self, _: Listener, ends: Ends | None) -> _Connection:
        assert self._runner.server is not None
        connection = _Connection(
            self._runner.server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=IDLE,
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            logger=_server_log,
        )
        connection.ip, connection.welcome = ends.source[0] if ends else None, self._has_room()
        return connection

    def _application(self) -> web.Application:
        api = Api(self._operations)
        ring = RingApi(api.router)
        application = web.Application(middlewares=[_errors_as_json], client_max_size=LARGEST_BODY)
        application.add_routes(
            [
                *_dashboard(),
                web.get("/healthz", self._healthz),
                web.get("/readyz", self._readyz),
                web.get("/metrics", self._metrics),
                web.get("/api/status", self._guarded(api.status)),
                web.get("/api/route", self._guarded(api.route)),
                web.get("/api/ring", self._guarded(ring.owners)),
                web.get("/api/ring/stretch", self._guarded(ring.stretch)),
                web.get("/api/ring/preview", self._guarded(ring.preview)),
                web.post("/api/reload", self._guarded(api.reload)),
                web.get(_BACKEND, self._guarded(api.get_backend)),
                web.put(_BACKEND, self._guarded(api.put_backend)),
                web.patch(_BACKEND, self._guarded(api.patch_backend)),
                web.delete(_BACKEND, self._guarded(api.delete_backend)),
                web.delete(_BACKEND + "/overrides", self._guarded(api.delete_overrides)),
            ]
        )
        return application

    def _guarded(self, answer: Callable[[web.Request], Awaitable[object]]) -> Handler:
        async def handler(request: web.Request) -> web.Response:
            assert isinstance(request.protocol, _Connection)
            caller = request.protocol.ip or request.remote or ""
            guard.check(request, caller, self._operations.settings.admin.token)
            return _json(await answer(request))

        return handler

    async def _healthz(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _readyz(self, request: web.Request) -> web.Response:
        readiness = self._operations.readiness()
        if not readiness.ready:
            text = "stopping\n" if readiness.stopping else "starting\n"
            return web.Response(status=503, text=text)
        return web.Response(text="ready\n")

    async def _metrics(self, request: web.Request) -> web.Response:
        async with self._scraping:
            families = metrics.families(self._operations.report())
            text = await asyncio.to_thread(self._exposition.render, families)
        return web.Response(body=text, headers={"Content-Type": _METRICS_TYPE})


def _dashboard() -> Iterator[web.RouteDef]:
    """A route for each file. They hold no data, so they need no token."""
    for file in _DASHBOARD.iterdir():
        if file.suffix in _FILE_TYPES:
            path = "/" if file.name == "index.html" else f"/dashboard/{file.name}"
            yield web.get(path, _constant(file.read_bytes(), _FILE_TYPES[file.suffix]))


def _constant(body: bytes, kind: str) -> Handler:
    async def handler(request: web.Request) -> web.Response:
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=_PAGE_HEADERS)

    return handler


def _json(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value) + b"\n"
    return web.Response(status=status, body=body, content_type="application/json", headers=_HEADERS)


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Problem as problem:
        message = str(problem).encode(errors="backslashreplace").decode()
        response = _json({"message": message, **problem.details}, problem.status)
        if problem.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response
    except web.HTTPClientError as error:
        response = _json({"message": error.reason.lower()}, error.status)
        if "Allow" in error.headers:
            response.headers["Allow"] = error.headers["Allow"]
        return response


def _is_ours_to_log(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request with its bytes, which may hold the token."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | ConnectionError)


_server_log = logging.getLogger("stickylb.admin")
_server_log.addFilter(_is_ours_to_log)

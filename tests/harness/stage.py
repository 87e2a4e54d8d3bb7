"""A worker's proxy on a thread of the test's own process, which takes a millisecond to start."""

import asyncio
import logging
import socket
import threading
from mmap import mmap

import uvloop
from msgspec.structs import replace

from stickylb.ipc import counters
from stickylb.ipc.messages import Failed, PoolSnapshot, Snapshot
from stickylb.proxy.control import ControlLink
from stickylb.proxy.server import Proxy
from stickylb.routing import ring
from stickylb.routing.view import BackendView, View
from stickylb.settings import Backend, Listener, Log, Placement, Settings, Sticky
from tests.harness.wire import PATIENCE, Origin, Wire, eventually

PLAIN = Listener("127.0.0.1", 0)
GET = b"GET / HTTP/1.1\r\nHost: h\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
UPGRADE = b"GET /ws HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
SWITCHED = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
FORWARDED = b"X-Forwarded-For: 127.0.0.1\r\nX-Forwarded-Proto: http\r\nX-Forwarded-Host: h\r\n"


def request(*headers, line=b"GET / HTTP/1.1"):
    return b"\r\n".join((line, b"Host: h", *headers, b"\r\n"))


def post(length, *headers, method=b"POST"):
    """The head alone. Without a length, the body is chunked."""
    framing = b"Transfer-Encoding: chunked" if length is None else b"Content-Length: %d" % length
    return request(framing, *headers, line=method + b" / HTTP/1.1")


def forwarded(head):
    """As a backend gets it, if it has no hop-by-hop header."""
    return head[:-2] + FORWARDED + b"\r\n"


def closing(response):
    return response.replace(b"\r\n\r\n", b"\r\nConnection: close\r\n\r\n", 1)


class _Log(logging.Handler):
    def __init__(self, records):
        super().__init__()
        self.emit = records.append


class Stage:
    """It stands in for control, and takes the log."""

    def __init__(self):
        self.records, self.reported = [], []
        self._origins, self._clients = [], []
        self._memory = mmap(-1, counters.SIZE)
        logging.root.addHandler(_Log(self.records))
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.proxy = None

    def origin(self, **options):
        self._origins.append(Origin(**options))
        return self._origins[-1]

    def start(self, *backends, listeners=(PLAIN,), pools=None, names=None, **settings):
        """Every client prefers a pool's backends in the order given. Each is an origin, or one
        with the fields of its `Backend`. Without any, there is one: `self.backend`."""
        if pools is None:
            pools = {"default": backends or [self.origin()]}
            self.backend = pools["default"][0]
        sockets = [_listen(listener.host) for listener in listeners]
        self.ports = [sock.getsockname()[1] for sock in sockets]
        listeners = tuple(replace(x, port=p) for x, p in zip(listeners, self.ports, strict=True))
        self._rings = {}
        self._snapshot = Snapshot(
            serial=1,
            reloads=1,
            settings=Settings({}, "", listeners=listeners, log=Log(access=True), **settings),
            server_names=names or {},
            pools={name: self._pool(members) for name, members in pools.items()},
            memories=(),
            has_peers=False,
        )

        async def begin():
            self.proxy = Proxy(sockets, counters.Rows(self._memory), ControlLink(self))
            self.proxy.apply(self._snapshot, self._rings)
            _remove_handlers("stickylb.logs")
            await self.proxy.start()

        self._run(begin())
        return self

    def _pool(self, members):
        number, standings = len(self._rings) + 1, {}
        for name, member in zip("ABCDEFGH", members, strict=False):
            origin, fields = member if isinstance(member, tuple) else (member, {})
            standings[name] = BackendView(Backend(name, origin.address, **fields))
        points = {name: [ring.SIZE - 8 + i] for i, name in enumerate(standings)}
        self._rings[number] = ring.to_bytes(ring.Ring.from_points(points))
        series = {name: 10 * number + i for i, name in enumerate(("", *standings))}
        view = View(Placement(), Sticky(), standings)
        return PoolSnapshot(view, series, {}, frozenset(), number if members else None, None)

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(PATIENCE)

    def call(self, function):
        """On the proxy's thread, which meanwhile reads nothing."""

        async def called():
            return function()

        return self._run(called())

    def settle(self):
        """Let the proxy read what has been sent to it."""

        async def turns():
            for _ in range(3):
                await asyncio.sleep(0)

        self._run(turns())

    def feed(self, wire, pieces):
        """Each piece in a read of its own."""
        for piece in pieces:
            wire.send(piece)
            self.settle()

    def connect(self, listener=0, source="127.0.0.1"):
        self._clients.append(Wire.to(self.ports[listener], source))
        return self._clients[-1]

    def ask(self, head=GET):
        """A new client and a new backend connection, once the head has crossed."""
        return self.connect().send(head), self.backend.asked()

    def count(self, word):
        return sum(row[word] for _, row in counters.read(self._memory))

    def errors(self):
        kinds = enumerate(counters.ERROR_KINDS, counters.ERRORS)
        return {kind: count for word, kind in kinds if (count := self.count(word))}

    def gauges(self):
        """Requests in flight, tunnels, and connections."""
        words = counters.IN_FLIGHT, counters.TUNNELS, counters.CONNECTIONS
        return self.call(lambda: tuple(map(self.count, words)))

    def logged(self, message):
        self.settle()
        return [record.fields for record in self.records if record.getMessage() == message]

    def send(self, message):
        assert isinstance(message, Failed)
        self.reported.append(message.backend)

    def close(self):
        """Fails the test if the clients leave anything open, or a library logged a complaint."""
        try:
            for client in self._clients:
                client.close()
            if self.proxy is not None:
                eventually(lambda: self.gauges()[0] == 0)
                for origin in self._origins:
                    origin.close()
                eventually(lambda: self.gauges() == (0, 0, 0))
        finally:
            for origin in self._origins:
                origin.close()
            self._shut_down()
        foreign = [r for r in self.records if not r.name.startswith("stickylb")]
        assert not [logging.Formatter().format(r) for r in foreign if r.levelno >= logging.WARNING]

    def _shut_down(self):
        if self.proxy is not None:
            self.proxy.timeouts = replace(self.proxy.timeouts, shutdown=0)
            self._run(self.proxy.stop())
            self.call(lambda: self.proxy._close_idle(float("inf")))
            self.settle()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        _remove_handlers(__name__)


def _remove_handlers(module):
    for handler in logging.root.handlers[:]:
        if type(handler).__module__ == module:
            logging.root.removeHandler(handler)
            handler.close()


def _listen(host):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, dualstack_ipv6=":" in host)

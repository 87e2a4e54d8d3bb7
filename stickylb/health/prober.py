"""Making one probe.

With a path, a probe is a GET. Without one it is a TCP connection, which we half-close at once.
The kernel accepts connections for a frozen process too, but only a running one closes its side.
"""

import asyncio
from collections.abc import Sequence
from functools import partial

from stickylb import __version__, dialling, endpoints, proxy_protocol, shortages
from stickylb.address import Address, join, parse
from stickylb.health.opinion import CLOSED, UNCLOSED, Result
from stickylb.http1.response import ResponseParser
from stickylb.http1.syntax import Malformed
from stickylb.settings import Backend, Health

_MOST_BYTES = 65536
_BODY_WITHIN = 0.02
_parser = ResponseParser(_MOST_BYTES)


async def probe(backend: Backend, ips: Sequence[str], health: Health) -> Result | None:
    """None if this host could not make the attempt."""
    address, loop = parse(backend.address), asyncio.get_running_loop()
    result: asyncio.Future[Result] = loop.create_future()
    factory = (
        partial(_Connect, result)
        if health.path is None
        else partial(_Get, result, _request(backend, address, health), health)
    )
    connection = None
    try:
        endpoint = endpoints.endpoint_of(backend, ips)
        ca = endpoints.trusted(backend) if endpoint.authorities else None
        tls = dialling.tls_context(ca, bool(health.path)) if endpoint.server_name else None
        preamble = proxy_protocol.LOCAL if backend.send_proxy else b""
        deadline = loop.time() + health.timeout
        connection = await dialling.connect(factory, endpoint, tls, health.timeout, preamble)
        async with asyncio.timeout_at(deadline):
            return await result
    except (OSError, MemoryError) as error:
        if shortages.note(error):
            return None
        assert isinstance(error, OSError)
        if connection is None:
            return Result(False, dialling.describe(error), isinstance(error, TimeoutError), False)
        if health.path is None:
            return UNCLOSED
        return Result(False, f"no answer in {health.timeout:g}s", silent=True)
    finally:
        if connection is not None:
            connection.transport.abort()


def _request(backend: Backend, address: Address, health: Health) -> bytes:
    authority = "localhost" if address.path else join(address.host, address.port)
    return (
        f"GET {health.path} HTTP/1.1\r\nHost: {health.host or backend.server_name or authority}\r\n"
        f"User-Agent: stickylb/{__version__}\r\nAccept: */*\r\nConnection: close\r\n\r\n"
    ).encode()


class _Connect(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, result: asyncio.Future[Result]) -> None:
        self._result = result

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]
        self._begin()

    def _begin(self) -> None:
        if self.transport.can_write_eof():
            self.transport.write_eof()
        else:
            self._conclude(CLOSED)  # a TLS handshake is proof of life

    def data_received(self, data: bytes) -> None:
        self._conclude(CLOSED)

    def connection_lost(self, exc: Exception | None) -> None:
        self._conclude(CLOSED)

    def _conclude(self, result: Result) -> None:
        if not self._result.done():
            self._result.set_result(result)


class _Get(_Connect):
    """Judges by the status, and reads a short body so that the backend sees no reset."""

    def __init__(self, result: asyncio.Future[Result], request: bytes, health: Health) -> None:
        super().__init__(result)
        self._request, self._passing = request, health.status
        self._found = Result(False, "closed the connection with no answer")
        self._unread: bytes | None = b""  # None once the final status has come
        self._received = 0

    def _begin(self) -> None:
        self.transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        try:
            self._read_heads(data)
            if self._received <= _MOST_BYTES:
                return
        except Malformed:
            pass
        answered = self._unread is None
        self._conclude(self._found if answered else Result(False, "answered, but not in HTTP"))

    def _read_heads(self, data: bytes) -> None:
        if self._unread is None:
            return
        self._unread += data
        while response := _parser.parse(self._unread, to_head=False):
            self._unread = self._unread[response.size :]
            if response.status >= 200:
                passed = any(low <= response.status <= high for low, high in self._passing)
                self._found = Result(passed, f"status {response.status}")
                # A body that never ends must not turn a timely answer into a timeout.
                wait = 0 if 0 <= response.length <= len(self._unread) else _BODY_WITHIN
                self._result.get_loop().call_later(wait, self._conclude, self._found)
                self._unread = None
                return

    def connection_lost(self, exc: Exception | None) -> None:
        self._conclude(self._found)

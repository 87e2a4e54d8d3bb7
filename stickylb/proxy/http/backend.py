"""HTTP connections to a backend: reading a response as it arrives, and waiting for the next use."""

import asyncio
from typing import Protocol

from stickylb.dialling import describe
from stickylb.http1.chunks import ChunkReader
from stickylb.http1.response import Response, ResponseParser
from stickylb.http1.syntax import CHUNKED, UNTIL_CLOSE, Malformed
from stickylb.proxy import sockets

MOST_IDLE = 256
IDLE_FOR = 15.0
# Servers close idle connections after two seconds or more. A request that cannot be sent twice must
# not race with that, so it takes only a connection that has been idle for less than this.
SURELY_OPEN_FOR = 1.0
MOST_PRIVATE = 8  # the most logged-in backend connections that are kept for one client connection
_MOST_INFORMATIONAL = 100  # the most 1xx responses to one request


class Asking(Protocol):
    """The sender of the current request, which receives the events of its response."""

    parser: ResponseParser
    asks_for_head: bool
    may_wait: bool  # whether to call `must_wait`

    def must_wait(self, response: Response) -> bool: ...
    def interim_response(self, response: Response) -> None: ...
    def switched_protocols(self, response: Response, rest: bytes) -> None: ...
    def response_began(self, response: Response, body: bytes, trailers: bytes | None) -> None: ...
    def response_continued(self, body: bytes, trailers: bytes | None) -> None: ...
    def backend_caught_up(self) -> None: ...
    def backend_failed(self, kind: str, reason: str) -> None: ...


class BackendConnection(asyncio.Protocol):
    __slots__ = (
        "_chunks",
        "_deferred",
        "_download_paused",
        "_end",
        "_informational",
        "_left",
        "_not_reading",
        "_partial",
        "_reusable",
        "_waiting_in",
        "answered",
        "asking",
        "congested",
        "epoch",
        "idle_since",
        "shared_until",
        "transport",
    )
    transport: asyncio.Transport

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch  # the backend's epoch when this connection was dialled
        # After this time, the connection is not kept for other clients to reuse.
        self.shared_until = float("inf")
        self.asking: Asking | None = None
        self.idle_since = 0.0  # zero until it has served a request
        self.answered = False  # a byte of this response has come
        self.congested = False  # the backend is not taking what we write
        # The list that holds it while it is idle.
        self._waiting_in: list[BackendConnection] | None = None
        self._partial = b""  # the start of an incomplete head
        # The body's bytes to come, or CHUNKED or UNTIL_CLOSE. None until the head is in.
        self._left: int | None = None
        self._chunks: ChunkReader | None = None
        self._informational = 0
        self._reusable = False
        self._download_paused = self._not_reading = False
        # Data that has come, but must not be passed on until `resume`.
        self._deferred: bytes | None = None
        # How the connection ended while data was deferred, if it did.
        self._end: list[Exception | None] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]
        sockets.keep_unread(transport)

    def data_received(self, data: bytes) -> None:
        asking = self.asking
        if asking is None:
            # Data that nobody asked for must not be taken for the next request's response.
            return self.close()
        self.answered = True
        if self._deferred is not None:
            self._deferred += data
            return self._pace()  # reading is paused only now, as most responses come in one read
        try:
            if self._left is None:
                return self._read_head(asking, data)
            body, trailers = self._unframe(data)
        except Malformed as error:
            return asking.backend_failed("malformed", error.reason)
        return asking.response_continued(body, trailers)

    def _read_head(self, asking: Asking, data: bytes) -> None:
        while True:
            if searched := len(self._partial):
                data, self._partial = self._partial + data, b""
            response = asking.parser.parse(data, asking.asks_for_head, searched)
            if response is None:
                self._partial = data
                return None
            if asking.may_wait and asking.must_wait(response):
                self._deferred = data
                return None
            data = data[response.size :]
            if response.status >= 200:
                break
            if response.status == 101:
                return asking.switched_protocols(response, data)
            self._informational += 1
            if self._informational > _MOST_INFORMATIONAL:
                raise Malformed("no final status came")
            asking.interim_response(response)

        self._left, self._reusable = response.length, response.reusable
        if response.length == len(data):
            return asking.response_began(response, data, b"")
        if response.length == CHUNKED:
            self._chunks = ChunkReader(asking.parser.limit, bare_lf=True)
        return asking.response_began(response, *self._unframe(data))

    def _unframe(self, data: bytes) -> tuple[bytes, bytes | None]:
        """The body that is in `data` and, once it is all in, its trailers."""
        left = self._left
        assert left is not None
        if left > len(data):
            self._left = left - len(data)
            return data, None
        if left >= 0:
            self._reusable &= left == len(data)
            return data[:left], b""
        if self._chunks is None:
            return data, None
        body = self._chunks.read(data)
        if self._chunks.trailers is not None:
            self._reusable &= not self._chunks.rest
        elif self._chunks.rest:
            self._deferred = self._chunks.rest
            self._pace()
            asyncio.get_running_loop().call_soon(self.resume)
        return body, self._chunks.trailers

    def pause_download(self, paused: bool) -> None:
        """Stop or resume reading, according to whether the client is taking the response."""
        if paused != self._download_paused:
            self._download_paused = paused
            self._pace()

    def _pace(self) -> None:
        stop = self._download_paused or self._deferred is not None
        if stop != self._not_reading and not (self._end or self.transport.is_closing()):
            self._not_reading = stop
            self.transport.pause_reading() if stop else self.transport.resume_reading()

    @property
    def has_final_head(self) -> bool:
        return self._left is not None

    @property
    def is_held_up(self) -> bool:
        """Whether we, and not the backend, are holding the response up."""
        return self._download_paused or self._deferred is not None

    @property
    def ended_while_deferred(self) -> bool:
        return bool(self._end)

    def resume(self) -> None:
        """Process the data that was deferred."""
        data, self._deferred = self._deferred or b"", None
        self._pace()
        self.data_received(data)
        if self._end:
            self._ended(self._end.pop())

    def rest_in(self, idle: "list[BackendConnection]", now: float) -> None:
        """Join the `idle` list if the connection is reusable, and otherwise close. Call this once
        the whole request has gone out, and the whole response has come."""
        if not self._reusable or self.congested:
            return self.close()
        if self._download_paused:
            self.pause_download(False)
        self.asking = self._left = self._chunks = None
        self.answered, self._informational, self.idle_since, self._waiting_in = False, 0, now, idle
        return idle.append(self)

    def close(self) -> None:
        if self.asking is None and self._waiting_in and self in self._waiting_in:
            self._waiting_in.remove(self)
        self.asking = self._waiting_in = None
        sockets.abort(self.transport)

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        if self.asking is not None:
            self.asking.backend_caught_up()

    def eof_received(self) -> None:
        self._ended(None)

    def connection_lost(self, exc: Exception | None) -> None:
        # A backend that refuses an upload answers and closes. Our next write then fails, perhaps
        # before we have read the answer.
        if exc is not None and self.asking is not None:
            self.congested = True
            if data := sockets.salvage(self.transport):
                self.data_received(data)
        self._ended(exc)

    def _ended(self, error: Exception | None) -> None:
        asking, self._reusable = self.asking, False
        if asking is None:
            self.close()
        elif self._deferred is not None:
            self._end = self._end or [error]
            self.congested = True  # so that the connection is not kept for reuse
        elif self._left == UNTIL_CLOSE and error is None:
            asking.response_continued(b"", b"")
        else:
            reason = describe(error) if isinstance(error, OSError) else "connection closed"
            asking.backend_failed("reset", reason)


class IdleConnections:
    """One backend's idle connections, which any client's request may take."""

    __slots__ = ("_idle", "_most", "epoch")

    def __init__(self) -> None:
        self.epoch = 0  # a connection that was dialled in an earlier epoch is not reused
        self._idle: list[BackendConnection] = []  # the most recently used last
        self._most = MOST_IDLE

    def __len__(self) -> int:
        return len(self._idle)

    def take(self, now: float, replayable: bool) -> BackendConnection | None:
        idle = self._idle
        if idle and (replayable or now - idle[-1].idle_since < SURELY_OPEN_FOR):
            return idle.pop()
        return None

    def keep(self, connection: BackendConnection, now: float) -> None:
        current = connection.epoch == self.epoch and now < connection.shared_until
        if current and len(self._idle) < self._most:
            connection.rest_in(self._idle, now)
        else:
            connection.close()

    def sweep(self, now: float) -> None:
        for each in self._idle[:]:
            if each.idle_since + IDLE_FOR <= now or each.shared_until <= now:
                each.close()

    def close(self, reset: bool) -> bool:
        """Close the idle connections, and return whether there were any. Only a `reset` frees a
        port at once, with no TIME_WAIT."""
        idle = self._idle[:]
        for each in idle:
            sockets.reset_on_close(each.transport, reset)
            each.close()
        return bool(idle)

    def disconnect(self) -> None:
        """Close the idle connections, and the busy ones when they finish."""
        self.epoch += 1
        self.sweep(float("inf"))

    def retire(self) -> None:
        """Disconnect, and also keep no connection that is dialled from now on."""
        self._most = 0
        self.disconnect()


class PrivateConnections:
    """The backend connections that have been logged in over one client connection.

    A backend treats every request on such a connection as that user's. A proxy in front may carry
    several clients on one connection, so each backend connection is also tied to the client's
    address.
    """

    def __init__(self) -> None:
        # By the client's address and the backend's series, the most recently used last.
        self._kept: dict[tuple[bytes, int], list[BackendConnection]] = {}

    def has(self, address: bytes, series: int) -> bool:
        return bool(self._kept.get((address, series)))

    def take(self, address: bytes, series: int, epoch: int) -> BackendConnection | None:
        for connection in self._kept.pop((address, series), ()):
            if connection.epoch == epoch:
                return connection
            connection.close()
        return None

    def keep(self, connection: BackendConnection, address: bytes, series: int, now: float) -> None:
        if len(self._kept) >= MOST_PRIVATE:
            self._close(next(iter(self._kept)))
        connection.rest_in(self._kept.setdefault((address, series), []), now)

    def close(self) -> None:
        for key in list(self._kept):
            self._close(key)

    def _close(self, key: tuple[bytes, int]) -> None:
        for connection in self._kept.pop(key)[:]:
            connection.close()

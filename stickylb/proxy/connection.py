"""One connection to a backend. It tells its exchange of the response as that arrives."""

import asyncio
import os
import socket
from contextlib import suppress
from typing import TYPE_CHECKING

from httptools import HttpResponseParser

from stickylb.dialling import describe
from stickylb.proxy import tls
from stickylb.proxy.response import CHUNKED, UNTIL_CLOSE, ChunkReader, Malformed, validate

if TYPE_CHECKING:
    from stickylb.proxy.backend import LiveBackend
    from stickylb.proxy.exchange import Exchange

_MOST_INFORMATIONAL = 100  # 1xx responses to one request
_SALVAGE = 65536
_INT_MAX = 2**31 - 1


class BackendConnection(asyncio.Protocol):
    __slots__ = (
        "_chunks",
        "_end",
        "_held",
        "_informational",
        "_left",
        "_parser",
        "_partial",
        "_reusable",
        "answered",
        "backend",
        "congested",
        "epoch",
        "exchange",
        "idle_since",
        "transport",
    )
    transport: asyncio.Transport

    def __init__(self, backend: "LiveBackend") -> None:
        self.backend, self.epoch = backend, backend.epoch
        self.exchange: Exchange | None = None
        self.idle_since = 0.0  # zero until it has served a request
        self.answered = False  # a byte of this response has come
        self.congested = False  # the backend is not taking what we write
        self._parser: HttpResponseParser | None = None
        self._partial = b""  # of a head
        self._left: int | None = None  # of the body; None until the head is in
        self._chunks: ChunkReader | None = None
        self._informational = 0
        self._reusable = False
        self._held: bytes | None = None  # a response, from its head on, that must not go on yet
        self._end: list[Exception | None] = []  # how the connection ended meanwhile, if it did

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]
        tls.keep_unread(transport)

    def limit_unacknowledged(self, seconds: float) -> None:
        """Have the kernel give up on a host that has vanished, long before a response is due.

        Zero lifts the limit, as an upload needs: a full window counts against it too.
        """
        if hasattr(socket, "TCP_USER_TIMEOUT") and not self.backend.address.path:
            with suppress(OSError, AttributeError, ValueError):  # it has just closed
                self.transport.get_extra_info("socket").setsockopt(
                    socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(int(seconds * 1000), _INT_MAX)
                )

    def data_received(self, data: bytes) -> None:
        exchange = self.exchange
        if exchange is None:
            return self.close()  # nobody asked, so it must not reach whoever asks next
        self.answered = True
        if self._held is not None:
            self._held += data
            return self.transport.pause_reading()  # not before, as most responses are one read
        try:
            if self._left is None:
                return self._read_head(exchange, data)
            body, ending = self._unframe(data)
        except Malformed as error:
            return exchange.backend_failed("malformed", str(error))
        return exchange.response_continued(body, ending)

    def _read_head(self, exchange: "Exchange", data: bytes) -> None:
        rules = self.backend.proxy.response_rules
        while True:
            parser = self._parser = self._parser or HttpResponseParser(_NO_CALLBACKS)
            checked = len(self._partial)
            if checked:
                data, self._partial = self._partial + data, b""
            end = data.find(b"\r\n\r\n", checked and max(0, checked - 3))
            if end < 0:
                validate(parser, data[checked:])
                if len(data) > rules.head_limit:
                    raise Malformed("the head is too large")
                self._partial = data
                return None
            validate(parser, data[checked : end + 4])
            head, length, self._reusable = rules.examine(data[:end])
            status = parser.get_status_code()
            if exchange.may_learn and exchange.must_wait(status, head):
                self._parser, self._held = None, data
                return None
            data = data[end + 4 :]
            if status >= 200:
                break
            self._parser = None
            if status == 101:
                return exchange.switched_protocols(head, data)
            self._informational += 1
            if status < 100 or self._informational > _MOST_INFORMATIONAL:
                raise Malformed("no final status came")
            exchange.informed(status, head)

        if status == 204 or status == 304 or exchange.method == "HEAD":  # RFC 9112 6.3
            self._reusable &= status != 204 or length in (0, UNTIL_CLOSE)
            self._parser, length = None, 0
        elif length == len(data):
            validate(parser, data)  # which readies it for the next response
        else:
            self._parser = None
            self._chunks = ChunkReader(rules.head_limit) if length == CHUNKED else None
        self._left = length
        return exchange.response_began(status, head, length, *self._unframe(data))

    @property
    def ended_while_held(self) -> bool:
        return bool(self._end)

    def resume(self) -> None:
        """Read the response that was held back again, from the start of its head."""
        data, self._held = self._held or b"", None
        if not self._end:
            self.transport.resume_reading()
        self.data_received(data)
        if self._end:
            self._ended(self._end[0])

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
        self._reusable &= not self._chunks.overran
        return body, self._chunks.trailers if self._chunks.complete else None

    def release(self, now: float) -> None:
        """The whole request has gone out, and the whole response has come."""
        if not self._reusable or self.congested:
            return self.close()
        self.exchange = self._left = self._chunks = None
        self.answered, self._informational, self.idle_since = False, 0, now
        return self.backend.keep(self)

    def close(self) -> None:
        self.exchange = None
        self.backend.forget(self)
        self.transport.abort()

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        if self.exchange is not None:
            self.exchange.upload()

    def eof_received(self) -> None:
        self._ended(None)

    def connection_lost(self, exc: Exception | None) -> None:
        if exc is not None and self.exchange is not None and not self.backend.address.tls:
            self._salvage()
        self._ended(exc)

    def _salvage(self) -> None:
        """A backend that refuses an upload answers and closes. Our next write then fails, perhaps
        before we have read the answer, which the kernel still has."""
        with suppress(OSError, AttributeError):
            descriptor = self.transport.get_extra_info("socket").fileno()
            if data := os.read(descriptor, _SALVAGE):
                self._reusable, self.congested = False, True
                self.data_received(data)

    def _ended(self, error: Exception | None) -> None:
        exchange, self._reusable = self.exchange, False
        if exchange is None:
            self.close()
        elif self._held is not None:
            self._end.append(error)
            self.congested = True  # so that nothing more is written to it, and it is not kept
        elif self._left == UNTIL_CLOSE and error is None:
            exchange.response_continued(b"", b"")
        else:
            reason = describe(error) if isinstance(error, OSError) else "connection closed"
            exchange.backend_failed("reset", reason)


class _NoCallbacks:
    """With these, httptools only validates. They are spelled out as a failed lookup is slow."""

    on_message_begin = on_status = on_header = on_headers_complete = on_body = None
    on_chunk_header = on_chunk_complete = on_message_complete = on_url = None


_NO_CALLBACKS = _NoCallbacks()

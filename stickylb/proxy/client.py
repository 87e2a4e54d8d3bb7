"""One client's connection. All that leans on aiohttp beyond its documented API is in this file.

aiohttp's RequestHandler parses requests, queues pipelined ones, and stops reading when a queue
or a body fills up. We take requests from its queue ourselves, in place of the task that would
build a Request and a Response for each: its writer drops bytes that are not UTF-8, and invents
headers. tests/proxy/test_aiohttp_assumptions.py checks each of these assumptions:

- A parse error is queued like a request, in place of all that its read held. If a body was
  arriving, that body never ends.
- The last trailer of a chunked request becomes a header of the next request, and what follows
  a declined upgrade is lost. So no request is served after either.
- It bounds each header and their number, but not their sum, nor chunk extensions.
- Its parser stops when the queue is full, counting a request that we took before its body ended.
"""

import asyncio
import fcntl
import struct
import termios
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from aiohttp import EMPTY_PAYLOAD, StreamReader, web
from aiohttp.http import RawRequestMessage
from aiohttp.http_exceptions import BadHttpMessage, BadHttpMethod, InvalidURLError, LineTooLong
from aiohttp.web_protocol import _ErrInfo

from stickylb import logs
from stickylb.address import join
from stickylb.proxy import tls
from stickylb.proxy.closing import reset_on_close
from stickylb.proxy.exchange import Exchange
from stickylb.proxy.refusal import Refusal
from stickylb.proxy.request import Sender
from stickylb.routing.clients import format_ip
from stickylb.settings import Listener

if TYPE_CHECKING:
    from stickylb.proxy.server import Proxy

MOST_HEADERS = 1000
# Closing a socket that has unread bytes resets it, and the client may lose our answer. So we
# read on, until the client closes or falls quiet (RFC 9112 9.6).
LINGER_QUIET = 2.0
LINGER_LONGEST = 30.0
_POLL = 0.25  # how often to look whether a client that is behind has read anything
_BODY_BUFFER = 65536  # aiohttp stops reading at twice this
_TOO_LARGE = "Too many headers received"  # aiohttp's words, which we use for bytes too


class Client(web.RequestHandler):
    def __init__(self, proxy: "Proxy", listener: Listener, ip: str | None = None) -> None:
        """`ip` is what a PROXY header said, if there was one."""
        half = proxy.settings.limits.head // 2
        super().__init__(
            proxy.server,
            loop=proxy.loop,
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            max_line_size=half,
            max_field_size=half,
            max_headers=MOST_HEADERS,
            read_bufsize=_BODY_BUFFER,
        )
        self._max_msg_queue_size -= 1  # so that we know of every stop, and restart the parser
        self.proxy, self.listener, self._ip = proxy, listener, ip
        self.exchange: Exchange | None = None
        self._body: StreamReader = EMPTY_PAYLOAD  # of the latest request to be parsed
        self._bytes_without_progress = (
            0  # bytes since the last that ended a head or added to a body
        )
        # A head is the end of one read, reads without progress, and the start of another. Until
        # the first or the rest has been half the limit, no head here can be over it.
        self._measuring = False
        self._lingering_until = 0.0
        self._closing = self._whole_once_sent = False
        self._backlog, self._backlog_since = -1, 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        proxy, info = self.proxy, transport.get_extra_info
        self.transport = transport  # type: ignore[assignment]
        self.write = transport.write  # type: ignore[attr-defined]
        ip = self._ip or (info("peername") or ("",))[0]
        local = join(*(info("sockname") or ("localhost", 80))[:2])
        self.sender = Sender(ip, bool(self.listener.certificates), local)
        self.trusted = self.sender.address in proxy.request_rules.trusted
        self.idle_since = monotonic()
        self.deadline = self.idle_since + proxy.timeouts.idle
        proxy.admit(self)

    # Taking requests.

    def data_received(self, data: bytes) -> None:
        if self._lingering_until:
            self.deadline = min(monotonic() + LINGER_QUIET, self._lingering_until)
            return
        count, body_bytes = self._request_count, self._body.total_bytes
        web.RequestHandler.data_received(self, data)  # super() costs a hundredth of a request
        if self._request_count != count:
            self._body = self._messages[-1][1]
            self._measuring |= self._bytes_without_progress + len(data) > self.max_field_size
            self._bytes_without_progress = 0
        elif self._body.total_bytes != body_bytes:
            self._measuring |= len(data) > self.max_field_size
            self._bytes_without_progress = 0
        elif (
            data and not self._upgraded and (self._bytes_without_progress or data != b"\r\n")
        ):  # RFC 9112 2.2
            self._made_no_progress(len(data))
        if not data:
            return  # aiohttp is going through what it had put aside, on behalf of our caller
        if self.exchange is None:
            self._next()
        elif self.exchange.uploading:
            self.exchange.upload()

    def _made_no_progress(self, size: int) -> None:
        if not self._bytes_without_progress and self.exchange is None and not self._closing:
            self.deadline = monotonic() + self.proxy.timeouts.request_head
        self._bytes_without_progress += size
        if self._bytes_without_progress > self.max_field_size * 2 and not self._close:
            error = BadHttpMessage(_TOO_LARGE)
            self._messages.append((_ErrInfo(431, error, error.message), EMPTY_PAYLOAD))
            self._close = True  # aiohttp parses no more

    def _next(self) -> None:
        if not self._messages or self._closing or self._lingering_until:
            return None
        if self._paused:
            return self.await_reading()
        request, body = self._messages.popleft()
        self._parser.message_consumed()  # type: ignore[union-attr]
        if self._buffer_paused and len(self._messages) <= self._msg_queue_resume_size:
            self._resume_reading_if_drained()
        if isinstance(request, _ErrInfo):
            return self.reject(_refusal_of(request))
        if self._measuring and _head_size(request) > self.max_field_size * 2:
            return self.reject(Refusal(431, "the request's head is too large"))
        self.exchange = Exchange(self, request, body)
        return self.exchange.start()

    def is_garbled(self) -> bool:
        """While a body is incomplete, whether it is certain to stay so."""
        return bool(self._messages)

    def is_lost(self) -> bool:
        return self.transport is None or self.transport.is_closing()

    def body_until_close(self, whole: bool) -> None:
        """Until such a body has all been sent, any end is a reset, our own death included."""
        assert self.transport is not None
        # Under TLS the socket is out of reach by the end, but a missing goodbye shows a cut.
        self._whole_once_sent = whole and self.transport.can_write_eof()
        reset_on_close(self.transport, not whole or self._whole_once_sent)

    def finished(self, now: float, keep_alive: bool, read_all: bool) -> None:
        """The response has been written."""
        if not keep_alive:
            return self.hang_up() if read_all and not self._messages else self._linger()
        timeouts, self.idle_since = self.proxy.timeouts, now
        self.deadline = now + (
            timeouts.request_head if self._bytes_without_progress else timeouts.idle
        )
        return self._next() if self._messages else None

    def hand_over(self) -> tuple[asyncio.Transport, bytes]:
        """Give up the transport, and whatever came after the upgrade request."""
        transport, self.transport, self.exchange = self.transport, None, None
        assert transport is not None
        self.connection_lost(None)
        tls.keep_unread(transport)
        return transport, self._message_tail

    # Waiting.

    def resume_writing(self) -> None:
        super().resume_writing()
        self._backlog = -1
        if self.exchange is not None:
            self.exchange.set_deadline()
        elif self._messages:
            self._next()

    def await_reading(self) -> None:
        self.deadline = monotonic() + _POLL

    def expire(self, now: float) -> None:
        if self._lingering_until:
            self.hang_up()
        elif self._closing or self._paused:
            self._check_reading(now)
        elif self.exchange is not None:
            self.exchange.expire()
        elif self._bytes_without_progress:
            self.reject(Refusal(408, "the request's head did not arrive in time"))
        else:
            self.hang_up()

    def _check_reading(self, now: float) -> None:
        """A slow reader is welcome. One that has taken nothing for `idle` is not."""
        assert self.transport is not None
        backlog = self.transport.get_write_buffer_size()
        with suppress(OSError, AttributeError):
            descriptor = self.transport.get_extra_info("socket").fileno()
            backlog += struct.unpack("i", fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))[0]
        if backlog != self._backlog:
            self._backlog, self._backlog_since = backlog, now
            self.await_reading()
        elif self._closing and not backlog:
            self.abort()  # TLS awaits a goodbye. It hides a buffer, so one look is not enough.
        elif now - self._backlog_since >= self.proxy.timeouts.idle:
            self.abort(reset=True)
        else:
            self.await_reading()

    @property
    def is_idle(self) -> bool:
        busy = self.exchange or self._messages or self._bytes_without_progress
        return not (busy or self._closing or self._lingering_until)

    # Ending.

    def reject(self, refusal: Refusal) -> None:
        """Refuse what never became an exchange."""
        self.proxy.row.count_request(refusal.status, None)
        if self.proxy.access_log:
            client = format_ip(self.sender.address)
            logs.access(client=client, status=refusal.status, reason=refusal.reason)
        self.refuse(refusal)

    def refuse(self, refusal: Refusal, with_body: bool = True) -> None:
        rules = self.proxy.response_rules
        self.write(refusal.render(rules.fixed_names, rules.fixed, with_body))
        self._linger()

    def cut(self, reset: bool) -> None:
        """End a response early. One that only a close would end needs a `reset` to show it."""
        if reset:
            self.abort(reset=True)
        else:
            self.hang_up()

    def _linger(self) -> None:
        assert self.transport is not None
        now = monotonic()
        self._lingering_until, self.deadline = now + LINGER_LONGEST, now + LINGER_QUIET
        self._messages.clear()
        self.transport.resume_reading()
        if self.transport.can_write_eof() and not self.transport.is_closing():
            self.transport.write_eof()

    def hang_up(self) -> None:
        """Close, once what has been written is sent."""
        assert self.transport is not None
        self._closing = self._close = True
        self._lingering_until = 0.0
        self.await_reading()
        self.transport.close()

    def abort(self, reset: bool = False) -> None:
        assert self.transport is not None
        self._closing = self._close = True
        if self.exchange is not None:
            self.exchange.abandon()
        self._whole_once_sent = False
        if reset:
            reset_on_close(self.transport)
        self.transport.abort()

    def eof_received(self) -> None:
        """A client that closes its side has hung up, and its backend is freed."""
        if self.exchange is not None and self.exchange.until_close:
            self.abort(reset=True)
        elif self.exchange is not None:
            self.exchange.abandon()
        self._closing = self._close = True
        self._lingering_until = 0.0
        self.await_reading()

    def connection_lost(self, exc: BaseException | None) -> None:
        if self._whole_once_sent and self.transport is not None:
            reset_on_close(self.transport, False)
        if self.exchange is not None:
            self.exchange.abandon()
        if self in self.proxy.clients:
            self.proxy.dismiss(self)
        self._closing, self._body = True, EMPTY_PAYLOAD
        self._messages.clear()
        super().connection_lost(exc)


def _refusal_of(error: _ErrInfo) -> Refusal:
    """In our own words, as aiohttp's quote the request."""
    if isinstance(error.exc, LineTooLong) or error.message == _TOO_LARGE:
        return Refusal(431, "the request's head is too large")
    if isinstance(error.exc, BadHttpMethod):
        return Refusal(400, "the request does not begin with a known method")
    if isinstance(error.exc, InvalidURLError):
        return Refusal(400, "the request's target is malformed, or is not percent-encoded")
    if error.message.startswith("Missing 'Host'"):
        return Refusal(400, "the request has no Host header")
    if error.message.startswith("Duplicate "):
        return Refusal(400, "the request repeats a header that takes one value")
    return Refusal(400, "the request is malformed")


def _head_size(request: RawRequestMessage) -> int:
    line = len(request.method) + len(request.path) + len("  HTTP/1.1\r\n\r\n")
    return line + sum(len(name) + len(value) + len(": \r\n") for name, value in request.raw_headers)

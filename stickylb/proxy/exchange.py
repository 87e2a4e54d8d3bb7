"""The life of one request, from its head to the end of its response.

    start -> _place -> _try -> _send -> upload ... response_began ... -> _finish

Each step is called by one of the two connections, and runs to its end at once. Only dialling
awaits, so a request on a kept-alive connection costs no task, future or timer.

There are two more waits, both for control. A request whose key is unknown, or whose pin reaches no
backend, waits for the peers' latest news. A response that issues a key waits until the peers have
its hold.

What may be tried again:
- If nothing was sent, any request moves to the next backend on its preference list.
- An idempotent request whose body is still in hand, and whose connection fails before any byte
  of a response, is sent again: to the same backend if that connection had been used before, as
  it may only have been closed for idleness, and otherwise to the next.
- Nothing is tried again after a timeout.
"""

import asyncio
from collections.abc import Iterator
from time import monotonic
from typing import TYPE_CHECKING

from aiohttp import EMPTY_PAYLOAD, StreamReader
from aiohttp.http import RawRequestMessage

from stickylb import dialling, logs
from stickylb.ipc.counters import FAILOVERS, IN_FLIGHT, UNCONFIRMED
from stickylb.proxy import routes
from stickylb.proxy.backend import LiveBackend
from stickylb.proxy.connection import BackendConnection
from stickylb.proxy.pool import LivePool
from stickylb.proxy.refusal import Refusal
from stickylb.proxy.request import authority_and_target
from stickylb.proxy.session import Session
from stickylb.proxy.tunnel import Tunnel
from stickylb.routing.clients import format_ip

if TYPE_CHECKING:
    from stickylb.proxy.client import Client

IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"})  # RFC 9110 9.2.2
MOST_REPLAYED = 65536  # bytes of a body that are kept to be sent again
MOST_DIALLED = 32  # backends, within three connect timeouts
MOST_SENT = 3  # backends, so that a request which kills them does not kill them all
CATCH_UP = 1.0  # for a balancer that was stalled to hear what it missed
HUNG_UP = 499  # the status that is counted when the client left before any response
_CLOSED = "the backend closed the connection"


class Exchange:
    # What few requests need stays on the class, where it costs nothing to set up.
    _dialling: asyncio.Task[None] | None = None
    _order: Iterator[str] | None = None
    _dialled = _failed_after_sending = _uploaded = 0
    _awaiting_continue = until_close = False
    _session: Session | None = None
    _caught_up = may_learn = False

    def __init__(self, client: "Client", request: RawRequestMessage, body: StreamReader) -> None:
        self._client, self._proxy = client, client.proxy
        self._request, self._body, self.method = request, body, request.method
        self._started = monotonic()
        self.uploading = body is not EMPTY_PAYLOAD
        self.pool: LivePool | None = None
        self.backend: LiveBackend | None = None
        self._connection: BackendConnection | None = None
        self._address = client.sender.address
        self._status = 0  # once the response has begun
        self._downloaded = 0
        self._upgrade = self._chunking = self._holding_back = self._large_upload = False

    # The request.

    def start(self) -> None:
        proxy, client, request = self._proxy, self._client, self._request
        try:
            if self.uploading or request.upgrade or request.version != (1, 1):
                self._inspect()
            head, address, self._https = proxy.request_rules.forward(
                request, client.sender, client.trusted, self._upgrade
            )
            self._address = address
            if client.listener.redirect and not self._https:
                routes.redirect_to_https(request, proxy.settings.listeners)
            pool = self.pool = proxy.pool_for(request)
        except Refusal as refusal:
            return self.fail(refusal)
        self._outgoing = head  # and, while it may be needed again, the body so far
        self._replayable = self.method in IDEMPOTENT
        if self._started > proxy.informed_until and pool.router.view.pins:
            client.deadline = float("inf")
            self._dialling = proxy.loop.create_task(self._place_later())
            return None
        return self._place(pool, self._started)

    async def _place_later(self) -> None:
        """We have not been running, and peers may know of holds or backends that we do not."""
        await asyncio.sleep(CATCH_UP)
        self._dialling = None
        self._place_again()

    def _place_again(self, _: bool = True) -> None:
        if self._client.exchange is not self:
            return None  # the client has gone
        try:
            self.pool = self._proxy.pool_for(self._request)
        except Refusal as refusal:
            return self.fail(refusal)
        return self._place(self.pool, monotonic())

    def _place(self, pool: LivePool, now: float) -> None:
        self._position, name, session = pool.place(self._request, self._address, self._https, now)
        if session is not None:
            if session.in_doubt and not self._caught_up:
                self._caught_up = True
                if self._proxy.control.catching_up.join(self._place_again):
                    self._client.deadline = float("inf")  # the wait has its own
                    return None
            if session.unknown and session.pinned is None:
                pool.count_unknown(self._position, now)
            if session.has_second_cookie and pool.cookie is not None:
                self._outgoing = pool.cookie.without_second(self._outgoing)
            self._session, self.may_learn = session, pool.issues is not None
        if name is None:
            return self.fail(Refusal(503, "there is no backend"))
        return self._try(pool.backends[name], now)

    def _inspect(self) -> None:
        request, limit = self._request, self._proxy.settings.limits.body
        if request.version.major != 1:
            raise Refusal(505, "only HTTP/1.x is supported")
        if self.method == "CONNECT":
            raise Refusal(501, "CONNECT is not supported")
        # llhttp takes any number of leading zeros, and int() does not.
        if limit and int(request.headers.get("Content-Length", "").lstrip("0") or 0) > limit:
            raise Refusal(413, "the request's body is too large")
        if self.uploading:
            self._awaiting_continue = request.headers.get("Expect", "").lower() == "100-continue"
        elif request.version == (1, 1):
            self._upgrade = request.headers.get("Upgrade", "").lower() == "websocket"

    def _try(self, backend: LiveBackend, now: float) -> None:
        self.backend = backend
        backend.row.words[IN_FLIGHT] += 1
        # An upload may outgrow what we keep, and then cannot be sent again.
        if connection := backend.take(now, self._replayable and not self.uploading):
            self._send(connection, now)
        else:
            self._start_dialling(backend)

    def _start_dialling(self, backend: LiveBackend) -> None:
        self._client.deadline = float("inf")  # dialling has its own
        self._dialling = self._proxy.loop.create_task(self._dial(backend))

    async def _dial(self, backend: LiveBackend) -> None:
        try:
            connection = await backend.dial()
        except OSError as error:
            self._dialling = None
            if dialling.is_our_fault(error):
                self._proxy.shed(error)
                return self.fail(Refusal(503, "the balancer is overloaded"), blameless=True)
            self._proxy.report(backend, "cannot connect to a backend", dialling.describe(error))
            self._dialled += 1
            # One backend that has gone silent can use up all the time by itself.
            in_time = self._dialled == 1 or self._age() < 3 * self._proxy.timeouts.connect
            return self._fail_over(self._dialled < MOST_DIALLED and in_time)
        self._dialling = None
        return self._send(connection, monotonic())

    def _fail_over(self, worthwhile: bool) -> None:
        pool, failed = self.pool, self.backend
        assert pool is not None and failed is not None
        if self._order is None:
            self._order = pool.router.order(self._position, failed.name)
            next(self._order)
        names = self._order if worthwhile else ()
        backend = next(filter(None, map(pool.backends.get, names)), None)
        if backend is None:
            reason = _CLOSED if self._failed_after_sending else "no backend could be reached"
            return self.fail(Refusal(502, reason), blameless=True)
        session = self._session
        if failed.unreachable and session is not None and (session.key or session.pin):
            # The others can reach it and would not send this client here, so nothing is pinned.
            # A key that the next backend issues is still learned.
            self._session = Session(pinned=failed.name)
            self._session.text = session.text
        failed.row.words[FAILOVERS] += 1
        failed.row.words[IN_FLIGHT] -= 1
        return self._try(backend, monotonic())

    def _send(self, connection: BackendConnection, now: float) -> None:
        self._connection, connection.exchange = connection, self
        if self.uploading:
            self.upload(self._outgoing)
        else:
            connection.transport.write(self._outgoing)
            self._client.deadline = now + self._proxy.timeouts.response

    def upload(self, data: bytes = b"") -> None:
        """Pass on `data`, and then as much of the body as has come and the backend will take."""
        connection, body, limit = self._connection, self._body, self._proxy.settings.limits.body
        while connection is not None and self.uploading and not connection.congested:
            piece = body.read_nowait()
            self._uploaded += len(piece)
            if limit is not None and self._uploaded > limit:
                return self.fail(Refusal(413, "the request's body is too large"))
            self._awaiting_continue &= not piece
            if piece and self._request.chunked:
                piece = b"%x\r\n%b\r\n" % (len(piece), piece)
            if body.at_eof():
                self.uploading = False
                piece += b"0\r\n\r\n" if self._request.chunked else b""
            if not (data or piece):
                break
            self._keep(piece, connection)
            connection.transport.write(data + piece)
            data = b""
        if body.is_eof() or not self._client.is_garbled():
            return self.set_deadline()
        return self.fail(Refusal(400, "the request's body is malformed"))

    def _keep(self, piece: bytes, connection: BackendConnection) -> None:
        if self._uploaded > MOST_REPLAYED and not self._large_upload:
            self._replayable, self._large_upload = False, True
            connection.limit_unacknowledged(0)
        if self._replayable:
            self._outgoing += piece

    # The response.

    def informed(self, status: int, head: bytes) -> None:
        self._awaiting_continue &= status != 100
        if self._request.version == (1, 1):  # RFC 9110 15.2
            self._client.write(head + b"\r\n\r\n")
        self.set_deadline()

    def must_wait(self, status: int, head: bytes) -> bool:
        """Learn from a response's head. If it issues a key, the connection is resumed later."""
        if status < 200 and status != 101:
            return False
        pool, backend, session, self.may_learn = self.pool, self.backend, self._session, False
        assert pool is not None and backend is not None and session is not None
        if not pool.learn(session, backend, self._request, status, head):
            return False
        if self._proxy.control.confirmation.join(self._confirmed):
            self._client.deadline = float("inf")  # the wait has its own
            return True
        pool.row.words[UNCONFIRMED] += 1
        return False

    def _confirmed(self, by_all: bool) -> None:
        assert self.pool is not None
        self.pool.row.words[UNCONFIRMED] += not by_all
        if self._connection is not None:
            try:
                self._connection.resume()
            except Exception:  # no transport is calling, to close on an error
                self._client.abort(reset=True)
                raise

    def response_began(
        self, status: int, head: bytes, length: int, body: bytes, trailers: bytes | None
    ) -> None:
        """`length` is negative if unknown. `trailers` is None until the body is all in."""
        request, self._status = self._request, status
        if self._session is not None:
            head = self._pin(self._session, head, tunnel=False)
        # aiohttp's parser cannot be trusted with a request that follows a chunked one or an
        # upgrade: see client.py.
        keep = not (request.should_close or request.chunked or request.upgrade or self.uploading)
        self._keep_alive = keep and not self._proxy.stopping
        if request.version == (1, 1):
            if length < 0:
                self._chunking = True
                head += b"\r\nTransfer-Encoding: chunked"
        elif length < 0:
            self.until_close, self._keep_alive = True, False
            self._client.body_until_close(whole=False)
        elif self._keep_alive:
            head += b"\r\nConnection: keep-alive"
        head += b"\r\n\r\n" if self._keep_alive else b"\r\nConnection: close\r\n\r\n"
        self.response_continued(body, trailers, head)

    def response_continued(self, body: bytes, trailers: bytes | None, head: bytes = b"") -> None:
        self._downloaded += len(body)
        if self._chunking:
            body = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
            if trailers is not None:
                body += b"0\r\n%b\r\n" % trailers
        self._client.write(head + body)
        if trailers is None:
            self.set_deadline()
        else:
            self._finish()

    def switched_protocols(self, head: bytes, rest: bytes) -> None:
        connection, backend, session = self._connection, self.backend, self._session
        assert connection is not None and backend is not None and self.pool is not None
        if not self._upgrade:
            return self.backend_failed("malformed", "it switched protocols unasked")
        # A tunnel would never hear of a loss that is already being reported.
        if self._client.is_lost():
            return self._client.abort()
        if connection.transport.is_closing() and not connection.ended_while_held:
            return self.backend_failed("reset", "connection closed")
        head = head if session is None else self._pin(session, head, tunnel=True)
        head += b"\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
        self._status = 101
        if connection.ended_while_held:
            self._client.write(head + rest)
            self.abandon()
            return self._client.hang_up()
        connection.limit_unacknowledged(0)
        self._connection = connection.exchange = None
        behind = self._client.writing_paused
        transport, early = self._client.hand_over()
        tunnel = Tunnel(self._proxy, transport, connection.transport)
        tunnel.attribute(self.pool, backend, session)
        tunnel.begin(to_client=head + rest, to_backend=early)
        if behind:  # since before the tunnel, which will not be told
            connection.transport.pause_reading()
        return self._account(monotonic())

    def _pin(self, session: Session, head: bytes, tunnel: bool) -> bytes:
        assert self.pool is not None and self.backend is not None
        session.end_placement()
        client = self._address, self._https
        return self.pool.pin(session, self.backend, self._request, client, head, tunnel)

    def _finish(self) -> None:
        connection, now = self._connection, monotonic()
        assert connection is not None
        self._connection = None
        if self.uploading or self._upgrade:
            connection.close()
        else:
            if self._holding_back:
                connection.transport.resume_reading()
            if self._large_upload:
                connection.limit_unacknowledged(2 * self._proxy.timeouts.connect)
            connection.release(now)
        if self.until_close:
            self._client.body_until_close(whole=True)
        self._account(now)
        self._client.finished(now, self._keep_alive, not self.uploading)

    # Waiting.

    def set_deadline(self) -> None:
        """After any progress: read no faster than the client does, and time whoever is next."""
        client, connection, timeouts = self._client, self._connection, self._proxy.timeouts
        if connection is None:
            return
        if client.writing_paused != self._holding_back:
            self._holding_back = client.writing_paused
            if self._holding_back:
                connection.transport.pause_reading()
            else:
                connection.transport.resume_reading()
        if self._holding_back:
            client.await_reading()
        else:
            client.deadline = monotonic() + (timeouts.idle if self._owed() else timeouts.response)

    def _owed(self) -> bool:
        """Whether it is the client that we wait for, to send more of its body."""
        assert self._connection is not None
        return self.uploading and not self._connection.congested and not self._awaiting_continue

    def expire(self) -> None:
        if self._owed():
            self.fail(Refusal(408, "the request's body stalled"))
        else:
            self.backend_failed("timeout", f"silent for {self._proxy.timeouts.response:g}s")

    def keep_session(self, now: float) -> None:
        """A backend that is only being dialled may never serve the session, so it gets no hold."""
        if self._connection and self._session and self.pool and self.backend and self._age() > 0.25:
            self.pool.keep_alive(self._session, self.backend, now)

    def _age(self) -> float:
        return monotonic() - self._started

    # Failing.

    def backend_failed(self, kind: str, reason: str) -> None:
        connection, backend = self._connection, self.backend
        assert connection is not None and backend is not None
        self._connection, self._holding_back, self._large_upload = None, False, False
        connection.close()
        unanswered = kind == "reset" and not connection.answered
        if unanswered and self._replayable and connection.idle_since:
            return self._start_dialling(backend)
        backend.row.count_error(kind)
        self._proxy.report(backend, "a backend failed a request", reason)
        if unanswered:
            self._proxy.control.connection_failed(backend.pool, backend.name)
            self._failed_after_sending += 1
            if self._replayable:
                return self._fail_over(self._failed_after_sending < MOST_SENT)
        if kind == "timeout":
            return self.fail(Refusal(504, "the backend did not answer in time"))
        if kind == "reset":
            return self.fail(Refusal(502, _CLOSED))
        return self.fail(Refusal(502, "the backend's response is malformed"))

    def fail(self, refusal: Refusal, blameless: bool = False) -> None:
        """Answer for ourselves or, if a response has begun, make it look cut short."""
        begun = self._status
        self._status = begun or refusal.status
        self.abandon(blameless and not self._failed_after_sending)
        if begun:
            self._client.cut(reset=self.until_close)
        else:
            self._client.refuse(refusal, with_body=self.method != "HEAD")

    def abandon(self, blameless: bool = False) -> None:
        if self._dialling is not None:
            self._dialling.cancel()
        if self._connection is not None:
            self._connection.close()
        self._dialling = self._connection = None
        if self._session is not None:
            self._session.end_placement()
        if blameless and self.backend is not None:
            self.backend.row.words[IN_FLIGHT] -= 1
            self.backend = None
        self._account(monotonic())

    def _account(self, now: float) -> None:
        self._client.exchange = None
        backend, status, seconds = self.backend, self._status or HUNG_UP, now - self._started
        if backend is not None:
            backend.row.words[IN_FLIGHT] -= 1
        row = (backend or self.pool or self._proxy).row
        row.count_request(status, None if status == 101 else seconds)
        if self._proxy.access_log:
            host, target = authority_and_target(self._request)
            logs.access(
                client=format_ip(self._address),
                method=self.method,
                host=host[:255],
                path=target.partition("?")[0][:1000],  # a query often holds a secret
                status=status,
                bytes=self._downloaded,
                seconds=round(seconds, 4),
                pool=self.pool.name if self.pool else "",
                backend=backend.name if backend else "",
            )

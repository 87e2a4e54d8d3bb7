"""Accepting connections, and what comes first on them: a PROXY header, then TLS."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from typing import Any

from stickylb import dialling, logs, proxy_protocol, shortages
from stickylb.ipc.snapshot import Certificate, Listener
from stickylb.proxy import client_hello, tls
from stickylb.proxy.client_hello import SPOKE_HTTP2
from stickylb.proxy.client_limits import Claim
from stickylb.proxy_protocol import Ends
from stickylb.routing.clients import Networks, parse_ip

BACKLOG = 4096
_AT_ONCE = 16  # connections to accept before other work gets a turn
_REST = 0.1  # seconds to pause accepting after a shortage, such as of descriptors
_LOOKS_APART = 0.01  # seconds between checks for a free descriptor, while clients keep coming


class Acceptor:
    def __init__(
        self,
        listener: Listener,
        sock: socket.socket,
        serve: Callable[[Listener, Ends | None, Claim | None], asyncio.Protocol],
        has_room: Callable[[], bool],
        free_descriptors: Callable[[], None] = lambda: None,
        claim: Callable[[bytes], Claim | None] = lambda _: None,
    ) -> None:
        """`serve` makes a connection's protocol, given what its PROXY header said.

        A connection counts against its client's limit during the handshake too, so `claim` is
        called before the handshake.
        """
        self._free_descriptors, self._claim = free_descriptors, claim
        self._socket, self._serve, self._has_room = sock, serve, has_room
        self._loop = asyncio.get_running_loop()
        self._server: asyncio.Server | None = None
        self._restarting: asyncio.Task[None] | None = None
        self._tls: ssl.SSLContext | None = None
        self._complaints = logs.Throttle()
        self.greeting: dict[asyncio.Task[None], None] = {}  # the oldest first
        self._loaded: tuple[tuple[Certificate, ...], bytes] | None = None
        self.configure(listener)
        sock.setblocking(False)

    def configure(self, listener: Listener) -> None:
        self._listener = listener
        self._proxies = Networks((each.address, each.length) for each in listener.proxies or ())
        certificates, secret = wanted = listener.certificates, listener.ticket_secret
        if certificates and wanted != self._loaded:
            try:
                self._tls = tls.server_context(certificates, listener.tcp is None, secret)
                self._loaded = wanted
            except OSError as error:
                reason = dialling.describe(error)
                logs.log("error", "cannot load certificates", listener=listener.name, reason=reason)

    async def start(self) -> None:
        if not self._listener.certificates and self._listener.proxies is None:
            try:
                # With no handshake to do, let the event loop accept, which is much faster.
                self._server = await self._loop.create_server(
                    lambda: self._serve(self._listener, None, None),
                    sock=self._socket.dup(),
                    backlog=BACKLOG,
                )
            except OSError as error:
                # There is no descriptor to spare, or the acceptor has been stopped.
                if shortages.note(error):
                    self._restarting = self._loop.create_task(self._start_later())
        if self._server is not None and self._socket.fileno() < 0:
            # The acceptor was stopped meanwhile.
            self._server.close()
        self._listen()

    async def _start_later(self) -> None:
        await asyncio.sleep(_REST)
        await self.start()

    def stop(self) -> None:
        """Stop accepting. Closing the socket would reset the connections in its listen queue, so
        those are accepted first."""
        if self._server is not None:
            self._server.close()
        self._loop.remove_reader(self._socket.fileno())
        self._accept(BACKLOG)
        self._socket.close()

    def release(self) -> socket.socket:
        """Stop accepting, and return the socket with its listen queue intact, for a successor."""
        if self._server is not None:
            self._server.close()
        self._loop.remove_reader(self._socket.fileno())
        return socket.socket(fileno=self._socket.detach())

    def _listen(self) -> None:
        if self._socket.fileno() < 0:
            return
        if self._server is None:
            self._loop.add_reader(self._socket.fileno(), self._accept, _AT_ONCE)
        else:
            self._loop.add_reader(self._socket.fileno(), self._client_came)

    def _client_came(self) -> None:
        """Check for a free descriptor, because without one the event loop closes a new connection
        and reports nothing.

        After a check there is a pause. The clients that come during the pause share one check at
        its end, so a flood of them costs no more than a few.
        """
        self._loop.remove_reader(self._socket.fileno())
        self._loop.call_later(_LOOKS_APART, self._end_pause, self._has_descriptor())

    def _end_pause(self, had_descriptor: bool) -> None:
        if had_descriptor:
            self._has_descriptor()
        self._listen()

    def _has_descriptor(self) -> bool:
        try:
            shortages.require_descriptor()
        except OSError as error:
            return not self._ran_short(error)
        return True

    def _ran_short(self, error: OSError) -> bool:
        if not shortages.note(error):
            return False
        self._complaints.log("error", "cannot accept connections", reason=dialling.describe(error))
        self._free_descriptors()
        return True

    def _accept(self, most: int) -> None:
        for _ in range(most):
            try:
                sock, peer = self._socket.accept()
            except OSError as error:
                if self._ran_short(error):
                    self._loop.remove_reader(self._socket.fileno())
                    self._loop.call_later(_REST, self._listen)
                return
            if self._has_room():
                task = self._loop.create_task(self._greet(sock, peer[0]))
                self.greeting[task] = None
                task.add_done_callback(lambda done: self.greeting.pop(done, None))
            else:
                sock.close()

    async def _greet(self, sock: socket.socket, peer: str) -> None:
        try:
            sock.setblocking(False)
            proxied = self._listener.proxies is not None
            ends = await self._read_proxy_header(sock, peer) if proxied else None
            await self._shake_hands(sock, ends, ends.source[0] if ends else peer)
        except ValueError as error:
            sock.close()
            self._complaints.log("warning", "refused a connection", sender=peer, reason=str(error))
        except (OSError, MemoryError) as error:
            # This includes a health check that connects and closes.
            sock.close()
            if not shortages.note(error) and isinstance(error, OSError):
                logs.log("debug", "no handshake", sender=peer, reason=dialling.describe(error))

    async def _shake_hands(self, sock: socket.socket, ends: Ends | None, client: str) -> None:
        claim = self._claim(parse_ip(client) or bytes(4))
        if claim is not None and not (claim.granted or claim.explains):
            return sock.close()
        try:
            if (secure := self._secure()) and self._listener.tcp is None:
                secure["ssl_handshake_timeout"] = await self._look_at_hello(sock)
            await self._loop.connect_accepted_socket(
                lambda: self._serve(self._listener, ends, claim), sock, **secure
            )
        except BaseException:
            if claim is not None:
                claim.release()
            raise
        return None

    async def _look_at_hello(self, sock: socket.socket) -> float:
        """Log a warning if the client offers only HTTP/2, because it will leave after the handshake
        without saying why.

        Return the seconds that are left for the handshake.
        """
        deadline = self._loop.time() + self._listener.handshake_timeout
        async with asyncio.timeout_at(deadline):
            if client_hello.needs_http2(await self._peek(sock, client_hello.MOST_READ)):
                self._complaints.log("warning", SPOKE_HTTP2)
        return max(deadline - self._loop.time(), 0.001)

    def _secure(self) -> dict[str, Any]:
        if not self._listener.certificates:
            return {}
        if self._tls is None:
            raise ValueError("no certificate is loaded")
        return {
            "ssl": self._tls,
            "ssl_handshake_timeout": self._listener.handshake_timeout,
            # This is long because a slow reader may still have bytes to take. The connection's own
            # deadline ends a stall.
            "ssl_shutdown_timeout": self._listener.closing_timeout,
        }

    async def _read_proxy_header(self, sock: socket.socket, peer: str) -> Ends | None:
        """Take exactly the header from the socket: a ClientHello may be right behind it."""
        if (parse_ip(peer) or bytes(4)) not in self._proxies:
            raise ValueError("this listener takes the PROXY protocol, from trusted_proxies only")
        header = b""
        async with asyncio.timeout(self._listener.handshake_timeout):
            while True:
                ahead = await self._peek(sock, 256)
                length = proxy_protocol.length(header + ahead)
                header += sock.recv(len(ahead) if length is None else length - len(header))
                if len(header) == length:
                    return proxy_protocol.parse(header)

    async def _peek(self, sock: socket.socket, most: int) -> bytes:
        while True:
            try:
                if ahead := sock.recv(most, socket.MSG_PEEK):
                    return ahead
                raise ConnectionAbortedError("connection closed")
            except BlockingIOError:
                readable = asyncio.Event()
                self._loop.add_reader(sock.fileno(), readable.set)
                try:
                    await readable.wait()
                finally:
                    self._loop.remove_reader(sock.fileno())

"""Making a connection to one backend, through a peer if only this balancer's path is broken."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Iterable, Mapping
from time import monotonic
from typing import TypeVar

from stickylb import dialling, logs, shortages
from stickylb.ipc.counters import RELAYS
from stickylb.ipc.snapshot import Backend, Certificate, Endpoint
from stickylb.proxy.backend import LiveBackend
from stickylb.proxy.control import ControlLink

_P = TypeVar("_P", bound=asyncio.Protocol)
CONFIRMED = b"\x01"  # what a peer sends down a relay once it has reached the backend


class Dialler:
    def __init__(self, control: ControlLink, backends: Callable[[], Iterable[LiveBackend]]) -> None:
        """`backends` returns the backends of every pool."""
        self._control, self._backends = control, backends
        self.authorities: Mapping[str, bytes] = {}
        self.reconfigure({})

    def reconfigure(self, certificates: Mapping[str, Certificate]) -> None:
        """After a reload, read the system's certificate authorities again, and let throttled errors
        be logged afresh."""
        dialling.tls_context.cache_clear()
        self._certificates = certificates
        self._complaints = logs.Throttle(10)

    async def dial(
        self,
        backend: LiveBackend,
        factory: Callable[[], _P],
        timeout: float,
        http: bool,
        preamble: bytes = b"",
    ) -> tuple[_P, bool]:
        """The connection, and whether it goes through a relay."""
        try:
            return await self._dial(backend, factory, timeout, http, preamble)
        except (OSError, MemoryError) as error:
            resource = shortages.resource_of(error)
            if resource is None or not self._free(resource, backend.spec.endpoint):
                raise
            shortages.note(error)
        await asyncio.sleep(0)  # a TLS connection closes on the loop's next turn
        return await self._dial(backend, factory, timeout, http, preamble)

    def _free(self, resource: str, wanted: Endpoint) -> bool:
        """Close the idle connections that use the resource which has run out. Return whether there
        were any.

        Each destination has the whole range of local ports to itself. So to free a port, only the
        connections to the `wanted` endpoint are closed.
        """
        freed = False
        for backend in self._backends():
            its = backend.spec.endpoint
            if resource != "ports" or (its.port == wanted.port and set(its.ips) & set(wanted.ips)):
                freed |= backend.idle.close(reset=resource == "ports")
        return freed

    async def _dial(
        self,
        backend: LiveBackend,
        factory: Callable[[], _P],
        timeout: float,
        http: bool,
        preamble: bytes,
    ) -> tuple[_P, bool]:
        spec = backend.spec
        tls = self._tls(spec, http)

        async def relayed() -> _P:
            while True:
                began = monotonic()
                try:
                    return await relayed_once()
                except TimeoutError:
                    # Control opens no relay while it restarts, so a timeout during a restart is not
                    # the backend's fault. Try again.
                    if began >= self._control.away_until:
                        raise

        async def relayed_once() -> _P:
            async with asyncio.timeout(timeout):
                sock = await self._open_relay(backend)
                try:
                    if await asyncio.get_running_loop().sock_recv(sock, 1) != CONFIRMED:
                        raise ConnectionError("the peer cannot reach it either")
                except BaseException:
                    sock.close()
                    raise
                made = await dialling.connect_over(factory, spec.endpoint, tls, preamble, sock)
            backend.row.words[RELAYS] += 1
            return made

        if spec.relayed:
            return await relayed(), True
        try:
            return await dialling.connect(factory, spec.endpoint, tls, timeout, preamble), False
        except OSError as error:
            if shortages.resource_of(error):
                raise
            self._control.connection_failed(backend.pool, backend.name)
            if isinstance(error, ssl.SSLError) or backend.spec.down or not self._control.has_peers:
                raise
            try:
                return await relayed(), True
            except OSError as second:
                # A peer might have reached the backend, so report the shortage, and not the direct
                # error, which would cause a failover.
                if shortages.resource_of(second) or isinstance(second, shortages.InControl):
                    raise
                raise error from None

    async def _open_relay(self, backend: LiveBackend) -> socket.socket:
        try:
            return await self._control.open_relay(backend.pool, backend.name)
        except ConnectionError:
            # Control may have sent a socket that we had no free descriptor for.
            shortages.require_descriptor()
            raise

    def _tls(self, backend: Backend, http: bool) -> ssl.SSLContext | None:
        if (endpoint := backend.endpoint).server_name is None:
            return None
        # A backend that has just been removed may name a file that the snapshot no longer has.
        pem = endpoint.authorities and self.authorities.get(endpoint.authorities, b"")
        ours = self._certificates.get(backend.client_certificate or "")
        return dialling.tls_context(pem, "http/1.1" if http else None, ours)

    def blame(self, backend: LiveBackend, kind: str, message: str, reason: str) -> None:
        backend.row.count_error(kind)
        fields = {"pool": backend.pool, "backend": backend.name, "reason": reason}
        self._complaints.log("warning", message, **fields)

    def shed(self, error: OSError | MemoryError) -> None:
        reason = dialling.describe(error) if isinstance(error, OSError) else "out of memory"
        self._complaints.log("error", "refusing requests", reason=reason)

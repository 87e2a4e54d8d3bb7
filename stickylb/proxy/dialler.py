"""Making a connection to one backend, through a peer if only this balancer's path is broken."""

import asyncio
import ssl
from collections.abc import Callable, Mapping
from typing import TypeVar

from stickylb import dialling, logs
from stickylb.ipc.counters import RELAYS
from stickylb.ipc.snapshot import Endpoint
from stickylb.proxy.backend import LiveBackend
from stickylb.proxy.control import ControlLink

_P = TypeVar("_P", bound=asyncio.Protocol)
CONFIRMED = b"\x01"  # what a peer sends down a relay once it has reached the backend


class Dialler:
    def __init__(self, control: ControlLink, free_descriptors: Callable[[], None]) -> None:
        self._control, self._free_descriptors = control, free_descriptors
        self.authorities: Mapping[str, bytes] = {}
        self.reconfigure()

    def reconfigure(self) -> None:
        """After a reload, the system's authorities are read again, and old faults are news."""
        dialling.tls_context.cache_clear()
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
        spec = backend.spec
        tls = self._tls(spec.endpoint, http)

        async def relayed() -> _P:
            async with asyncio.timeout(timeout):
                sock = await self._control.open_relay(backend.pool, backend.name)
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
            async with asyncio.timeout(timeout):
                return await dialling.connect(factory, spec.endpoint, tls, preamble), False
        except OSError as error:
            if dialling.is_our_fault(error):
                raise
            self._control.connection_failed(backend.pool, backend.name)
            if isinstance(error, ssl.SSLError) or backend.spec.down or not self._control.has_peers:
                raise
            try:
                return await relayed(), True
            except OSError:
                raise error from None

    def _tls(self, endpoint: Endpoint, http: bool) -> ssl.SSLContext | None:
        if endpoint.server_name is None:
            return None
        # A backend that has just been removed may name a file that the snapshot no longer has.
        pem = endpoint.authorities and self.authorities.get(endpoint.authorities, b"")
        return dialling.tls_context(pem, http)

    def blame(self, backend: LiveBackend, kind: str, message: str, reason: str) -> None:
        backend.row.count_error(kind)
        fields = {"pool": backend.pool, "backend": backend.name, "reason": reason}
        self._complaints.log("warning", message, **fields)

    def shed(self, error: OSError) -> None:
        """This process has run out of descriptors or memory. Free what can be spared."""
        self._complaints.log("error", "refusing requests", reason=dialling.describe(error))
        self._free_descriptors()

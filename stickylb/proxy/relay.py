"""Carrying a peer's connection to a backend that it cannot reach itself."""

import asyncio
import socket
from typing import TYPE_CHECKING

from stickylb import dialling
from stickylb.proxy.backend import CONFIRMED, LiveBackend
from stickylb.proxy.tunnel import Tunnel

if TYPE_CHECKING:
    from stickylb.proxy.server import Proxy


class _Waiting(asyncio.Protocol):
    """A connection that is not to be read until its tunnel begins."""

    transport: asyncio.Transport
    early = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self.early += data
        self.transport.pause_reading()


async def serve(proxy: "Proxy", backend: LiveBackend, peer: socket.socket) -> None:
    """Confirm to the peer once the backend is connected, or else just close."""
    sides: list[_Waiting] = []
    try:
        async with asyncio.timeout(proxy.timeouts.connect):
            sides.append((await proxy.loop.connect_accepted_socket(_Waiting, peer))[1])
            address = backend.address._replace(tls=False)  # TLS is the peer's to speak
            spec = backend.standing.backend
            sides.append(await dialling.connect(_Waiting, spec, address, backend.ips))
    except OSError as error:
        if not dialling.is_our_fault(error):
            proxy.control.connection_failed(backend.pool, backend.name)
    if len(sides) == 2 and not any(side.transport.is_closing() for side in sides):
        near, far = sides
        tunnel = Tunnel(proxy, near.transport, far.transport)
        tunnel.reset_unless_ended()
        tunnel.begin(CONFIRMED + far.early, near.early)
        return
    for side in sides:
        side.transport.abort()

"""Relaying a peer's connection to a backend that the peer cannot reach itself."""

import asyncio
import socket

from stickylb import dialling, shortages
from stickylb.proxy.admission import Admission
from stickylb.proxy.backend import LiveBackend
from stickylb.proxy.control import ControlLink
from stickylb.proxy.dialler import CONFIRMED
from stickylb.proxy.tunnel import RELAY, Side, Tunnels

# The connect timeout, in seconds, when this balancer's own path to the backend seems broken too.
_DOUBTFUL_CONNECT = 0.25


class Relays:
    def __init__(self, control: ControlLink, admission: Admission, tunnels: Tunnels) -> None:
        self._control, self._admission, self._tunnels = control, admission, tunnels
        self._dialling: set[asyncio.Task[None]] = set()

    def serve(self, peer: socket.socket, backend: LiveBackend, connect_timeout: float) -> None:
        """Confirm to the peer once the backend is connected, or else just close."""
        if not self._admission.admits():
            return peer.close()
        # Try even if our own path seems broken, but briefly. After a short outage every balancer
        # doubts its own path, though the backend is back.
        if backend.spec.relayed:
            connect_timeout = min(connect_timeout, _DOUBTFUL_CONNECT)
        self._admission.opened()
        task = asyncio.create_task(self._join(peer, backend, connect_timeout))
        self._dialling.add(task)
        return task.add_done_callback(self._dialling.discard)

    async def _join(
        self, peer: socket.socket, backend: LiveBackend, connect_timeout: float
    ) -> None:
        loop, near = asyncio.get_running_loop(), None
        try:
            near = (await loop.connect_accepted_socket(Side, peer))[1]
            # TLS and the PROXY header are the peer's to send.
            far = await dialling.connect(Side, backend.spec.endpoint, None, connect_timeout)
        except (OSError, MemoryError) as error:
            if not shortages.note(error):
                self._control.connection_failed(backend.pool, backend.name)
            return peer.close() if near is None else near.transport.abort()
        finally:
            self._admission.closed()
        far.early = CONFIRMED + far.early
        return self._tunnels.join(near, far, backend, RELAY, raw=True).begin()

"""Two connections joined byte for byte: a WebSocket, or a peer's way to a backend.

No frame is parsed. Each side reads no faster than the other is written, and a half-close is
passed on.
"""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from stickylb.ipc.counters import CONNECTIONS, TUNNELS
from stickylb.proxy.closing import reset_on_close

if TYPE_CHECKING:
    from stickylb.proxy.backend import LiveBackend
    from stickylb.proxy.pool import LivePool
    from stickylb.proxy.server import Proxy
    from stickylb.proxy.session import Session


def _discard(data: bytes) -> None:
    pass


class _Side(asyncio.Protocol):
    __slots__ = ("ended", "far", "forward", "heard", "transport", "tunnel")

    def __init__(self, tunnel: "Tunnel", transport: asyncio.Transport, far: asyncio.Transport):
        self.tunnel, self.transport, self.far = tunnel, transport, far
        self.forward: Callable[[bytes], None] = far.write
        self.heard = self.ended = False

    def data_received(self, data: bytes) -> None:
        self.heard = True
        self.forward(data)

    def pause_writing(self) -> None:
        if not self.far.is_closing():
            self.far.pause_reading()

    def resume_writing(self) -> None:
        self.heard = True
        if not self.far.is_closing():
            self.far.resume_reading()

    def eof_received(self) -> bool:
        self.ended = self.heard = True
        return self.tunnel.half_close(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.tunnel.lose(self)


class Tunnel:
    __slots__ = ("_closing", "_proxy", "_sides", "backend", "deadline", "pool", "session")

    def __init__(self, proxy: "Proxy", near: asyncio.Transport, far: asyncio.Transport) -> None:
        self._proxy = proxy
        self._sides = [_Side(self, near, far), _Side(self, far, near)]
        self._closing = False
        self.deadline = monotonic() + proxy.timeouts.tunnel
        self.pool: LivePool | None = None
        self.backend: LiveBackend | None = None
        self.session: Session | None = None
        proxy.tunnels.add(self)
        proxy.row.words[CONNECTIONS] += 1

    def attribute(
        self, pool: "LivePool", backend: "LiveBackend", session: "Session | None"
    ) -> None:
        """Count this tunnel as one of a backend's."""
        self.pool, self.backend, self.session = pool, backend, session
        backend.row.words[TUNNELS] += 1

    def reset_unless_ended(self) -> None:
        """Have the near side see a close only if the far side closed: a body may end with it."""
        reset_on_close(self._sides[0].transport)

    def begin(self, to_client: bytes, to_backend: bytes) -> None:
        for side in self._sides:
            side.transport.set_protocol(side)
            side.transport.resume_reading()
        for side, data in zip(self._sides, (to_client, to_backend), strict=True):
            side.transport.write(data)

    def sweep(self, now: float) -> None:
        timeouts = self._proxy.timeouts
        for side in self._sides:
            if side.heard:
                side.heard = False
                ending = self._closing or any(each.ended for each in self._sides)
                wait = min(timeouts.idle, timeouts.tunnel) if ending else timeouts.tunnel
                self.deadline = now + wait
        if self.deadline <= now:
            self.abort()
        elif self.backend is not None and self.backend.standing.evicted:
            self.close()
        elif self.session and now >= self.session.refresh_at and self.pool and self.backend:
            self.pool.keep_alive(self.session, self.backend, now)

    def half_close(self, side: _Side) -> bool:
        """Says whether the other direction stays open. TLS cannot half-close."""
        can = all(each.transport.can_write_eof() for each in self._sides)
        if can and not self._closing and not all(each.ended for each in self._sides):
            if not side.far.is_closing():
                side.far.write_eof()
            return True
        if all(each.ended for each in self._sides):
            reset_on_close(self._sides[0].transport, False)
        self.close()
        return False

    def close(self) -> None:
        """Close both sides, once what has been written to them is sent."""
        if self._closing:
            return
        self._closing = True
        self.deadline = monotonic() + (1 if self._proxy.stopping else self._proxy.timeouts.idle)
        if self.backend is not None:
            self.backend.row.words[TUNNELS] -= 1
        self.pool = self.backend = self.session = None
        for side in self._sides:
            side.forward = _discard
        for side in list(self._sides):
            side.transport.close()

    def abort(self) -> None:
        self.close()
        for side in list(self._sides):
            side.transport.abort()

    def lose(self, side: _Side) -> None:
        self._sides.remove(side)
        self.close()
        if not self._sides:
            self._proxy.tunnels.remove(self)
            self._proxy.row.words[CONNECTIONS] -= 1

"""Two connections joined byte for byte: after an upgrade, from a TCP listener, or for a relay.

Nothing is parsed. Each side reads no faster than the other is written, and a half-close is
passed on.
"""

import asyncio
from collections.abc import Callable
from math import ceil
from time import monotonic
from typing import Self

from stickylb.ipc.counters import TUNNELS
from stickylb.proxy import sockets
from stickylb.proxy.admission import Admission
from stickylb.proxy.backend import LiveBackend
from stickylb.proxy.pool import LivePool
from stickylb.proxy.sticky.session import Session

# Tunnels are swept in turns, as there may be very many that are idle: each at least this often,
SWEPT_WITHIN = 2.0
SWEPT_AT_LEAST = 200  # and at least this many in one sweep


def _discard(data: bytes) -> None:
    pass


class Side(asyncio.Protocol):
    """One connection of a tunnel. Until that begins, it keeps one read and reads no more."""

    __slots__ = (
        "behind",
        "early",
        "ended",
        "far",
        "forward",
        "heard",
        "lost",
        "transport",
        "tunnel",
    )
    transport: asyncio.Transport
    far: "Side"

    def __init__(self) -> None:
        self.tunnel: Tunnel | None = None
        self.forward: Callable[[bytes], None] = self._keep
        self.early = b""
        self.heard = self.behind = self.ended = self.lost = False

    @classmethod
    def taking(cls, transport: asyncio.Transport, early: bytes, behind: bool) -> Self:
        """A connection that has spoken HTTP so far. `early` is for the other side."""
        side = cls()
        side.connection_made(transport)
        side.early, side.behind = early, behind
        if not transport.is_closing():
            transport.set_protocol(side)
        return side

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]
        sockets.keep_unread(transport)

    def _keep(self, data: bytes) -> None:
        self.early += data
        self.transport.pause_reading()

    def data_received(self, data: bytes) -> None:
        self.heard = True
        self.forward(data)

    def pause_writing(self) -> None:
        self.behind = True
        if self.tunnel is not None:
            self.far.pace()

    def resume_writing(self) -> None:
        self.behind, self.heard = False, True
        if self.tunnel is not None:
            self.far.pace()

    def pace(self) -> None:
        if not (self.ended or self.lost or self.transport.is_closing()):
            self.transport.pause_reading() if self.far.behind else self.transport.resume_reading()

    def eof_received(self) -> bool:
        self.ended = self.heard = True
        return self.tunnel.half_close(self) if self.tunnel else self.transport.can_write_eof()

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = True
        if self.tunnel is not None:
            self.tunnel.lose()
        else:
            self.forward = _discard  # which refers to us no longer


class Tunnel:
    __slots__ = (
        "_all",
        "_closing",
        "_sides",
        "_timeouts",
        "backend",
        "deadline",
        "pool",
        "session",
    )

    def __init__(
        self, tunnels: "Tunnels", near: Side, far: Side, timeouts: tuple[float, float]
    ) -> None:
        self._all, self._sides, self._timeouts = tunnels, (near, far), timeouts
        self._closing = False
        self.deadline = monotonic() + timeouts[0]
        self.pool: LivePool | None = None
        self.backend: LiveBackend | None = None
        self.session: Session | None = None

    def attribute(self, pool: LivePool, backend: LiveBackend, session: Session | None) -> None:
        """Count this tunnel as one of a backend's."""
        self.pool, self.backend, self.session = pool, backend, session
        backend.row.words[TUNNELS] += 1

    def begin(self) -> None:
        """Pass on all that has happened to either side so far, and what happens from now."""
        near, far = self._sides
        for side, other in (near, far), (far, near):
            side.tunnel, side.far, side.forward = self, other, other.transport.write
        for side in self._sides:
            early, side.early = side.early, b""
            if not side.far.transport.is_closing():
                side.forward(early)
            side.pace()
        if near.lost or far.lost:
            self.lose()
        for side in self._sides:
            if side.ended and not self._closing:
                self.half_close(side)

    def sweep(self, now: float) -> None:
        for side in self._sides:
            if side.heard:
                side.heard = False
                wait = self._timeouts[side.ended or side.far.ended]
                self.deadline = now + (min(wait, self._all.idle_timeout) if self._closing else wait)
        if self.deadline <= now:
            self.abort()
        elif self.backend is not None and self.backend.spec.evicted:
            self.close()
        elif self.session and now >= self.session.refresh_at and self.pool and self.backend:
            self.pool.keep_alive(self.session, self.backend, now)

    def half_close(self, side: Side) -> bool:
        """Says whether the other direction stays open. TLS cannot half-close."""
        can = not self._closing and all(each.transport.can_write_eof() for each in self._sides)
        if can and not side.far.ended:
            if not side.far.transport.is_closing():
                side.far.transport.write_eof()
            return True
        if side.far.ended:
            sockets.reset_on_close(self._sides[0].transport, False)
        self.close()
        return False

    def close(self) -> None:
        """Close both sides, once what has been written to them is sent."""
        if self._closing:
            return
        self._closing = True
        self.deadline = monotonic() + (1 if self._all.stopping else self._all.idle_timeout)
        if self.backend is not None:
            self.backend.row.words[TUNNELS] -= 1
        self.pool = self.backend = self.session = None
        for side in self._sides:
            side.forward = _discard
        for side in self._sides:
            if not side.lost:
                side.transport.close()

    def abort(self) -> None:
        self.close()
        for side in self._sides:
            if not side.lost:
                side.transport.abort()

    def lose(self) -> None:
        self.close()
        if self._sides and all(side.lost for side in self._sides):
            for side in self._sides:
                side.tunnel = None
                del side.far  # so that no cycle is left for the collector
            self._all.remove(self)


class Tunnels:
    """All of a worker's."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self.open: set[Tunnel] = set()
        self._unswept: list[Tunnel] = []  # in this round
        self.stopping = False

    def configure(self, idle_timeout: float, shortest_period: float) -> None:
        """`shortest_period` is the least of the timeouts and holds that a sweep looks after."""
        self.idle_timeout, self._within = idle_timeout, min(SWEPT_WITHIN, shortest_period / 4)

    def join(self, near: Side, far: Side, timeout: float, half_closed: float) -> Tunnel:
        """It is closed after a silence of `timeout`, or of `half_closed` once a side has ended."""
        self.open.add(tunnel := Tunnel(self, near, far, (timeout, min(timeout, half_closed))))
        self._admission.opened()
        return tunnel

    def remove(self, tunnel: Tunnel) -> None:
        self.open.remove(tunnel)
        self._admission.closed()

    def sweep(self, now: float, period: float) -> None:
        """Look at as many as is due, if this is called once a `period`."""
        unswept = self._unswept = self._unswept or list(self.open)
        turn = max(SWEPT_AT_LEAST, ceil(len(self.open) * period / self._within))
        for tunnel in unswept[-turn:]:
            if tunnel in self.open:
                tunnel.sweep(now)
        del unswept[-turn:]

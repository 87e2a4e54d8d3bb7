"""Two connections joined byte for byte: after an upgrade, from a TCP listener, or for a relay.

Nothing is parsed. Each side is read no faster than the other takes the bytes, and a half-close is
passed on.

A *raw* tunnel carries a protocol in which a close may be the only mark of the end. So unless both
sides have finished sending, it ends with a reset, even if this process dies.
"""

import asyncio
from collections.abc import Callable, Iterable
from math import ceil
from time import monotonic
from typing import Self

from stickylb.ipc.counters import TUNNELS
from stickylb.ipc.snapshot import Setup
from stickylb.proxy import sockets
from stickylb.proxy.access_log import TunnelRecord
from stickylb.proxy.admission import Admission
from stickylb.proxy.backend import LiveBackend
from stickylb.proxy.client_limits import Claim
from stickylb.proxy.pool import LivePool
from stickylb.proxy.sticky.session import Session

# There may be very many idle tunnels, so each sweep checks only some. Every tunnel is checked at
# least this often.
SWEPT_WITHIN = 2.0
SWEPT_AT_LEAST = 200  # the fewest tunnels that one sweep checks
# Seconds between checks of whether a side that is to be reset has taken all that was sent to it.
_POLL = 0.02
# In place of a route's name, for a relay. It gets the longest timeout, so that the peer's own
# timeout is the one that ends it.
RELAY = ""


def _discard(data: bytes) -> None:
    pass


class Side(asyncio.Protocol):
    """One connection of a tunnel. Before the tunnel begins, it keeps one read and then pauses."""

    __slots__ = (
        "behind", "early", "ended", "failed", "far", "forward", "heard", "lost", "resets",
        "transport", "tunnel",
    )  # fmt: skip
    transport: asyncio.Transport
    far: "Side"

    def __init__(self) -> None:
        self.tunnel: Tunnel | None = None
        self.forward: Callable[[bytes], None] = self._keep
        self.early = b""
        self.heard = False  # it has sent or taken something since the last sweep
        self.behind = False  # it is not taking what we write
        self.resets = False  # its socket is set to reset when it is closed
        # `ended`: it has sent all that it will. `lost`: its connection is gone. `failed`: an error
        # was the cause.
        self.ended = self.lost = self.failed = False

    @classmethod
    def taking(cls, transport: asyncio.Transport, early: bytes, behind: bool) -> Self:
        """Take over a connection that has spoken HTTP so far. `early` is data for the other
        side."""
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
        if self.tunnel is not None:
            self.tunnel.side_ended(self)
        return self.transport.can_write_eof()  # TLS cannot half-close

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost, self.failed = True, exc is not None
        if self.tunnel is not None:
            self.tunnel.side_lost(self)
        else:
            self.forward = _discard  # drop the bound method, which makes a reference cycle

    def close(self) -> None:
        """Close in good order, once what has been written is sent."""
        if not self.transport.is_closing():
            if self.resets:
                sockets.reset_on_close(self.transport, False)
            self.transport.resume_reading()  # TLS must read the other end's close_notify
            self.transport.close()

    def close_after_its_end(self) -> None:
        """Close once this side has finished sending. A close while it still sends would cause a
        reset, and lose what it has yet to read."""
        if self.ended or not self.transport.can_write_eof():
            self.close()
        elif not self.transport.is_closing():
            self.transport.write_eof()
            self.transport.resume_reading()

    def reset_once_sent(self, looked: bool = False) -> None:
        """Reset the connection once everything is sent. The first check is delayed, because the
        event loop holds back what is written in one turn."""
        if self.lost:
            return
        if looked and not sockets.unsent(self.transport):
            sockets.reset_on_close(self.transport)
            self.transport.abort()
        else:
            asyncio.get_running_loop().call_later(_POLL, self.reset_once_sent, True)


class Tunnel:
    __slots__ = (
        "_closing", "_cut", "_raw", "_sides", "_swept", "_tunnels", "backend", "claim", "deadline",
        "pool", "record", "route", "session", "target", "timeout",
    )  # fmt: skip

    def __init__(
        self,
        tunnels: "Tunnels",
        near: Side,
        far: Side,
        target: LiveBackend,
        route: str,
        raw: bool,
    ) -> None:
        """`far` leads to the backend `target`, which counts the tunnel only after `attribute` is
        called."""
        self.target: LiveBackend | None = target
        self._tunnels, self._sides, self._raw = tunnels, (near, far), raw
        self.route, self.timeout = route, tunnels.timeouts.get(route) or tunnels.timeouts[RELAY]
        self.record: TunnelRecord | None = None
        self._closing = self._cut = False
        self._swept = monotonic()
        self.deadline = self._swept + self.timeout
        self.claim: Claim | None = None
        self.pool: LivePool | None = None
        self.backend: LiveBackend | None = None
        self.session: Session | None = None

    def attribute(
        self, pool: LivePool, backend: LiveBackend, session: Session | None, claim: Claim | None
    ) -> None:
        """Count this tunnel in a backend's load, and against a client's limit."""
        self.pool, self.backend, self.session, self.claim = pool, backend, session, claim
        backend.row.words[TUNNELS] += 1

    def begin(self) -> None:
        """Pass on all that has happened to either side so far, and what happens from now."""
        near, far = self._sides
        for side, other in (near, far), (far, near):
            side.tunnel, side.far, side.forward = self, other, other.transport.write
            if self.record is not None:
                side.forward = self.record.counting(self._name(side), side.forward)
        for side in self._sides:
            # A TLS side is not set to reset, because its socket is out of reach by the time that
            # would be undone. A missing close_notify shows a cut instead.
            side.resets = self._raw and not side.lost and side.transport.can_write_eof()
            if side.resets:
                sockets.reset_on_close(side.transport)
            early, side.early = side.early, b""
            if not side.far.transport.is_closing():
                side.forward(early)
            side.pace()
        for side in self._sides:
            if side.lost and side.tunnel is not None:
                self.side_lost(side)
            elif side.ended and not self._closing:
                self.side_ended(side)

    def sweep(self, now: float) -> None:
        if self.target is not None and self._sides[1].heard:
            self.target.heard, self.target.spoke = now, max(self.target.spoke, self._swept)
        self._swept = now
        for side in self._sides:
            if side.heard and not self._closing:
                side.heard, self.deadline = False, now + self._patience()
        if self.deadline <= now:
            self.abort("idle")
        elif self.backend is not None and self.backend.spec.evicted:
            self._ended("balancer", "evicted")
            self._cut_short()
        elif self.session and now >= self.session.refresh_at and self.pool and self.backend:
            self.pool.keep_alive(self.session, self.backend, now)

    def _patience(self) -> float:
        """How long the tunnel may be idle. After a half-close, a raw client may be waiting for a
        slow answer. Any other client has probably gone, so `timeouts.idle` applies."""
        near, far = self._sides
        is_leaving = (near.ended or far.ended) and not self._raw
        return min(self._tunnels.idle_timeout, self.timeout) if is_leaving else self.timeout

    def retime(self, timeout: float) -> None:
        if not self._closing:
            quiet_since, self.timeout = self.deadline - self._patience(), timeout
            self.deadline = quiet_since + self._patience()

    # Ending.

    def _name(self, side: Side) -> str:
        return "client" if side is self._sides[0] else "backend"

    def _ended(self, by: str, reason: str) -> None:
        if self.record is not None:
            self.record.ended(by, reason)

    def side_ended(self, side: Side) -> None:
        self._ended(self._name(side), "closed")
        far = side.far
        if self._closing:
            if not self._cut:
                side.close()
        elif far.ended or not (side.transport.can_write_eof() and far.transport.can_write_eof()):
            self._finish()
        elif not far.transport.is_closing():
            far.transport.write_eof()

    def side_lost(self, side: Side) -> None:
        self._ended(self._name(side), "reset" if side.failed else "closed")
        if not self._closing:
            self._cut_short() if side.failed else self._finish()
        if side.far.lost:
            for each in self._sides:
                each.tunnel = None
                del each.far  # so that no cycle is left for the collector
            self._tunnels.remove(self)

    def _finish(self) -> None:
        """Close in good order, as all that either side will send has been passed on."""
        for side in self._stop_forwarding():
            side.close_after_its_end()

    def _cut_short(self) -> None:
        self._cut = True
        for side in self._stop_forwarding():
            side.reset_once_sent() if self._raw else side.close()

    def give_up(self) -> bool:
        """End the tunnel because its backend is frozen. Return False if the tunnel stays for now,
        as the client has more to read."""
        near, far = self._sides
        if near.behind:
            return False
        self._ended("balancer", "frozen")
        self._cut_short()
        sockets.reset_on_close(far.transport)  # the backend would never take what is still unsent
        far.transport.abort()
        return True

    def abort(self, reason: str) -> None:
        self._ended("balancer", reason)
        self._cut = True
        for side in self._stop_forwarding():
            sockets.reset_on_close(side.transport, self._raw)
            side.transport.abort()

    def _stop_forwarding(self) -> list[Side]:
        """Returns the sides that are still open."""
        if not self._closing:
            self._closing = True
            self.deadline = monotonic() + (
                1 if self._tunnels.stopping else self._tunnels.idle_timeout
            )
            if self.backend is not None:
                self.backend.row.words[TUNNELS] -= 1
            if self.record is not None:
                self.record.write()
            self.pool = self.backend = self.target = self.session = self.record = None
            for side in self._sides:
                side.forward = _discard
        return [side for side in self._sides if not side.lost]


class Tunnels:
    """All of a worker's tunnels."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self.open: set[Tunnel] = set()
        self._unswept: list[Tunnel] = []  # the tunnels still to be checked in this round
        self.stopping = False

    def configure(self, setup: Setup) -> None:
        """Each open tunnel takes its route's new timeout, or keeps its own if the route has
        gone."""
        policies = setup.policies
        self.timeouts = {r.name: policies[r.policy].tunnel_timeout for r in reversed(setup.routes)}
        self.timeouts[RELAY] = max(each.tunnel_timeout for each in policies)
        self.idle_timeout = setup.idle_timeout
        self._shortest = min(setup.idle_timeout, *(each.tunnel_timeout for each in setup.policies))
        for tunnel in self.open:
            tunnel.retime(self.timeouts.get(tunnel.route, tunnel.timeout))

    def keep_alive(self, holds: Iterable[float]) -> None:
        """Sweep often enough for holds of these lengths."""
        self._within = min(SWEPT_WITHIN, self._shortest / 4, *(hold / 4 for hold in holds))

    def join(self, near: Side, far: Side, target: LiveBackend, route: str, raw: bool) -> Tunnel:
        self.open.add(tunnel := Tunnel(self, near, far, target, route, raw))
        self._admission.opened()
        return tunnel

    def remove(self, tunnel: Tunnel) -> None:
        self.open.remove(tunnel)
        if tunnel.claim is not None:
            tunnel.claim.release()
        self._admission.closed()

    def sweep(self, now: float, period: float) -> None:
        """Check this sweep's share of the tunnels, given that sweeps are `period` seconds apart."""
        unswept = self._unswept = self._unswept or list(self.open)
        turn = max(SWEPT_AT_LEAST, ceil(len(self.open) * period / self._within))
        for tunnel in unswept[-turn:]:
            if tunnel in self.open:
                tunnel.sweep(now)
        del unswept[-turn:]

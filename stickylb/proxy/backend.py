"""A backend as one worker knows it: its idle connections, how to dial it, and its counters."""

import asyncio
import ssl
from functools import partial
from typing import TYPE_CHECKING

from stickylb import dialling
from stickylb.address import parse
from stickylb.ipc import counters
from stickylb.proxy.connection import BackendConnection
from stickylb.routing.router import token
from stickylb.routing.view import BackendView

if TYPE_CHECKING:
    from stickylb.proxy.server import Proxy

MOST_IDLE = 256
IDLE_FOR = 15.0
# Servers close idle connections after two seconds or more. A request that cannot be sent twice
# must not race with that.
SURELY_OPEN_FOR = 1.0
# Were a relay used for ever, a peer that stops would have to cut it under a request.
RELAY_USED_FOR = 3.0
CONFIRMED = b"\x01"  # what a peer sends down a relay once it has reached the backend


class LiveBackend:
    def __init__(self, proxy: "Proxy", pool: str, standing: BackendView, series: int) -> None:
        self.proxy, self.pool, self.name = proxy, pool, standing.backend.name
        self.token = token(pool, self.name)
        self.series = series
        self.row = proxy.rows.take(series)
        self.standing = standing
        self.address = parse(standing.backend.address)
        self.ips: tuple[str, ...] = ()
        self.unreachable = self.retired = False
        self.epoch = 0  # a connection from an earlier epoch is not used again
        self._idle: list[BackendConnection] = []  # the most recently used last

    def update(self, standing: BackendView, ips: tuple[str, ...], unreachable: bool) -> None:
        old, new = self.standing.backend, standing.backend
        if (
            (old.address, old.ca, old.server_name) != (new.address, new.ca, new.server_name)
            or (ips, unreachable) != (self.ips, self.unreachable)
            or (standing.state == "down" != self.standing.state)
        ):
            self.address = parse(new.address)
            self.disconnect()
        self.standing, self.ips, self.unreachable = standing, ips, unreachable

    def take(self, now: float, replayable: bool) -> BackendConnection | None:
        idle = self._idle
        if idle and (replayable or now - idle[-1].idle_since < SURELY_OPEN_FOR):
            return idle.pop()
        return None

    def keep(self, connection: BackendConnection) -> None:
        if len(self._idle) < MOST_IDLE and connection.epoch == self.epoch and not self.retired:
            self._idle.append(connection)
        else:
            connection.close()

    def forget(self, connection: BackendConnection) -> None:
        if connection.idle_since and connection in self._idle:
            self._idle.remove(connection)

    def close_idle(self, since: float) -> None:
        while self._idle and self._idle[0].idle_since <= since:
            self._idle[0].close()

    def disconnect(self) -> None:
        """Close the idle connections, and the busy ones when they finish."""
        self.epoch += 1
        self.close_idle(float("inf"))

    def retire(self) -> None:
        self.disconnect()
        self.retired = True

    async def dial(self) -> BackendConnection:
        """A new connection, through a peer if only this balancer's own path is broken."""
        try:
            connection = await (self._dial_through_peer() if self.unreachable else self._dial())
        except OSError as error:
            if not dialling.is_our_fault(error):
                self.row.count_error("tls" if isinstance(error, ssl.SSLError) else "connect")
            raise
        if connection.transport.is_closing():
            raise ConnectionResetError("connection closed")
        connection.limit_unacknowledged(2 * self.proxy.timeouts.connect)
        return connection

    async def _dial(self) -> BackendConnection:
        factory = partial(BackendConnection, self)
        try:
            async with asyncio.timeout(self.proxy.timeouts.connect):
                return await dialling.connect(
                    factory, self.standing.backend, self.address, self.ips
                )
        except OSError as error:
            if dialling.is_our_fault(error):
                raise
            self.proxy.control.connection_failed(self.pool, self.name)
            hopeless = isinstance(error, ssl.SSLError) or self.standing.state == "down"
            if hopeless or not self.proxy.has_peers:
                raise
            try:
                return await self._dial_through_peer()
            except OSError:
                raise error from None

    async def _dial_through_peer(self) -> BackendConnection:
        async with asyncio.timeout(self.proxy.timeouts.connect):
            tunnel = await self.proxy.control.detour(self.pool, self.name)
            try:
                if await asyncio.get_running_loop().sock_recv(tunnel, 1) != CONFIRMED:
                    raise ConnectionError("the peer cannot reach it either")
            except BaseException:
                tunnel.close()
                raise
            factory, backend = partial(BackendConnection, self), self.standing.backend
            connection = await dialling.connect_over(factory, backend, self.address, tunnel)
        self.row.words[counters.DETOURS] += 1
        self.proxy.loop.call_later(RELAY_USED_FOR, self._use_no_more, connection)
        return connection

    def _use_no_more(self, connection: BackendConnection) -> None:
        connection.epoch = -1
        if connection in self._idle:
            connection.close()

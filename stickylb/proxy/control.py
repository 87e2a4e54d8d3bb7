"""What a worker tells and asks control, in batches where it can."""

import asyncio
import socket
from itertools import count
from time import monotonic

from stickylb.ipc.channel import Channel
from stickylb.ipc.messages import Detour, Failed, Visits

VISITS_WITHIN = 0.01
FAILURES_APART = 0.05  # between reports of one backend
MOST_DETOURS = 256  # that are being set up


class ControlLink:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._visits: dict[str, dict[int, tuple[int, int, bool]]] = {}
        self._failed: set[tuple[str, str]] = set()
        self._failed_since = 0.0
        self._tickets = count()
        self._detours: dict[int, asyncio.Future[socket.socket]] = {}

    def visit(self, pool: str, session: int, token: int, tunnel: bool) -> None:
        if not self._visits:
            self._loop.call_later(VISITS_WITHIN, self.flush)
        visits = self._visits.setdefault(pool, {})
        if tunnel or session not in visits:
            visits[session] = session, token, tunnel

    def flush(self) -> None:
        pools, self._visits = self._visits, {}
        for pool, visits in pools.items():
            self._channel.send(Visits(pool, list(visits.values())))

    def connection_failed(self, pool: str, backend: str) -> None:
        if monotonic() - self._failed_since > FAILURES_APART:
            self._failed, self._failed_since = set(), monotonic()
        if (pool, backend) not in self._failed:
            self._failed.add((pool, backend))
            self._channel.send(Failed(pool, backend))

    async def detour(self, pool: str, backend: str) -> socket.socket:
        """A socket to a peer that has been asked to join it to the backend."""
        ticket = next(self._tickets)
        if len(self._detours) >= MOST_DETOURS or not self._channel.send(
            Detour(ticket, pool, backend)
        ):
            raise ConnectionError("too many connections are waiting for a peer")
        self._detours[ticket] = self._loop.create_future()
        try:
            return await self._detours[ticket]
        finally:
            del self._detours[ticket]

    def detoured(self, ticket: int, tunnel: socket.socket | None) -> None:
        answer = self._detours.get(ticket)
        if answer is None or answer.done():
            if tunnel is not None:
                tunnel.close()
        elif tunnel is None:
            answer.set_exception(ConnectionError("no peer can reach it"))
        else:
            answer.set_result(tunnel)

"""Giving up on the requests and tunnels of a backend that is frozen.

Control knows only that the backend's probes time out, which also happens when it is merely busy. So
a worker adds what it alone can see: while any of its connections hears from the backend, all of
them stay.
"""

from collections.abc import Iterable

from stickylb import logs
from stickylb.proxy.backend import LiveBackend
from stickylb.proxy.control import STALL
from stickylb.proxy.http.client import Clients
from stickylb.proxy.tunnel import Tunnels


class Freezes:
    def __init__(self, clients: Clients, tunnels: Tunnels) -> None:
        self._clients, self._tunnels = clients, tunnels
        self._suspects: list[LiveBackend] = []
        self._swept = 0.0
        self._complaints = logs.Throttle(10)

    def watch(self, backends: Iterable[LiveBackend]) -> None:
        self._suspects = [each for each in backends if each.spec.frozen_after is not None]

    def sweep(self, now: float) -> None:
        # After a stall of our own, what the backend has sent meanwhile is still unread.
        stalled, self._swept = now - self._swept > STALL, now
        frozen = {backend for backend in self._suspects if backend.is_frozen(now)}
        if stalled or not frozen:
            return
        tunnels = [tunnel for tunnel in self._tunnels.open if tunnel.target in frozen]
        for tunnel in tunnels:
            tunnel.sweep(now)  # so that its backend is credited with what it has just sent
        for tunnel in tunnels:
            if (backend := tunnel.target) and backend.is_frozen(now) and tunnel.give_up():
                message = "closing the tunnels of a frozen backend"
                self._complaints.log("warning", message, pool=backend.pool, backend=backend.name)
        for client in list(self._clients.open):
            if client.serving is not None:
                client.serving.leave_if_frozen(now)

"""A request whose client has hung up, at a backend that has max_requests."""

import asyncio
from collections.abc import Callable

from stickylb.proxy import sockets
from stickylb.proxy.http.backend import BackendConnection


class Orphan(asyncio.Protocol):
    """Keeps the request's slot until the backend answers or closes, because many servers go on
    working on such a request.

    We close our sending side to tell the backend. One that can cancel a request then closes at
    once.
    """

    def __init__(
        self, connection: BackendConnection, wait: float, ended: Callable[[], None]
    ) -> None:
        self._transport, self._ended, connection.asking = connection.transport, ended, None
        self._timer = asyncio.get_running_loop().call_later(wait, self._end)
        self._transport.set_protocol(self)
        if self._transport.can_write_eof():
            self._transport.write_eof()
        else:
            # TLS cannot half-close, but it sends close_notify and waits for the backend's.
            self._transport.close()

    def _end(self) -> None:
        sockets.abort(self._transport)

    def data_received(self, data: bytes) -> None:
        self._end()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._ended()

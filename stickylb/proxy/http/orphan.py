"""A request whose client has hung up, at a backend that has max_requests."""

import asyncio
from collections.abc import Callable

from stickylb.proxy import sockets
from stickylb.proxy.http.backend import BackendConnection


class Orphan(asyncio.Protocol):
    """Many servers go on with such a request, so it keeps its slot until they answer or close.

    They are told by the end of our side, and those that can cancel a request then close at once.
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
            self._transport.close()  # TLS sends its goodbye, and awaits the other side's

    def _end(self) -> None:
        sockets.abort(self._transport)

    def data_received(self, data: bytes) -> None:
        self._end()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._ended()

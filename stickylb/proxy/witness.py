"""Reporting an unanswered request as evidence against its backend."""

from time import monotonic

import mmh3

from stickylb.ipc.messages import Failure
from stickylb.proxy.backend import LiveBackend
from stickylb.proxy.http.backend import BackendConnection
from stickylb.proxy.queued import Queued

LONG_WAIT = 5.0  # a client that hangs up after this long with no answer casts doubt on the backend


class Witness(Queued):
    """A subclass sets `_sent` whenever it sends the request."""

    __slots__ = ("_sent",)
    _sent: float

    def _note_failure(self, backend: LiveBackend, sent: float, proven: bool) -> None:
        """Report a failure as evidence against a backend. It is no evidence if the request has
        already failed elsewhere, or went through a relay, as the request or the relay may be at
        fault."""
        if proven:
            self.pool.queue.served(backend, True, monotonic())
        if self._order is None and not backend.spec.relayed:
            session, client = self.session, self._client.clients.limits.client_of(self._address)
            key = session.key % 2**30 if session and session.pinned else 0
            backend.note_failure(Failure(key << 32 | mmh3.hash(client, 0, False), sent, proven))

    def _client_gave_up(
        self, connection: BackendConnection, silent_since: float, timeout: float, now: float
    ) -> None:
        """Handle a hang-up that comes when the backend has the whole request, but has yet to say
        anything."""
        backend = self.backend
        assert backend is not None
        if now - silent_since >= LONG_WAIT:
            self._note_failure(backend, self._sent, proven=False)
        if backend.slots is None or connection.transport.is_closing():
            connection.close()
        else:
            self._leave_slot_to(connection, backend, silent_since + timeout - now)

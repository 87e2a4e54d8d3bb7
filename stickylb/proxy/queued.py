"""The step between choosing a backend and dialling it: a request may have to wait for a slot.

The request is refused instead if waiting requests would take the connections that other backends
need.
"""

from abc import abstractmethod
from functools import partial

from stickylb.ipc.counters import IN_FLIGHT
from stickylb.proxy.backend import LiveBackend
from stickylb.proxy.dispatch import Dispatch
from stickylb.proxy.http.backend import BackendConnection
from stickylb.proxy.http.client import ClientConnection
from stickylb.proxy.http.orphan import Orphan
from stickylb.proxy.queueing import Ticket
from stickylb.proxy.refusal import Overload

# Seconds between checks for a hang-up, which may be hidden behind a body that we are not reading.
_LOOKS_APART = 0.5


class Queued(Dispatch):
    """A subclass must set `_client`, and set the other attributes to zero or False."""

    __slots__ = ("_client", "_has_slot", "is_queued", "waited")
    _client: ClientConnection
    _has_slot: bool  # the request counts in its backend's `working_on`
    is_queued: bool
    waited: float

    @abstractmethod
    def _size(self) -> int:
        """The memory that the request takes, in bytes."""

    def _try(self, backend: LiveBackend, now: float) -> None:
        if self._client.clients.admission.crowded and self._is_backlog(backend):
            return self.fail(Overload("backend_backlog"))
        if (slots := backend.slots) is not None and not self.pool.queue.takes_at_once(
            backend, slots
        ):
            return self._wait(backend, now)
        # This repeats Dispatch._try, to save a call on every request.
        self.backend, self._has_slot = backend, True
        backend.working_on += 1
        backend.row.words[IN_FLIGHT] += 1
        return None if self._reuse(backend, now) else self._spawn(self._dial(backend))

    def _is_backlog(self, backend: LiveBackend) -> bool:
        pool, clients = self.pool, self._client.clients
        if self.waited or (clients.pools == 1 and len(pool.backends) == 1):
            return False
        at_backend = backend.working_on + pool.queue.waiting_for(backend)
        if self._is_free():
            at_backend += pool.queue.waiting_for(None)
        in_pool = len(pool.queue.tickets) + sum(b.working_on for b in pool.backends.values())
        return clients.admission.is_backlog(at_backend, in_pool if clients.pools > 1 else 0)

    def _is_free(self) -> bool:
        """Whether the request may go to any backend. A client with a login that belongs to a
        connection must stay with that connection."""
        unbound = self.session is not None and self.session.unbound
        return unbound and self.pool.spec.placement != "ip" and self._client.private is None

    def _wait(self, backend: LiveBackend, now: float) -> None:
        pool, queue = self.pool, self.pool.queue
        since = now - self.waited
        client = self._client.clients.limits.client_of(self._address)
        self._client.deadline = min(since + queue.timeout, now + _LOOKS_APART)
        # After a failover, the request waits only for the next backend on its preference list, so
        # that it cannot return to the one that failed.
        if self._order is None and self._is_free() and queue.serves_any(backend):
            in_order = map(
                pool.backends.__getitem__, pool.tiers.order(self._position, backend.name)
            )
            choices = filter(queue.serves_any, in_order)
            queue.enter(self, Ticket(None, client, since, self._size()), choices, now)
        else:
            queue.enter(self, Ticket(backend, client, since, self._size()), [backend], now)

    def _wait_expired(self, now: float) -> None:
        queue = self.pool.queue
        timeout = queue.tickets[self].since + queue.timeout
        if now >= timeout:
            self.fail(queue.refusal("queue_timeout"))
        elif self._client.has_hung_up():
            self._client.abort()
        else:
            self._client.deadline = min(timeout, now + _LOOKS_APART)

    # Calls from the queue.

    def admit(self, backend: LiveBackend, now: float) -> None:
        if self._client.has_hung_up():
            backend.publish_slots()
            return self._client.abort()
        if self.session is not None:
            self.session.move_placement(backend.row)
        self._has_slot = True
        backend.working_on += 1
        return Dispatch._try(self, backend, now)

    def reconsider(self, awaited: LiveBackend | None, now: float) -> None:
        if self._still_belongs_at(awaited, now):
            return
        self.pool.queue.leave(self, now)
        if self.session is not None:
            self.session.end_placement()
        self._order = self.session = None
        self._place(now)

    def _still_belongs_at(self, awaited: LiveBackend | None, now: float) -> bool:
        pool = self.pool
        if awaited is None:
            return bool(pool.backends)
        if pool.backends.get(awaited.name) is not awaited:
            return False
        if self._order is not None:
            # The request has failed over, so placing it again would pick the backend that failed.
            return awaited.spec.keeps_sessions
        if self.session is not None and self.session.unbound:
            return awaited.name in pool.tiers.first_tier(self._position)
        _, name, session = pool.place(self.request, self._address, self._https, now)
        if session is not None:
            session.end_placement()
        return name == awaited.name

    # Ending.

    def _free_slot(self, backend: LiveBackend) -> None:
        self._has_slot = False
        self.pool.queue.free_slot(backend)

    def _leave_slot_to(
        self, connection: BackendConnection, backend: LiveBackend, wait: float
    ) -> None:
        self._has_slot = False
        Orphan(connection, wait, partial(self.pool.queue.free_slot, backend))

    def _release(self) -> None:
        if (backend := self.backend) is not None:
            self.backend = None
            backend.row.words[IN_FLIGHT] -= 1
            if backend.slots is None:
                backend.working_on -= self._has_slot
            elif self._has_slot:
                self.pool.queue.free_slot(backend)
            self._has_slot = False

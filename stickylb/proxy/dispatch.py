"""Getting a request or a TCP connection to a backend: choosing one, dialling it, and failing over.

    dispatch -> _place -> _try -> (_reuse, or _dial -> _connect) ... -> _release

Only dialling awaits, so a request that reuses a connection costs no task, future or timer.

Placing a request is delayed when the peers may know something that we do not: after this process
has stalled, when the request's key is unknown, or when its hold or cookie names no backend that
keeps sessions.
"""

import asyncio
import ssl
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Coroutine, Iterator
from itertools import islice
from time import monotonic
from typing import TypeVar

from stickylb import dialling, shortages
from stickylb.http1.request import Request
from stickylb.ipc.counters import FAILOVERS, IN_FLIGHT
from stickylb.proxy import access_log
from stickylb.proxy.backend import LiveBackend
from stickylb.proxy.control import CATCH_UP, ControlLink
from stickylb.proxy.dialler import Dialler
from stickylb.proxy.pool import LivePool
from stickylb.proxy.refusal import Overload, Refusal
from stickylb.proxy.sticky.session import Session
from stickylb.routing.clients import format_ip

_T = TypeVar("_T")
# The most backends that one request dials. It also stops once its dials have taken three connect
# timeouts.
MOST_DIALLED = 32
UNREACHABLE = "no backend could be reached"


class Dispatch(ABC):
    """A subclass sets `pool` and the client's `_address` and `_https`, and calls `dispatch`."""

    # Without slots, an object with this many attributes gets a dictionary, at 7% of a request.
    __slots__ = (
        "_address", "_connecting", "_control", "_dial_began", "_dialled", "_dialler", "_given_up",
        "_has_caught_up", "_https", "_order", "_position", "_retries", "_started", "_task",
        "backend", "pool", "request", "session",
    )  # fmt: skip
    pool: LivePool
    _address: bytes
    _https: bool

    def __init__(self, control: ControlLink, dialler: Dialler, request: Request | None) -> None:
        self._control, self._dialler, self.request = control, dialler, request
        self._started = monotonic()
        self.backend: LiveBackend | None = None  # the backend that counts this request as in flight
        self.session: Session | None = None
        self._task: asyncio.Task[None] | None = None
        self._order: Iterator[str] | None = None
        self._dialled = self._retries = 0
        # The seconds that finished dials have taken, and when the current dial began.
        self._connecting = self._dial_began = 0.0
        self._has_caught_up = self._given_up = False

    # The steps that HTTP and TCP each implement in their own way.

    @abstractmethod
    async def _connect(self, backend: LiveBackend) -> None:
        """Dial, and begin to use the connection. An OSError must mean that nothing was sent."""

    @abstractmethod
    def fail(self, refusal: Refusal) -> None:
        """Tell the client, and call `_give_up`."""

    def _reuse(self, backend: LiveBackend, now: float) -> bool:
        """Use a connection that is already open, if there is one."""
        return False

    def _choose_again(self, backend: LiveBackend) -> LiveBackend:
        """Let a subclass replace `backend`, which was chosen for a request that could go
        anywhere."""
        return backend

    def _note_failure(self, backend: LiveBackend, sent: float, proven: bool) -> None:  # noqa: B027
        """The backend gave no answer, which may be evidence against it."""

    # Choosing.

    def dispatch(self) -> None:
        if self._started > self._control.fresh_until and self.pool.spec.pins:
            self._spawn(self._place_after_stall())
        else:
            self._place(self._started)

    async def _place_after_stall(self) -> None:
        await asyncio.sleep(CATCH_UP)
        self._task = None
        self._place(monotonic())

    def _place_after_catching_up(self, _: bool) -> None:
        if not self._given_up:
            self._place(monotonic())

    def _place(self, now: float) -> None:
        pool = self.pool
        self._position, name, session = pool.place(self.request, self._address, self._https, now)
        backend = pool.backends.get(name)
        if session is not None:
            if session.in_doubt and not self._has_caught_up:
                self._has_caught_up = True
                if self._control.catching_up.join(self._place_after_catching_up):
                    return None
            if session.unknown and session.pinned is None:
                pool.count_unknown(self._position, now)
            self.session = session
            if session.unbound and backend is not None:
                backend = self._choose_again(backend)
        if backend is None:
            return self.fail(Overload("no_backend"))
        return self._try(backend, now)

    # Dialling.

    def _try(self, backend: LiveBackend, now: float) -> None:
        self.backend = backend
        backend.row.words[IN_FLIGHT] += 1
        if not self._reuse(backend, now):
            self._spawn(self._dial(backend))

    def _spawn(self, step: Coroutine[None, None, None]) -> None:
        self._task = asyncio.get_running_loop().create_task(step)

    async def _dial(self, backend: LiveBackend) -> None:
        began = monotonic()
        try:
            await self._connect(backend)
        except (OSError, MemoryError) as error:
            self._task = None
            if shortages.note(error):
                self._dialler.shed(error)
                self._release()
                return self.fail(Overload("shortage"))
            assert isinstance(error, OSError)
            kind = "tls" if isinstance(error, ssl.SSLError) else "connect"
            reason = dialling.describe(error)
            self._dialler.blame(backend, kind, "cannot connect to a backend", reason)
            self._note_failure(backend, began, proven=True)
            self._dialled += 1
            # The first failure always allows a second backend, because one silent backend can use
            # up all the time by itself.
            in_time = self._dialled == 1 or self._connecting < 3 * self.pool.spec.connect_timeout
            if not (self._dialled < MOST_DIALLED and in_time and self._fail_over()):
                self._unreachable()
        return None

    async def _timed(self, dial: Awaitable[_T]) -> _T:
        self._dial_began = monotonic()
        try:
            return await dial
        finally:
            self._connecting += monotonic() - self._dial_began
            self._dial_began = 0.0

    def _unreachable(self) -> None:
        self._release()  # no backend received the request, so it is counted against none
        self.fail(Refusal(502, UNREACHABLE))

    def _fail_over(self) -> bool:
        """Go on to the next backend on the preference list, if there is one."""
        pool, failed = self.pool, self.backend
        assert failed is not None
        order = self._order or islice(pool.tiers.order(self._position, failed.name), 1, None)
        backend = next(filter(None, map(pool.backends.get, order)), None)
        if backend is None:
            return False
        self._order, session = order, self.session
        if failed.spec.relayed and session is not None and session.pinned is not None:
            self.session = session.unpinnable(failed.name)
        if session is not None:
            session.move_placement(backend.row)
        failed.row.words[FAILOVERS] += 1
        self._retries += 1
        self._release()
        self._try(backend, monotonic())
        return True

    def _age(self) -> float:
        return monotonic() - self._started

    # Ending.

    def _trace(self, pool: LivePool | None, now: float) -> access_log.Fields:
        """The log's fields for the client, and for how the backend was chosen."""
        backend, chosen_by = self.backend, ""
        if backend and self._order is not None:
            chosen_by = "failover"
        elif backend and pool:
            chosen_by = access_log.chosen_by(pool, self._position, self.session, backend.name)
        key = pool.key_text(self.request, self._address, self.session) if pool else ""
        return {
            "client": format_ip(self._address),
            "pool": pool.name if pool else "",
            "backend": backend.name if backend else "",
            "chosen_by": chosen_by,
            "retries": self._retries,
            "session": access_log.digest(key),
            "connect_seconds": round(self._connecting + now - (self._dial_began or now), 4),
        }

    def _release(self) -> None:
        """Stop counting the request as in flight at its backend."""
        if self.backend is not None:
            self.backend.row.words[IN_FLIGHT] -= 1
            self.backend = None

    def _give_up(self) -> None:
        self._given_up = True
        if self._task is not None:
            self._task.cancel()
            self._task = None
        if self.session is not None:
            self.session.end_placement()

"""A pool's queue: where requests wait for a slot at a backend that has max_requests.

Each such backend has a line, for the requests that must go there. The pool has one more line, for
those that could go anywhere. A free slot goes to whichever request, in either line and in any
worker, has waited longest for its turn. If that request is in another worker, this worker wakes
that one.
"""

import asyncio
import os
from collections.abc import Iterable
from time import monotonic
from typing import NamedTuple, Protocol

from stickylb.ipc.counters import IN_POOL, QUEUED, RESTS_UNTIL, ROSTER, SLOTS, TURN, Rows
from stickylb.ipc.sharing import Other, QueueRow, fence
from stickylb.ipc.snapshot import Pool
from stickylb.proxy.backend import LiveBackend
from stickylb.proxy.line import Line
from stickylb.proxy.refusal import Overload, Refusal

# The most bytes of heads and bodies in one worker's part of one pool's queue.
MOST_BYTES = 128 << 20
_FIRST_REST, _LONGEST_REST = 0.2, 5.0


class Waiter(Protocol):
    # The queue sets these.
    is_queued: bool
    waited: float  # the total seconds spent in the lines that it has left

    def admit(self, backend: LiveBackend, now: float) -> None:
        """The waiter has been given a slot. Before this returns, it must either count in the
        backend's `working_on`, or give the slot up."""

    def reconsider(self, awaited: LiveBackend | None, now: float) -> None:
        """The pool has changed, so the waiter may now belong at another backend."""

    def fail(self, refusal: Refusal) -> None: ...


class Ticket(NamedTuple):
    backend: LiveBackend | None  # None if any backend will do
    client: bytes
    since: float
    size: int  # in bytes


class Queue:
    def __init__(self, rows: Rows, series: int) -> None:
        self._rows, self._shared = rows, QueueRow(rows, series)
        self._control = rows.control
        self.tickets: dict[Waiter, Ticket] = {}
        # Only the lines that are not empty.
        self._lines: dict[LiveBackend | None, Line[Waiter]] = {}
        self._for_any: dict[LiveBackend, None] = {}  # the backends that serve the pool's own line
        # The backends with a freed slot, which is filled on the event loop's next turn.
        self._freed: dict[LiveBackend, None] = {}
        self._bytes = 0
        self._last_wait = 0.0

    # Snapshots.

    def configure(
        self, spec: Pool, backends: Iterable[LiveBackend], for_any: Iterable[LiveBackend]
    ) -> None:
        self._size, self.timeout = spec.queue_size, spec.queue_timeout
        self._for_any = dict.fromkeys(for_any)
        for backend in backends:
            if backend.spec.max_requests is None:
                self.forget(backend)
            elif backend.slots is None:
                backend.slots = QueueRow(self._rows, backend.spec.series)
                backend.publish_slots()

    def forget(self, backend: LiveBackend) -> None:
        """Stop limiting a backend's requests. Those that wait for it proceed at the next
        `review`."""
        if backend.slots is not None:
            backend.slots.give_back()
            backend.slots = None

    def review(self, now: float) -> None:
        for waiter, ticket in list(self.tickets.items()):
            if waiter.is_queued:
                waiter.reconsider(ticket.backend, now)
        self.look()

    def retire(self, now: float) -> None:
        self._for_any = {}
        self.review(now)
        self._shared.give_back()

    # Coming and going.

    def takes_at_once(self, backend: LiveBackend, slots: QueueRow) -> bool:
        """Take a slot, if one is free and nobody waits in the pool.

        Every request to a backend with max_requests comes here, so the checks are written inline,
        and a lone worker makes no further call.
        """
        if self.tickets:
            return False
        taken = slots.words[SLOTS] = backend.working_on + 1
        if slots.known:
            fence()
        if slots.roster != self._control[ROSTER]:
            fence()
            slots.others()
            self._shared.others()
        for other in slots.known:
            taken += other.words[SLOTS]
        for other in self._shared.known:
            if other.words[IN_POOL]:
                break
        else:
            if taken <= (backend.spec.max_requests or 0):
                return True
        backend.publish_slots()
        return False

    def enter(
        self, waiter: Waiter, ticket: Ticket, choices: Iterable[LiveBackend], now: float
    ) -> None:
        """Queue a request. Before this returns, it may be admitted to one of its `choices`, or
        refused."""
        if (line := self._lines.get(ticket.backend)) is None:
            line = self._lines[ticket.backend] = Line()
        line.add(ticket.client, waiter, now)
        self.tickets[waiter], waiter.is_queued = ticket, True
        self._bytes += ticket.size
        self._publish(ticket.backend)
        fence()
        if len(line) > 1:
            # The requests ahead of this one found every slot taken, so only slots that were just
            # freed can be available.
            choices = list(self._freed)
        for backend in choices:
            self._fill_slots(backend, now)
            if not waiter.is_queued:
                return
        self._shed(now)

    def grow(self, waiter: Waiter, size: int) -> None:
        """Count `size` more bytes of a waiting request's body."""
        ticket = self.tickets[waiter]
        self.tickets[waiter] = ticket._replace(size=ticket.size + size)
        self._bytes += size
        self._shed(monotonic())

    def leave(self, waiter: Waiter, now: float) -> None:
        ticket = self.tickets.pop(waiter)
        waiter.is_queued, waiter.waited = False, now - ticket.since
        line = self._lines[ticket.backend]
        line.remove(ticket.client, waiter)
        if not line:
            del self._lines[ticket.backend]
        self._bytes -= ticket.size
        self._publish(ticket.backend)

    def end_wait(self, waiter: Waiter, now: float) -> None:
        """Leave, and count the wait if there was one."""
        self.leave(waiter, now)
        if waiter.waited:
            self._shared.row.count_wait(waiter.waited)

    def refusal(self, cause: str) -> Overload:
        return Overload(cause, self._last_wait)

    def waiting_for(self, backend: LiveBackend | None) -> int:
        return len(self._lines.get(backend, ()))

    def serves_any(self, backend: LiveBackend) -> bool:
        return backend in self._for_any

    def _publish(self, backend: LiveBackend | None) -> None:
        self._shared.words[IN_POOL] = len(self.tickets)
        line = self._lines.get(backend)
        if shared := self._shared if backend is None else backend.slots:
            shared.words[QUEUED] = len(line or ())
            shared.words[TURN] = int(line.turn * 1e6) if line else 0

    # Handing out slots.

    def free_slot(self, backend: LiveBackend) -> None:
        """Free a slot. It is filled on the event loop's next turn, because the request that had it
        is still ending."""
        backend.working_on -= 1
        if (slots := backend.slots) is None:
            return
        slots.words[SLOTS] = backend.working_on
        if not self.tickets:
            # A worker that we do not know of yet will find the slot at its own next sweep.
            for other in self._shared.known:
                if other.words[IN_POOL]:
                    break
            else:
                return
        if not self._freed:
            asyncio.get_running_loop().call_soon(self._fill_freed)
        self._freed[backend] = None

    def _fill_freed(self) -> None:
        freed, self._freed, now = self._freed, {}, monotonic()
        for backend in freed:
            self._fill_slots(backend, now)

    def look(self) -> None:
        """Fill any free slots, and refuse any excess requests. This catches up with what other
        workers have freed or taken, and with the slots of workers that have died."""
        if not self.tickets:
            return
        now = monotonic()
        for backend in [
            *filter(None, self._lines),
            *(self._for_any if None in self._lines else ()),
        ]:
            self._fill_slots(backend, now)
        self._shed(now)

    def _fill_slots(self, backend: LiveBackend, now: float) -> None:
        takes_any = backend in self._for_any and not self._must_rest(backend, now)
        keys = (backend, None) if takes_any else (backend,)
        while self._has_free_slot(backend):
            lines = [self._lines[key] for key in keys if key in self._lines]
            line = min(lines, key=lambda each: each.turn, default=None)
            if other := self._ahead_of(line, backend, takes_any, now):
                return other.wake()
            if line is None:
                break
            if self._take_slot(backend):
                waiter = line.take_turn(now)
                self.end_wait(waiter, now)
                self._last_wait = waiter.waited or self._last_wait
                waiter.admit(backend, now)
        return None

    def _ahead_of(
        self, line: Line[Waiter] | None, backend: LiveBackend, takes_any: bool, now: float
    ) -> Other | None:
        """The other worker whose turn it is at a backend. None if it is this worker's turn, or
        nobody waits."""
        if backend.slots is None:
            return None
        rivals = [*backend.slots.others(), *(self._shared.others() if takes_any else ())]
        first, ahead = (int(line.turn * 1e6) if line else float("inf"), os.getpid()), None
        for other in rivals:
            turn = other.words[TURN], other.pid
            if turn[0] and turn < first and other.is_running(now):
                first, ahead = turn, other
        return ahead

    def _has_free_slot(self, backend: LiveBackend) -> bool:
        if backend.slots is None:
            return True
        taken = backend.working_on + sum(other.words[SLOTS] for other in backend.slots.others())
        return taken < (backend.spec.max_requests or 0)

    def _take_slot(self, backend: LiveBackend) -> bool:
        if (slots := backend.slots) is None:
            return True
        taken = slots.words[SLOTS] = backend.working_on + 1
        fence()
        for other in slots.others():
            taken += other.words[SLOTS]
        if taken <= (backend.spec.max_requests or 0):
            return True
        backend.publish_slots()
        return False

    # A backend that fails quickly frees its slots first, and so would take the pool's whole line.
    # After two faults in a row, it takes none of that line for a time, which doubles with each
    # fault.

    def served(self, backend: LiveBackend, is_fault: bool, now: float) -> None:
        if backend.slots is not None:
            faults = backend.faults_in_a_row = backend.faults_in_a_row + 1 if is_fault else 0
            rest = min(_FIRST_REST * 2 ** min(faults - 2, 8), _LONGEST_REST)
            backend.slots.words[RESTS_UNTIL] = int((now + rest) * 1e6) if faults > 1 else 0

    def _must_rest(self, backend: LiveBackend, now: float) -> bool:
        def is_resting(each: LiveBackend) -> bool:
            rows: list[QueueRow | Other] = [each.slots, *each.slots.others()] if each.slots else []
            return any(row.words[RESTS_UNTIL] > now * 1e6 for row in rows)

        return is_resting(backend) and not all(map(is_resting, self._for_any))

    # Refusing.

    def refuse_all(self) -> None:
        """Refuse every waiting request, as the worker is about to stop. None has been sent, so
        their clients may try again."""
        for waiter in list(self.tickets):
            waiter.fail(self.refusal("queue_timeout"))

    def _shed(self, now: float) -> None:
        """Refuse requests until the queue is within its limits.

        The worker with the most waiting requests refuses one. It picks its longest line, and there
        the client with the most requests. So neither one client nor one backend can keep the others
        out of the queue.
        """
        while own := len(self.tickets):
            if own <= self._size and self._bytes <= MOST_BYTES:
                running = (each for each in self._shared.others() if each.is_running(now))
                counts = [(each.words[IN_POOL], each.pid, each) for each in running]
                if own + sum(each[0] for each in counts) <= self._size:
                    break
                count, pid, fullest = max(counts, key=lambda each: each[:2])
                if (count, pid) > (own, os.getpid()):
                    return fullest.wake()
            waiter = max(self._lines.values(), key=len).last_of_the_greediest()
            self.leave(waiter, now)
            waiter.fail(self.refusal("queue_full"))
        return None

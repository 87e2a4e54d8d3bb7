"""Requests that wait while control makes a round trip to the peers. Every wait is bounded."""

import asyncio
from collections.abc import Callable, Iterator
from time import monotonic

Waiter = Callable[[bool], None]  # called with whether every peer took part
MOST_WAITING = 2048
_GATHER_FOR = 0.002
# Extra seconds to allow after a restart, when control has a backlog of visits, and workers to
# start.
_BUSY_AFTER_RESTART = 2.0


class Waits:
    """All the waits that begin in one turn of the event loop share one ticket. While an earlier
    ticket is unanswered, they gather for a little longer, as a ticket costs control far more than a
    hold does."""

    def __init__(self, bound: float, tickets: Iterator[int], ask: Callable[[int], bool]) -> None:
        """`ask` sends control a ticket, and says whether it could."""
        self._bound, self._tickets, self._ask = bound, tickets, ask
        self._loop = asyncio.get_running_loop()
        self._gathering: list[Waiter] | None = None
        self._asked: dict[int, tuple[list[Waiter], asyncio.TimerHandle]] = {}
        self._waiting = 0
        # An overdue ticket. No request waits again until control has answered it.
        self._overdue: int | None = None
        # The latest ticket. Its answer also clears `_overdue`, in case control has lost that
        # ticket.
        self._latest: int | None = None
        # No answer is overdue before this time, because control is restarting.
        self.patient_until = 0.0

    def join(self, waiter: Waiter) -> bool:
        """Wait for the next round trip. Return False if control is overloaded, and the caller must
        go on without waiting."""
        if self._gathering is None:
            self._gathering = []
            self._loop.call_later(_GATHER_FOR if self._asked else 0, self._send)
        if self._overdue is not None or self._waiting >= MOST_WAITING:
            return False
        self._gathering.append(waiter)
        self._waiting += 1
        return True

    def _send(self) -> None:
        waiters, self._gathering, ticket = self._gathering or [], None, next(self._tickets)
        self._latest = ticket
        if not self._ask(ticket):
            self._release(waiters, False)
        elif waiters:
            self._asked[ticket] = waiters, self._loop.call_later(self._bound, self._expire, ticket)

    def _expire(self, ticket: int) -> None:
        waiters, left = self._asked.pop(ticket)[0], self.patient_until - monotonic()
        if left > 0:
            self._asked[ticket] = waiters, self._loop.call_later(left, self._expire, ticket)
        else:
            self._overdue = ticket
            self._release(waiters, False)

    def ask_again(self) -> None:
        """Send the unanswered tickets again, as control has restarted."""
        self.patient_until, self._overdue = monotonic() + _BUSY_AFTER_RESTART, None
        for ticket, (waiters, timer) in self._asked.items():
            timer.cancel()
            self._ask(ticket)
            self._asked[ticket] = waiters, self._loop.call_later(self._bound, self._expire, ticket)

    def answered(self, ticket: int, by_all: bool) -> None:
        if ticket in (self._overdue, self._latest):
            self._overdue = None
        if asked := self._asked.pop(ticket, None):
            asked[1].cancel()
            self._release(asked[0], by_all)

    def _release(self, waiters: list[Waiter], by_all: bool) -> None:
        self._waiting -= len(waiters)
        for waiter in waiters:
            self._loop.call_soon(waiter, by_all)

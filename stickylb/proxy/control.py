"""A worker's reports and questions to control, batched where possible, and whether the worker's own
state may be stale."""

import asyncio
import socket
from collections.abc import Iterable
from functools import partial
from itertools import count
from time import monotonic

from stickylb import shortages
from stickylb.holds.clock import HoldClock
from stickylb.holds.visits import Seen
from stickylb.ipc.channel import Channel
from stickylb.ipc.messages import (
    Activity,
    CatchUp,
    Confirm,
    Failed,
    Message,
    OpenRelay,
    Traffic,
    Trouble,
    Troubled,
    Visits,
)
from stickylb.proxy.waits import Waiter, Waits

VISITS_WITHIN = 0.01
# The wait for a confirmation, chosen so that no response is delayed by more than 250 ms.
CONFIRMED_WITHIN = 0.235
# The wait for a catch-up is longer, because going on without it may cost the client its session.
CAUGHT_UP_WITHIN = 2.0
TROUBLES_APART = 10.0  # between reports of one kind in one pool
FAILURES_APART = 0.05  # between reports of one backend
MOST_RELAYS = 256  # the most relays that may be opening at once
STALL = 1.0  # a longer gap between ticks means that this process was not running
CATCH_UP = 1.0  # after a stall, the seconds to allow for the peers' news to arrive
RESTARTED_WITHIN = 10.0  # how long requests wait for control after it has announced a restart
# The most visits to keep while control is stalled. Any more are sent to the channel regardless.
MOST_VISITS_KEPT = 200_000
_VISITS_IN_ONE_MESSAGE = 4096


class _Reported:
    """What has been reported lately, so that each thing is reported once in a period."""

    def __init__(self, period: float) -> None:
        self._period, self._since = period, 0.0
        self._messages: set[Message] = set()

    def is_new(self, message: Message) -> bool:
        if monotonic() - self._since > self._period:
            self._messages, self._since = set(), monotonic()
        new = message not in self._messages
        self._messages.add(message)
        return new


class ControlLink:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        # Backends' tokens, by pool and then by key and event.
        self._visits: dict[str, dict[tuple[int, Seen], int]] = {}
        self.reconfigure()
        self._tickets = count()
        self._relays: dict[int, tuple[OpenRelay, asyncio.Future[socket.socket]]] = {}
        self.hold_clock = HoldClock()
        self.has_peers = False
        # After this time the worker counts as stalled, and the peers may have news that it lacks.
        self.fresh_until = float("inf")
        self._ticked, self._caught_up = float("inf"), 0.0
        # When control came back from a restart or, during one, the latest time at which it is due.
        self.away_until = 0.0
        self._confirmation = Waits(CONFIRMED_WITHIN, self._tickets, partial(self._ask, Confirm))
        self.catching_up = Waits(CAUGHT_UP_WITHIN, self._tickets, partial(self._ask, CatchUp))

    def reconfigure(self) -> None:
        """After a reload, troubles and failures that were already reported may be reported
        again."""
        self._troubles, self._failures = _Reported(TROUBLES_APART), _Reported(FAILURES_APART)

    def pause(self) -> None:
        self.away_until = monotonic() + RESTARTED_WITHIN
        for waits in self._confirmation, self.catching_up:
            waits.patient_until = self.away_until

    def resume(self) -> None:
        self.away_until = min(self.away_until, monotonic())
        self._confirmation.ask_again()
        self.catching_up.ask_again()
        for question, _ in self._relays.values():
            self._channel.send(question)

    def tick(self, now: float, control_ran: float) -> None:
        """To be called several times a second, for as long as the event loop turns."""
        self.hold_clock.observe(now, control_ran)
        if now - self._ticked > STALL:
            self._caught_up = now + CATCH_UP
        self._ticked = now
        fresh_until = now + STALL if now >= self._caught_up else 0.0
        self.fresh_until = fresh_until if self.has_peers else float("inf")

    def visit(self, pool: str, key: int, token: int, seen: Seen) -> None:
        if not self._visits:
            self._loop.call_later(VISITS_WITHIN, self._flush_if_heard)
        visits = self._visits.setdefault(pool, {})
        if seen is Seen.REQUEST and (key, seen) in visits:
            visits[key, Seen.REQUESTS] = token
        else:
            visits.pop((key, seen), None)  # so that the latest event comes last
            visits[key, seen] = token

    def _flush_if_heard(self) -> None:
        """Send the visits, unless control is stalled. No hold is refreshed during a stall, so every
        request makes a visit. Kept here, they take one entry for each session, whereas they would
        overflow the channel."""
        kept = sum(map(len, self._visits.values()))
        if self.hold_clock.control_is_stalled and 0 < kept < MOST_VISITS_KEPT:
            self._loop.call_later(VISITS_WITHIN, self._flush_if_heard)
        else:
            self.flush()

    def flush(self) -> None:
        pools, self._visits = self._visits, {}
        for pool, visits in pools.items():
            listed = [(key, token, seen) for (key, seen), token in visits.items()]
            for first in range(0, len(listed), _VISITS_IN_ONE_MESSAGE):
                self._channel.send(Visits(pool, listed[first : first + _VISITS_IN_ONE_MESSAGE]))

    def confirm(self, waiter: Waiter) -> bool:
        """Wait until the table and every peer have the holds of all visits so far. Return False if
        the caller must go on without waiting."""
        if self._confirmation.join(waiter):
            return True
        # The client is about to get its key. A catch-up finds it only if control has been sent it.
        self.flush()
        self._channel.flush()
        return False

    def _ask(self, question: type[Confirm | CatchUp], ticket: int) -> bool:
        self.flush()
        return self._channel.send(question(ticket))

    def waited(self, ticket: int, by_all: bool) -> None:
        self._confirmation.answered(ticket, by_all)
        self.catching_up.answered(ticket, by_all)

    def warn(self, pool: str, trouble: Trouble) -> None:
        if self._troubles.is_new(message := Troubled(pool, trouble)):
            self._channel.send(message)

    def connection_failed(self, pool: str, backend: str) -> None:
        if self._failures.is_new(message := Failed(pool, backend)):
            self._channel.send(message)

    def report(self, news: Iterable[Activity | None]) -> None:
        """While control is stalled, the backends' news is not collected, so that reports do not
        pile up in the channel."""
        if not self.hold_clock.control_is_stalled and (backends := list(filter(None, news))):
            self._channel.send(Traffic(backends))

    async def open_relay(self, pool: str, backend: str) -> socket.socket:
        """Ask control for a socket to a peer, which has been asked to relay it to the backend."""
        question = OpenRelay(next(self._tickets), pool, backend)
        if len(self._relays) >= MOST_RELAYS or not self._channel.send(question):
            raise ConnectionError("too many connections are waiting for a peer")
        answer: asyncio.Future[socket.socket] = self._loop.create_future()
        self._relays[question.ticket] = question, answer
        try:
            return await answer
        finally:
            del self._relays[question.ticket]

    def relay_opened(self, ticket: int, sock: socket.socket | None, shortage: bool) -> None:
        answer = self._relays[ticket][1] if ticket in self._relays else None
        if answer is None or answer.done():
            if sock is not None:
                sock.close()
        elif shortage:
            answer.set_exception(shortages.InControl("control cannot open a relay"))
        elif sock is None:
            answer.set_exception(ConnectionError("no peer can reach it"))
        else:
            answer.set_result(sock)

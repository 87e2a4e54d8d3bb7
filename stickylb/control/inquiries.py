"""Asking every balancer how busy a backend is, and answering the same question from a peer.

An inquiry carries the backend's overrides, so an answer also proves that they are in force there.
"""

import asyncio
from contextlib import suppress
from time import monotonic

from stickylb.cluster.messages import Inquiry, Load
from stickylb.cluster.records import BackendId, Member
from stickylb.cluster.stream import Stream
from stickylb.cluster.wire import Rejected
from stickylb.control.applying import Apply
from stickylb.control.driver import Driver
from stickylb.control.loads import Loads
from stickylb.control.overrides import Overrides
from stickylb.control.state import CannotSave

ANSWER_WITHIN = 4.0
_MOST_ASKED_AT_ONCE = 64


class Inquiries:
    def __init__(self, driver: Driver, overrides: Overrides, loads: Loads, apply: Apply) -> None:
        self._driver, self._node = driver, driver.node
        self._overrides, self._loads, self._apply = overrides, loads, apply

    async def ask_all(self, backend: BackendId) -> dict[str, Load | None]:
        """Each live member's load by its name, or None for one that gave no answer."""
        inquiry = Inquiry(*backend, self._overrides.encoded(backend))
        peers, turn = self._node.membership.peers, asyncio.Semaphore(_MOST_ASKED_AT_ONCE)
        answers = await asyncio.gather(*(self._ask(peer, inquiry, turn) for peer in peers))
        loads = {peer.node: answer for peer, answer in zip(peers, answers, strict=True)}
        return loads | {self._node.author.me.node: self._loads.of(backend)}

    async def _ask(self, peer: Member, inquiry: Inquiry, turn: asyncio.Semaphore) -> Load | None:
        transport = self._driver.transport
        assert transport is not None  # or there would be no peer
        with suppress(OSError, Rejected):
            async with turn, asyncio.timeout(ANSWER_WITHIN):
                with await transport.call(peer.address, inquiry) as stream:
                    answer = await stream.receive()
                    return answer if isinstance(answer, Load) else None
        return None

    async def answer(self, stream: Stream, inquiry: Inquiry) -> None:
        self._node.learn(inquiry.records, monotonic())
        # The failure is logged elsewhere, and whoever asks has saved the overrides.
        with suppress(CannotSave):
            await self._overrides.save()
        await self._apply()
        await stream.send(self._loads.of((inquiry.pool, inquiry.backend)))

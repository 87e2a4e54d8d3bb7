"""Carrying holds between balancers, on streams of their own so that gossip never waits for them.

Each balancer follows every live peer's own journal, which is what makes a new hold travel fast.
It also follows all that its first reachable successor knows, from the whole table on. Those
streams form a ring, so a hold that any balancer has reaches all, even if its maker is gone.
It follows the next successor's news too, so a hold goes round a cut link that nobody has noticed.
Whoever has missed more than a journal keeps is sent the whole table.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from stickylb.cluster.messages import Follow, Holds
from stickylb.cluster.node import Node
from stickylb.cluster.records import Member
from stickylb.cluster.sessions import Sessions
from stickylb.cluster.stream import Stream
from stickylb.cluster.transport import Transport
from stickylb.cluster.wire import Rejected

FLUSH = 0.05
HEARTBEAT = 1.0
BROKEN_AFTER = 2.5  # of silence
RETRY_AFTER = 0.25
SEND_WITHIN = 10.0
PEERS_WITHIN = 5.0  # a starting balancer looks this long for a peer that will give it the table,
TABLE_WITHIN = 60.0  # and then waits this long for the end of it

_Process = tuple[str, int, str]


def _process(peer: Member) -> _Process:
    """What a stream leads to. A running peer can come to advertise another address."""
    return peer.node, peer.boot, peer.address


class Replication:
    def __init__(self, sessions: Sessions, node: Node, transport: Transport) -> None:
        self._sessions, self._node, self._transport = sessions, node, transport
        self._news = asyncio.Event()  # set and replaced whenever there is something to send
        self._followers: dict[_Process, asyncio.Task[None]] = {}
        self._broken: set[_Process] = set()
        # By source, whether it began with the table, and our pools at the time.
        self._second_hand: dict[tuple[_Process, bool, frozenset[str]], asyncio.Task[None]] = {}
        self.filled = False  # this balancer has gathered the holds that it starts with

    async def run(self) -> None:
        ends, last_beat = (0, 0), monotonic()
        try:
            while True:
                self._reconcile()
                await asyncio.sleep(FLUSH if self._sessions.tables else HEARTBEAT / 4)
                before, ends = ends, (self._sessions.own.end, self._sessions.all.end)
                if ends != before or monotonic() - last_beat >= HEARTBEAT:
                    news, self._news, last_beat = self._news, asyncio.Event(), monotonic()
                    news.set()
        finally:
            self._reconcile(stopping=True)

    async def flush(self) -> None:
        """Give the last holds time to leave."""
        await asyncio.sleep(2 * FLUSH)

    # Giving.

    async def serve(self, stream: Stream, follow: Follow) -> None:
        while follow.hearsay and not self.filled:  # else each dump would call for another
            await _send(stream, Holds())
            await self._news.wait()
        journal = self._sessions.all if follow.hearsay else self._sessions.own
        cursor = journal.start if follow.cursor is None else follow.cursor
        whole = follow.table
        while True:
            news = self._news
            batches = None if whole else journal.since(cursor, monotonic())
            if batches is None:
                cursor, whole = journal.end, False
                for holds in self._sessions.dump(monotonic):
                    await _send(stream, holds)
            for holds in batches or [Holds(cursor=cursor)]:
                await _send(stream, holds)
                cursor = holds.cursor or cursor
            await news.wait()

    # Taking.

    async def fetch(self) -> bool:
        """Take the whole table from the longest-serving peer that gives it."""
        give_up = monotonic() + PEERS_WITHIN
        for peer in sorted(self._node.membership.peers, key=lambda member: member.since):
            if monotonic() >= give_up:
                break
            with suppress(OSError, Rejected):
                async with asyncio.timeout(TABLE_WITHIN):
                    await self._take(peer, Follow(None, table=True), lambda _: True)
                    return True
        return False

    async def _take(self, peer: Member, follow: Follow, reached: Callable[[int], bool]) -> None:
        """Merge what a peer sends, until `reached` says so of a cursor."""
        async with asyncio.timeout(BROKEN_AFTER):
            stream = await self._transport.call(peer.address, follow)
        with stream:
            while True:
                async with asyncio.timeout(BROKEN_AFTER):
                    holds = await stream.receive()
                if not isinstance(holds, Holds):
                    raise Rejected("malformed")
                self._sessions.merge(holds, monotonic())
                if holds.cursor is not None and reached(holds.cursor):
                    return
                await asyncio.sleep(0)

    async def _follow(self, peer: Member, follow: Follow) -> None:
        process, hearsay = _process(peer), follow.hearsay

        def reached(cursor: int) -> bool:
            nonlocal follow
            follow = Follow(cursor, hearsay=hearsay)
            if not hearsay:
                self._broken.discard(process)
            return False

        while True:
            with suppress(OSError, Rejected):
                await self._take(peer, follow, reached)
            if not hearsay:
                self._broken.add(process)
            await asyncio.sleep(RETRY_AFTER)

    def _reconcile(self, stopping: bool = False) -> None:
        pools = frozenset(() if stopping else self._sessions.tables)
        peers = {_process(p): p for p in self._node.membership.peers} if pools else {}
        for process in self._followers.keys() - peers.keys():
            self._followers.pop(process).cancel()
            self._broken.discard(process)
        for process in peers.keys() - self._followers.keys():
            following = self._follow(peers[process], Follow(None))
            self._followers[process] = asyncio.create_task(following)

        successors = (process for process in peers if self.filled and process not in self._broken)
        sources = {(p, table, pools) for p, table in zip(successors, (True, False), strict=False)}
        for source in self._second_hand.keys() - sources:
            self._second_hand.pop(source).cancel()
        for process, table, _ in sources - self._second_hand.keys():
            following = self._follow(peers[process], Follow(None, table=table, hearsay=True))
            self._second_hand[process, table, pools] = asyncio.create_task(following)


async def _send(stream: Stream, holds: Holds) -> None:
    async with asyncio.timeout(SEND_WITHIN):
        await stream.send(holds)
    await asyncio.sleep(0)

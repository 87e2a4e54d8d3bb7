"""What balancers ask of each other directly: a way to a backend, and how busy one is."""

import asyncio
import random
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from stickylb.cluster.messages import Inquiry, Load, Relay
from stickylb.cluster.node import Node
from stickylb.cluster.records import BackendId, Member
from stickylb.cluster.stream import Stream
from stickylb.cluster.transport import Transport
from stickylb.cluster.wire import Rejected

RELAY_WITHIN = 3.0
NEXT_PEER_AFTER = 0.3  # of silence; the earlier peers stay in the race
MOST_TRIED = 3
ANSWER_WITHIN = 4.0
_MOST_ASKED_AT_ONCE = 64


async def open_relay(node: Node, transport: Transport, backend: BackendId) -> Stream | None:
    """A stream that a peer, preferably an observer, has joined to the backend."""
    verdict, peers = node.derived.verdicts.get(backend), node.membership.peers
    if verdict is None:
        return None
    votes = {vote.node: vote.passing for vote in verdict.votes}
    hopeful = [peer for peer in random.sample(peers, len(peers)) if votes.get(peer.node, True)]
    hopeful.sort(key=lambda peer: (peer.state != "alive", peer.node not in votes))
    untried, attempts = hopeful[:MOST_TRIED], set[asyncio.Task[Stream | None]]()
    try:
        while untried or attempts:
            if untried:
                attempts.add(asyncio.create_task(_relay(transport, untried.pop(0), backend)))
            done, attempts = await asyncio.wait(
                attempts, timeout=NEXT_PEER_AFTER, return_when=asyncio.FIRST_COMPLETED
            )
            if streams := [stream for attempt in done if (stream := attempt.result())]:
                for spare in streams[1:]:
                    spare.socket.close()
                return streams[0]
        return None
    finally:
        for attempt in attempts:
            attempt.cancel()


async def _relay(transport: Transport, peer: Member, backend: BackendId) -> Stream | None:
    """A peer that is stopping or full, or cannot reach the backend either, just closes."""
    with suppress(OSError, Rejected), ExitStack() as unless_confirmed:
        async with asyncio.timeout(RELAY_WITHIN):
            stream = await transport.call(peer.address, Relay(*backend))
            unless_confirmed.enter_context(stream)
            confirmation = await stream.peek()  # the worker reads it
        if confirmation:
            unless_confirmed.pop_all()
            return stream
    return None


async def inquire(
    transport: Transport, peers: Sequence[Member], inquiry: Inquiry
) -> dict[str, Load | None]:
    """Each peer's answer, once it has applied and saved the overrides. None if it gave none."""
    turn = asyncio.Semaphore(_MOST_ASKED_AT_ONCE)

    async def ask(peer: Member) -> Load | None:
        with suppress(OSError, Rejected):
            async with turn, asyncio.timeout(ANSWER_WITHIN):
                with await transport.call(peer.address, inquiry) as stream:
                    answer = await stream.receive()
                    return answer if isinstance(answer, Load) else None
        return None

    answers = await asyncio.gather(*map(ask, peers))
    return {peer.node: answer for peer, answer in zip(peers, answers, strict=True)}

"""What balancers ask of each other directly: a way to a backend, and how busy one is."""

import asyncio
import random
from collections.abc import Sequence
from contextlib import suppress

from stickylb.cluster.messages import Inquiry, Load, Relay
from stickylb.cluster.node import Node
from stickylb.cluster.records import BackendId, Member
from stickylb.cluster.stream import Stream
from stickylb.cluster.transport import Transport
from stickylb.cluster.wire import Rejected

RELAY_WITHIN = 0.6  # for each peer that is tried
MOST_TRIED = 3
ANSWER_WITHIN = 4.0
_MOST_ASKED_AT_ONCE = 64


async def open_relay(node: Node, transport: Transport, backend: BackendId) -> Stream | None:
    """A stream to a peer that is asked to join it to the backend, preferably an observer."""
    verdict, peers = node.agreement.verdicts.get(backend), node.membership.peers
    if verdict is None:
        return None
    votes = {vote.node: vote.passing for vote in verdict.votes}
    hopeful = [peer for peer in random.sample(peers, len(peers)) if votes.get(peer.node, True)]
    hopeful.sort(key=lambda peer: (peer.state != "alive", peer.node not in votes))
    for peer in hopeful[:MOST_TRIED]:
        with suppress(OSError, Rejected):
            async with asyncio.timeout(RELAY_WITHIN):
                return await transport.call(peer.address, Relay(*backend))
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

"""Dialling a backend through a peer. Control opens the stream, and a worker at each end uses it."""

import asyncio
import random
from contextlib import ExitStack

from stickylb import shortages
from stickylb.cluster.messages import Relay
from stickylb.cluster.node import Node
from stickylb.cluster.records import BackendId, Member
from stickylb.cluster.stream import Stream
from stickylb.cluster.transport import Transport
from stickylb.cluster.wire import Rejected
from stickylb.control.driver import Driver
from stickylb.control.supervisor import Supervisor
from stickylb.control.worker_process import WorkerProcess
from stickylb.ipc.messages import OpenRelay, RelayOpened, ServeRelay

RELAY_WITHIN = 3.0
NEXT_PEER_AFTER = 0.3  # seconds of silence; the earlier attempts go on meanwhile
MOST_TRIED = 3


def accept_from_peer(supervisor: Supervisor, stream: Stream, request: Relay) -> None:
    """Hand a peer's stream to a worker, which joins it to the backend."""
    if workers := supervisor.accepting():
        message = ServeRelay(request.pool, request.backend)
        random.choice(workers).channel.send(message, [stream.socket.fileno()])


async def open_for_worker(driver: Driver, worker: WorkerProcess, request: OpenRelay) -> None:
    """Hand a worker a stream that reaches the backend, or tell it that there is none."""
    backend, transport = (request.pool, request.backend), driver.transport
    errors: list[Exception] = []
    stream = await _open(driver.node, transport, backend, errors) if transport else None
    if stream is None:
        worker.channel.send(RelayOpened(request.ticket, any(map(shortages.resource_of, errors))))
        return
    with stream:
        worker.channel.send(RelayOpened(request.ticket), [stream.socket.fileno()])


async def _open(
    node: Node, transport: Transport, backend: BackendId, errors: list[Exception]
) -> Stream | None:
    """A stream that a peer, preferably an observer, has joined to the backend.

    The error of each attempt that fails is added to `errors`.
    """
    verdict, peers = node.derived.verdicts.get(backend), node.membership.peers
    if verdict is None:
        return None
    votes = {vote.node: vote.passing for vote in verdict.votes}
    # An observer that votes busy is tried later, as its timeouts may mean a broken path. It is not
    # ruled out, as a busy backend still has its sessions.
    unsure = {vote.node for vote in verdict.votes if vote.conditions.busy}
    hopeful = [peer for peer in random.sample(peers, len(peers)) if votes.get(peer.node, True)]
    hopeful.sort(key=lambda p: (p.state != "alive", p.node in unsure, p.node not in votes))
    untried, attempts = hopeful[:MOST_TRIED], set[asyncio.Task[Stream | None]]()
    try:
        while untried or attempts:
            if untried:
                attempts.add(asyncio.create_task(_try(transport, untried.pop(0), backend, errors)))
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


async def _try(
    transport: Transport, peer: Member, backend: BackendId, errors: list[Exception]
) -> Stream | None:
    """Ask one peer to relay. A peer that is stopping or full, or cannot reach the backend either,
    just closes the stream."""
    try:
        with ExitStack() as unless_confirmed:
            async with asyncio.timeout(RELAY_WITHIN):
                stream = await transport.call(peer.address, Relay(*backend))
                unless_confirmed.enter_context(stream)
                confirmation = await stream.peek()  # the worker reads it
            if confirmation:
                unless_confirmed.pop_all()
                return stream
    except (OSError, Rejected) as error:
        errors.append(error)
    return None

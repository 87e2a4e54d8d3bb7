"""Running the replication of holds in real time: its timer, and a task for each of its streams."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic

from stickylb.cluster.stream import Stream
from stickylb.cluster.wire import Rejected
from stickylb.control.driver import Driver
from stickylb.control.tasks import Tasks
from stickylb.holds.following import Peer
from stickylb.holds.journal import BATCH_BYTES
from stickylb.holds.messages import Follow, Holds, Receipt
from stickylb.holds.replication import Close, Open, Replication, Send
from stickylb.holds.rounds import Done

_Outgoing = asyncio.Queue[Sequence[Holds | Receipt]]  # never more than one Send


class HoldStreams:
    def __init__(self, replication: Replication, driver: Driver, tasks: Tasks) -> None:
        self._replication, self._driver = replication, driver
        self._spawn = partial(tasks.spawn, "follower")
        self._tasks: dict[int, asyncio.Task[object]] = {}
        self._outgoing: dict[int, _Outgoing] = {}
        self._woken = asyncio.Event()
        self.wake = self._woken.set

    def peers(self) -> list[Peer]:
        members = self._driver.node.membership.peers
        return [Peer(member.boot, member.address, member.since) for member in members]

    async def run(
        self, hear_workers: Callable[[], None], stepped: Callable[[list[Done]], None]
    ) -> None:
        """`stepped` is called after each step, with the waits that it ended."""
        loop = asyncio.get_running_loop()
        while True:
            if self._replication.is_asked:
                # The key that is asked about may be in a worker's channel, and not yet read.
                hear_workers()
            self._woken.clear()
            done = []
            for command in self._replication.advance(self.peers(), monotonic()):
                match command:
                    case Open():
                        self._tasks[command.link] = self._spawn(self._call(command))
                    case Send() if command.link in self._outgoing:
                        self._outgoing[command.link].put_nowait(command.frames)
                    case Close() if command.link in self._tasks:
                        self._tasks.pop(command.link).cancel()
                    case Done():
                        done.append(command)
            stepped(done)
            delay = max(0.001, self._replication.next_due - monotonic())
            timer = loop.call_later(delay, self.wake)
            await self._woken.wait()
            timer.cancel()

    async def serve(self, stream: Stream, follow: Follow) -> None:
        task, link = asyncio.current_task(), self._replication.accepted(follow)
        assert task is not None
        self._tasks[link] = task
        try:
            await self._carry(link, stream)
        finally:
            self._ended(link)

    async def _call(self, command: Open) -> None:
        transport = self._driver.transport
        assert transport is not None  # a balancer with no transport has no peers
        try:
            with (
                suppress(OSError, Rejected),
                await transport.call(command.address, command.follow) as stream,
            ):
                await self._carry(command.link, stream)
        finally:
            self._ended(command.link)

    def _ended(self, link: int) -> None:
        self._tasks.pop(link, None)
        self._outgoing.pop(link, None)
        self._replication.closed(link, monotonic())
        self.wake()

    async def _carry(self, link: int, stream: Stream) -> None:
        outgoing = self._outgoing[link] = _Outgoing()
        stream.read_ahead = BATCH_BYTES
        writing = self._spawn(self._write(link, stream, outgoing))
        self.wake()
        try:
            while True:
                frame = await stream.receive()
                if not isinstance(frame, Holds | Receipt):
                    raise Rejected("malformed")
                self._replication.received(link, frame, monotonic())
                self.wake()
        finally:
            writing.cancel()

    async def _write(self, link: int, stream: Stream, outgoing: _Outgoing) -> None:
        try:
            with suppress(OSError):  # the reading task gets the same error, and ends the stream
                while True:
                    for frame in await outgoing.get():
                        await stream.send(frame)
                    self._replication.sent(link)
                    self.wake()
        except Exception:
            stream.socket.shutdown(socket.SHUT_RDWR)  # so that the stream is opened afresh
            raise

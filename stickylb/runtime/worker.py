"""A worker process. Control starts it with its seat and descriptors as arguments, and ends it."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
from mmap import ACCESS_READ, mmap

import uvloop

from stickylb.ipc import counters
from stickylb.ipc.channel import Channel, End
from stickylb.ipc.messages import Applied, Detoured, Message, Relayed, Snapshot, Stop, Waited
from stickylb.proxy import tls
from stickylb.proxy.control import ControlLink
from stickylb.proxy.server import Proxy


class Worker:
    def __init__(self, end: End, rows: counters.Rows, sockets: list[socket.socket]) -> None:
        self._channel = Channel(end, self._receive)
        self._proxy = Proxy(sockets, rows, ControlLink(self._channel))
        self._memories: dict[int, mmap] = {}
        self._configured, self._stop = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        """Serve until told to stop. If control dies, nobody is left to route by: end at once."""
        await self._channel.open()
        serving = asyncio.create_task(self._serve())
        serving.add_done_callback(lambda _: self._channel.close())
        await self._channel.closed.wait()
        if serving.done():
            serving.result()

    async def _serve(self) -> None:
        await self._configured.wait()
        if self._stop.is_set():
            return
        await self._proxy.start()
        gc.freeze()
        await self._stop.wait()
        await self._proxy.stop()

    def _receive(self, message: Message, descriptors: list[int]) -> None:
        match message:
            case Snapshot():
                self._channel.send(Applied(message.serial, self._apply(message, descriptors)))
            case Detoured():
                self._proxy.control.detoured(message.ticket, _socket(descriptors))
            case Waited():
                self._proxy.control.waited(message.ticket, message.by_all)
            case Relayed():
                if peer := _socket(descriptors):
                    self._proxy.relay(message.pool, message.backend, peer)
            case Stop():
                self._stop.set()
                self._configured.set()

    def _apply(self, snapshot: Snapshot, descriptors: list[int]) -> bool:
        given = dict(zip(snapshot.memories, descriptors, strict=False))
        try:
            self._memories = {
                number: self._memories.get(number)
                or mmap(given.get(number, -2), 0, access=ACCESS_READ)
                for number in snapshot.memories
            }
        except OSError:  # no descriptor was free to receive it with, or to map it with
            return False
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self._proxy.apply(snapshot, self._memories)
        self._configured.set()
        return True


def _socket(descriptors: list[int]) -> socket.socket | None:
    if not descriptors:
        return None
    sock = socket.socket(fileno=descriptors[0])
    sock.setblocking(False)
    return sock


async def _main(seat: int, stream: int, side: int, memory: int, *listening: int) -> None:
    end = End(socket.socket(fileno=stream), socket.socket(fileno=side))
    rows = counters.Rows(mmap(memory, 0), seat)
    await Worker(end, rows, [socket.socket(fileno=each) for each in listening]).run()
    # Not by way of the loop's shutdown, which would wait for connections that nobody wants.
    logging.shutdown()
    os._exit(0)


if __name__ == "__main__":
    # A terminal or a service manager signals the whole group. The order of events is control's.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    sys.unraisablehook = tls.report_unraisable
    uvloop.run(_main(*map(int, sys.argv[1:])))

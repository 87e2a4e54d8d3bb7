"""Messages between control and one worker, with descriptors where they need them.

Messages go down a stream. Descriptors go ahead of their message on a datagram socket of their
own, so that if the receiver has no room for some, it knows which message lacks them.
"""

import asyncio
import socket
from collections.abc import Callable, Sequence
from struct import Struct
from typing import NamedTuple

import msgspec

from stickylb.ipc.messages import Message

_HEADER = Struct("=IB")  # the message's length, and how many descriptors it has
_MOST_UNSENT = 16 << 20
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


class End(NamedTuple):
    stream: socket.socket
    side: socket.socket


def pair() -> tuple[End, End]:
    streams, sides = socket.socketpair(), socket.socketpair(type=socket.SOCK_DGRAM)
    return End(streams[0], sides[0]), End(streams[1], sides[1])


class Channel(asyncio.Protocol):
    def __init__(self, end: End, receive: Callable[[Message, list[int]], None]) -> None:
        """`receive` owns the descriptors that it is given, which may be too few."""
        self._end, self._receive = end, receive
        self._transport: asyncio.Transport | None = None
        self._buffer = bytearray()
        self.closed = asyncio.Event()
        end.side.setblocking(False)

    async def open(self) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=self._end.stream)

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> bool:
        """False if the other process is gone, or has stopped reading."""
        if self._transport is None or self._transport.get_write_buffer_size() > _MOST_UNSENT:
            return False
        if descriptors:
            try:
                socket.send_fds(self._end.side, [b"."], descriptors)
            except OSError:
                return False
        data = msgspec.msgpack.encode(message)
        self._transport.write(_HEADER.pack(len(data), len(descriptors)) + data)
        return True

    def close(self) -> None:
        if self._transport is not None:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= _HEADER.size:
            length, count = _HEADER.unpack_from(self._buffer)
            end = _HEADER.size + length
            if len(self._buffer) < end:
                return
            message = _decoder.decode(self._buffer[_HEADER.size : end])
            del self._buffer[:end]
            self._receive(message, socket.recv_fds(self._end.side, 1, count)[1] if count else [])

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self._end.side.close()
        self.closed.set()

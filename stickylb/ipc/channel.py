"""Messages between control and one worker, with descriptors where they need them.

Messages go down a stream. Descriptors go ahead of their message on a datagram socket of their
own, so that if the receiver has no room for some, it knows which message lacks them.
"""

import asyncio
import os
import socket
from collections.abc import Callable, Sequence
from itertools import count
from struct import Struct
from typing import NamedTuple

import msgspec

from stickylb.ipc.messages import KINDS, Message

# The message's length, how many descriptors it has, and the label that their datagrams carry.
_HEADER = Struct("<IIQ")
_LABEL = Struct("<Q")
_IN_ONE_DATAGRAM = 200  # descriptors; Linux takes 253
_MOST_UNSENT = 16 << 20


class _AnyMessage(msgspec.Struct):
    kind: str


_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def frame(message: Message, descriptors: int = 0, label: int = 0) -> bytes:
    data = msgspec.msgpack.encode(message)
    return _HEADER.pack(len(data), descriptors, label) + data


def _decode(data: bytearray) -> Message | None:
    """None for a kind of message that only a later release knows."""
    try:
        return _decoder.decode(data)
    except msgspec.ValidationError:
        if msgspec.msgpack.decode(data, type=_AnyMessage).kind in KINDS:
            raise
        return None


class End(NamedTuple):
    stream: socket.socket
    side: socket.socket


def close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def pair() -> tuple[End, End]:
    streams, sides = socket.socketpair(), socket.socketpair(type=socket.SOCK_DGRAM)
    return End(streams[0], sides[0]), End(streams[1], sides[1])


class Channel(asyncio.Protocol):
    def __init__(self, end: End, receive: Callable[[Message, list[int]], None]) -> None:
        """`receive` owns the descriptors that it is given, which may be too few."""
        self._end, self._receive = end, receive
        self._transport: asyncio.Transport | None = None
        self._buffer = bytearray()
        self._labels = count(1)
        self.closed = asyncio.Event()
        end.side.setblocking(False)

    async def open(self) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=self._end.stream)

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> bool:
        """False if the other process is gone, or has stopped reading."""
        if self._transport is None or self._transport.get_write_buffer_size() > _MOST_UNSENT:
            return False
        label = next(self._labels) if descriptors else 0
        try:
            for first in range(0, len(descriptors), _IN_ONE_DATAGRAM):
                batch = descriptors[first : first + _IN_ONE_DATAGRAM]
                socket.send_fds(self._end.side, [_LABEL.pack(label)], batch)
        except OSError:
            return False
        self._transport.write(frame(message, len(descriptors), label))
        return True

    def close(self) -> None:
        if self._transport is not None:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= _HEADER.size:
            length, expected, label = _HEADER.unpack_from(self._buffer)
            end = _HEADER.size + length
            if len(self._buffer) < end:
                return
            message = _decode(self._buffer[_HEADER.size : end])
            del self._buffer[:end]
            descriptors = self._take_descriptors(expected, label) if expected else []
            if message is None:
                close_all(descriptors)
            else:
                self._receive(message, descriptors)

    def _take_descriptors(self, expected: int, label: int) -> list[int]:
        taken: list[int] = []
        datagrams = -(-expected // _IN_ONE_DATAGRAM)
        while datagrams:
            data, batch, _, _ = socket.recv_fds(self._end.side, _LABEL.size, _IN_ONE_DATAGRAM)
            if data == _LABEL.pack(label):
                taken += batch
                datagrams -= 1
            else:  # the sender could not send the rest of these, and so never sent their message
                close_all(batch)
        return taken

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self._end.side.close()
        self.closed.set()

"""Messages between control and one worker, some of which carry descriptors.

Messages go over a stream socket. Descriptors go ahead of their message on a separate datagram
socket, so that a receiver with no room for some descriptors knows which message lacks them.
"""

import asyncio
import os
import socket
from collections.abc import Callable, Sequence
from struct import Struct
from typing import NamedTuple

import msgspec

from stickylb.ipc.messages import KINDS, Message

# The message's length, how many descriptors it has, and the label that their datagrams carry.
_HEADER = Struct("<IIQ")
_LABEL = Struct("<Q")
_IN_ONE_DATAGRAM = 200  # The most descriptors in a datagram. Linux allows 253.
_MOST_UNSENT = 16 << 20
_READ = 256 << 10


class _AnyMessage(msgspec.Struct):
    kind: str


_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def frame(message: Message, descriptors: int = 0, label: int = 0) -> bytes:
    data = msgspec.msgpack.encode(message)
    return _HEADER.pack(len(data), descriptors, label) + data


def _decode(data: bytearray) -> Message | None:
    """Return None for a kind of message that only a later release knows."""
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


class Channel:
    """One end of the channel. It keeps its own buffers instead of using an asyncio transport, so
    that control can hand them over at a restart, even in the middle of a frame."""

    def __init__(self, end: End, receive: Callable[[Message, list[int]], None]) -> None:
        """`receive` owns the descriptors that it is given. It gets fewer than were sent if this
        process had no room for them."""
        self.end, self._receive = end, receive
        self._loop = asyncio.get_running_loop()
        self.unread, self.unsent = bytearray(), bytearray()
        self.last_label = 0
        self._closing = self._awaits_room = False
        self.closed = asyncio.Event()
        for sock in end:
            sock.setblocking(False)

    def open(self) -> None:
        """Begin to read."""
        if not self._closing:
            self._loop.add_reader(self.end.stream.fileno(), self.read)
            self.flush()

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> bool:
        """Queue a message. Return False if the other process is gone, or has stopped reading."""
        if self._closing or len(self.unsent) > _MOST_UNSENT:
            return False
        self.last_label += bool(descriptors)
        label = self.last_label if descriptors else 0
        data = frame(message, len(descriptors), label)
        try:
            for first in range(0, len(descriptors), _IN_ONE_DATAGRAM):
                batch = descriptors[first : first + _IN_ONE_DATAGRAM]
                socket.send_fds(self.end.side, [_LABEL.pack(label)], batch)
        except OSError:
            return False
        if not self.unsent:
            self._loop.call_soon(self.flush)  # one system call for all of this turn's messages
        self.unsent += data
        return True

    def flush(self) -> None:
        """Write what the socket takes now, and the rest when it has room."""
        if self.closed.is_set():
            return
        try:
            del self.unsent[: self.end.stream.send(self.unsent) if self.unsent else 0]
        except BlockingIOError:
            pass
        except OSError:  # the other process is gone, but its last messages may be unread
            self.unsent.clear()
        if self._awaits_room != bool(self.unsent):
            self._awaits_room, descriptor = bool(self.unsent), self.end.stream.fileno()
            if self.unsent:
                self._loop.add_writer(descriptor, self.flush)
            else:
                self._loop.remove_writer(descriptor)
        if self._closing and not self.unsent:
            self.abort()

    def close(self) -> None:
        """Close the channel once every queued message has been written."""
        self._closing = True
        self.flush()

    def abort(self) -> None:
        if not self.closed.is_set():
            self._closing = True
            self._loop.remove_reader(self.end.stream.fileno())
            self._loop.remove_writer(self.end.stream.fileno())
            for sock in self.end:
                sock.close()
            self.closed.set()

    def read(self) -> None:
        """Deliver what has arrived. The event loop calls this too, once the channel is open."""
        if self.closed.is_set():
            return
        try:
            data = self.end.stream.recv(_READ)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self.unread += data
        if not data:
            self.abort()
        self._deliver()

    def _deliver(self) -> None:
        while len(self.unread) >= _HEADER.size and not self.closed.is_set():
            length, expected, label = _HEADER.unpack_from(self.unread)
            end = _HEADER.size + length
            if len(self.unread) < end:
                return
            try:
                message = _decode(self.unread[_HEADER.size : end])
                del self.unread[:end]
                descriptors = self._take_descriptors(expected, label) if expected else []
                if message is None:
                    close_all(descriptors)
                else:
                    self._receive(message, descriptors)
            except Exception:
                self.abort()  # the two sides may no longer agree on what has been said
                raise

    def _take_descriptors(self, expected: int, label: int) -> list[int]:
        taken: list[int] = []
        datagrams = -(-expected // _IN_ONE_DATAGRAM)
        while datagrams:
            data, batch, _, _ = socket.recv_fds(self.end.side, _LABEL.size, _IN_ONE_DATAGRAM)
            if data == _LABEL.pack(label):
                taken += batch
                datagrams -= 1
            else:
                # The sender failed partway through these descriptors, so it never sent their
                # message.
                close_all(batch)
        return taken

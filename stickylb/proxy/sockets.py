"""Socket state and options that asyncio's transports do not expose."""

import asyncio
import fcntl
import os
import select
import socket
import struct
import termios
from contextlib import suppress

_SALVAGE = 65536
_PEER_CLOSED = getattr(select, "POLLRDHUP", select.POLLHUP)  # only Linux has POLLRDHUP


def reset_on_close(transport: asyncio.BaseTransport, reset: bool = True) -> None:
    """Set whether closing the socket resets the connection, even if the process is killed.

    If a close marks the end of a body, only a reset shows that the body was cut. A reset discards
    what has yet to be sent.
    """
    with suppress(OSError, AttributeError):  # the socket has just closed
        transport.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0)
        )


def abort(transport: asyncio.WriteTransport) -> None:
    """Abort a transport. Under TLS this waits for the loop's next turn, because the transport may
    write after it has called us, and logs an error if it cannot."""
    if transport.get_extra_info("sslcontext") is None:
        transport.abort()
    else:
        asyncio.get_running_loop().call_soon(transport.abort)


def unsent(transport: asyncio.Transport) -> int:
    """The bytes that the other end has yet to take, those in the kernel included."""
    backlog = transport.get_write_buffer_size()
    with suppress(OSError, AttributeError):
        descriptor = transport.get_extra_info("socket").fileno()
        backlog += struct.unpack("i", fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))[0]
    return backlog


def has_hung_up(transport: asyncio.BaseTransport) -> bool:
    """Whether the other end has closed, though we have yet to read all that it sent."""
    with suppress(OSError, AttributeError, ValueError):  # the socket has just closed
        watch = select.poll()
        watch.register(transport.get_extra_info("socket").fileno(), _PEER_CLOSED)
        return bool(watch.poll(0))
    return False


def salvage(transport: asyncio.BaseTransport) -> bytes:
    """Read what the kernel has received on a connection that a failed write is ending."""
    with suppress(OSError, AttributeError):
        if transport.get_extra_info("sslcontext") is None:
            return os.read(transport.get_extra_info("socket").fileno(), _SALVAGE)
    return b""


def keep_unread(transport: asyncio.BaseTransport) -> None:
    """Stop a paused TLS transport from reading ahead, because if it met the end of the stream it
    would drop all that it had read."""
    if limit := getattr(transport, "set_read_buffer_limits", None):
        limit(high=1, low=0)

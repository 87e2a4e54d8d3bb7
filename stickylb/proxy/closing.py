"""Choosing how a connection ends. Where a close ends a body, only a reset shows that it was cut."""

import asyncio
import socket
import struct
from contextlib import suppress


def reset_on_close(transport: asyncio.BaseTransport, reset: bool = True) -> None:
    """This holds even if the process is killed. A reset discards what has yet to be sent."""
    with suppress(OSError, AttributeError):  # it has just closed
        transport.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0)
        )

"""The reply to `POST /api/restart`, which is given by the process that the restart has made."""

import socket
from contextlib import suppress

import msgspec

from stickylb import __version__
from stickylb.control.report import RestartReport


def answer(descriptor: int, outcome: RestartReport, engine: str) -> None:
    """Write the reply on a connection whose request the former process has read."""
    status, reply = b"200 OK", {"message": "restarted", "version": __version__, "engine": engine}
    if outcome.reason is not None:
        status, reply = b"500 Internal Server Error", {"message": outcome.reason}
    body = msgspec.json.encode(reply) + b"\n"
    head = (
        b"HTTP/1.1 %b\r\nContent-Type: application/json\r\nContent-Length: %d\r\n"
        b"Cache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n"
    )
    with suppress(OSError), socket.socket(fileno=descriptor) as sock:  # the caller may have left
        sock.setblocking(False)
        sock.send(head % (status, len(body)) + body)

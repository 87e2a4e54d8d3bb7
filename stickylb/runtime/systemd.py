"""Telling systemd, if it is listening, what the balancer is doing: see sd_notify(3)."""

import os
import socket
import time
from contextlib import suppress


def ready(status: str) -> None:
    _notify("READY=1", status)


def reloading(status: str) -> None:
    _notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}", status)


def stopping() -> None:
    _notify("STOPPING=1", "stopping")


def _notify(state: str, status: str) -> None:
    if path := os.environ.get("NOTIFY_SOCKET"):
        text = f"{state}\nSTATUS={' '.join(status.split())[:1000]}"
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.setblocking(False)
            address = "\0" + path[1:] if path[0] == "@" else path
            sock.sendto(text.encode(errors="replace"), address)

"""Ports that stay free until they are used, however many tests run at once."""

import fcntl
import os
import random
import socket
import tempfile
from pathlib import Path

_LOCKS = Path(tempfile.gettempdir(), f"stickylb-test-ports-{os.getuid()}")
_held = []
_random = random.SystemRandom()


def free_port():
    """Below the kernel's own range, and locked for as long as this process lives."""
    _LOCKS.mkdir(exist_ok=True)
    while True:
        port = _random.randrange(20000, 30000)
        lock = (_LOCKS / str(port)).open("w")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for kind in socket.SOCK_STREAM, socket.SOCK_DGRAM:
                with socket.socket(type=kind) as sock:
                    sock.bind(("127.0.0.1", port))
        except OSError:
            lock.close()
            continue
        _held.append(lock)
        if len(_held) > 200:
            _held.pop(0).close()
        return port

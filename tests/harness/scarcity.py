"""Taking away what a process on Linux needs to make connections with."""

import os
import resource
import socket
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.harness.tools import unavailable
from tests.harness.wire import PATIENCE, Wire, eventually

_PORTS = range(10000, 10100)  # apart from those that the kernel or a test has chosen before


@contextmanager
def descriptors_below(pid, limit=0):
    """The process keeps those that it has, and gets no new one that is numbered `limit` or more."""
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


def set_in_own_network(name, value):
    """Change a setting under /proc/sys/net, and return what it was."""
    ours, parents = (os.readlink(f"/proc/{x}/ns/net") for x in ("thread-self", os.getppid()))
    assert ours != parents, "this needs the `network` fixture"
    path = Path("/proc/sys/net", name)
    try:
        was = path.read_text()
        path.write_text(value)
    except OSError as error:
        unavailable(f"cannot set {path}: {error.strerror}")
    return was


def unbound(port):
    """A client that shares its local port with connections to other places, as `Wire.to` cannot."""
    return Wire(socket.create_connection(("127.0.0.1", port), PATIENCE))


@contextmanager
def no_port_free_to(port):
    """Gives the connections that take up every local port toward this one on 127.0.0.1."""
    taken = []

    def has_all():
        with suppress(OSError):  # a probe may have one of them for a moment
            while len(taken) < len(_PORTS):
                taken.append(unbound(port))
        return len(taken) == len(_PORTS)

    was = set_in_own_network("ipv4/ip_local_port_range", f"{_PORTS[0]} {_PORTS[-1]}")
    try:
        eventually(has_all)
        yield taken
    finally:
        set_in_own_network("ipv4/ip_local_port_range", was)
        for wire in taken:
            wire.close()

"""The listening sockets. Control holds them, so that no worker's death refuses a connection."""

import errno
import resource
import socket
import sys
from collections.abc import Collection

from stickylb import dialling, logs
from stickylb.proxy.listener import BACKLOG
from stickylb.settings import Listener, Settings

_SPARE_DESCRIPTORS = 4096  # for idle backend connections, probes and peers


class CannotStart(Exception):
    pass


def listen(listener: Listener, key: str, copies: int = 1) -> list[socket.socket]:
    """A socket for each worker, among which the kernel spreads connections.

    The first is bound without SO_REUSEPORT, so it fails if anything has the port, even another
    stickylb. Only then is it opened to the rest.
    """
    first = _bind(listener, key, socket.SOCK_STREAM, share=False)
    if copies > 1:
        first.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    return [first] + [_bind(listener, key, socket.SOCK_STREAM, True) for _ in range(copies - 1)]


def cluster_port(listener: Listener) -> tuple[socket.socket, socket.socket]:
    udp = _bind(listener, "cluster.listen", socket.SOCK_DGRAM, share=False)
    return udp, listen(listener, "cluster.listen")[0]


def _bind(listener: Listener, key: str, kind: socket.SocketKind, share: bool) -> socket.socket:
    host = listener.host or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
    try:
        family, *_, where = min(socket.getaddrinfo(host, listener.port, type=kind))
        sock = socket.socket(family, kind)
        if family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, bool(listener.host))
        if share:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if kind == socket.SOCK_STREAM:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(where)
        if kind == socket.SOCK_STREAM:
            sock.listen(BACKLOG)
    except OSError as error:
        mend = {
            errno.EADDRINUSE: f"; stop what is using it, or change `{key}`",
            errno.EACCES: "; a port below 1024 needs root or CAP_NET_BIND_SERVICE",
            errno.EADDRNOTAVAIL: f"; `{key}` must be an address of this machine",
        }.get(error.errno or 0, "")
        raise CannotStart(
            f"cannot listen on {listener}: {dialling.describe(error)}{mend}"
        ) from None
    return sock


def raise_descriptor_limit(settings: Settings, workers: Collection[int] = ()) -> None:
    """Fit `limits.connections`, in this process and in those with the given ids."""
    each = -(-settings.limits.connections // settings.workers)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * each + _SPARE_DESCRIPTORS
    limit = max(soft, wanted if hard == resource.RLIM_INFINITY else min(wanted, hard))
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
        if sys.platform == "linux":
            for pid in workers:
                resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, hard))
    except (OSError, ValueError):  # macOS has a further cap of its own
        limit = soft
    if limit < 2 * each and not workers:
        message = (
            "the descriptor limit is below two for each of limits.connections; "
            "lower that, or raise the hard limit (ulimit -Hn, LimitNOFILE)"
        )
        logs.log("warning", message, descriptors=limit, connections_per_worker=each)


def local_address_toward(ip: str) -> str | None:
    """Asks the routing table. Nothing is sent."""
    with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_DGRAM) as sock:
        return None if sock.connect_ex((ip, 9)) else str(sock.getsockname()[0])

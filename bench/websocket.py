"""Both ends of a WebSocket or TCP echo. `python -m bench.websocket PORT...` is the origin.

Together the two ends make as many system calls as the proxy between them, so they add as little
as they can: bare epoll, and one message whose frames are built once. A frame is small enough
to cross loopback whole, and anything else that arrives counts as an error.
"""

import base64
import hashlib
import os
import re
import select
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from bench.instance import Instance
from bench.report import Run, percentiles
from bench.rig import Fault

MESSAGE = bytes(range(100))
MASK = b"\x37\xfa\x21\x3d"
# RFC 6455, section 5.2: final binary frames, of which the client's is masked.
SENT = bytes([0x82, 0x80 | len(MESSAGE), *MASK, *(b ^ MASK[i % 4] for i, b in enumerate(MESSAGE))])
ECHOED = bytes([0x82, len(MESSAGE)]) + MESSAGE
HANDSHAKE = (
    b"GET /ws HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: c3RpY2t5bGIgYmVuY2ghIQ==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)
SLOW = "/slow"  # the origin reads a request for this, and never answers
SLOW_COUNT = "/count"  # answered with the number of those so far


@contextmanager
def connected(instance: Instance, count: int) -> Iterator[list[socket.socket]]:
    with ExitStack() as stack:
        yield [stack.enter_context(_connect(instance)) for _ in range(count)]


def _connect(instance: Instance) -> socket.socket:
    host, _, port = instance.place.address.partition(":")
    return socket.create_connection((host, int(port)), timeout=10)


@contextmanager
def opened(
    instance: Instance, count: int, request: bytes = HANDSHAKE, status: int = 101
) -> Iterator[list[socket.socket]]:
    """Connections that have each sent `request` and read the start of a reply with `status`."""
    with ExitStack() as stack:
        clients = []
        for _ in range(count):
            client = stack.enter_context(_connect(instance))
            client.sendall(request)
            head = b""
            while b"\r\n\r\n" not in head and (data := client.recv(4096)):
                head += data
            if not head.startswith(b"HTTP/1.1 %d" % status):
                raise Fault(f"expected status {status}, got {head[:40]!r}")
            clients.append(client)
        yield clients


def echo_load(instance: Instance, seconds: float) -> Run:
    with opened(instance, 64) as clients:
        return _echo(instance, seconds, clients, SENT, ECHOED)


def bare_echo_load(instance: Instance, seconds: float) -> Run:
    with connected(instance, 64) as clients:
        for client in clients:  # so that, as after a handshake, the backend is dialled already
            client.sendall(MESSAGE)
            if (data := client.recv(256)) != MESSAGE:
                raise Fault(f"expected the echo, got {data[:40]!r}")
        return _echo(instance, seconds, clients, MESSAGE, MESSAGE)


def _echo(
    instance: Instance, seconds: float, clients: list[socket.socket], sent: bytes, echoed: bytes
) -> Run:
    """Keeps one message in flight on each connection."""
    read, write, clock = os.read, os.write, time.perf_counter
    with select.epoll() as poller:
        meter = instance.meter()
        latencies: list[float] = []
        sent_at = {}
        start = now = clock()
        for client in clients:
            poller.register(client, select.EPOLLIN)
            sent_at[client.fileno()] = clock()
            client.sendall(sent)
        while sent_at:
            events = poller.poll(5, 64)
            if not events:
                raise Fault(f"{len(sent_at)} messages were never echoed")
            more = now - start < seconds
            for fd, _ in events:
                if (data := read(fd, 256)) != echoed:
                    raise Fault(f"expected the echo, got {data[:40]!r}")
                now = clock()
                latencies.append(now - sent_at[fd])
                if more:
                    sent_at[fd] = now
                    write(fd, sent)
                else:
                    del sent_at[fd]
        figures = meter.read(len(latencies))
    figures["rate"] = len(latencies) / (now - start)
    return Run(figures | percentiles(latencies))


def _answer(head: bytes) -> bytes:
    """Accepts a handshake (RFC 6455, section 4.2.2), and answers the rest like /health."""
    headers = {name.lower(): value for name, value in re.findall(rb"\n([\w-]+): *([^\r]*)", head)}
    if key := headers.get(b"sec-websocket-key"):
        digest = hashlib.sha1(key + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest()
        return (
            b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Accept: %b\r\n\r\n" % base64.b64encode(digest)
        )
    return _ok(b"for " + headers.get(b"x-forwarded-for", b""))


def _ok(body: bytes) -> bytes:
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


def serve(ports: list[int]) -> None:
    read, write = os.read, os.write
    poller = select.epoll()
    servers = [socket.create_server(("127.0.0.1", port), backlog=4096) for port in ports]
    listeners = {server.fileno(): server for server in servers}
    for fd in listeners:
        poller.register(fd, select.EPOLLIN)
    unanswered = 0
    while True:
        for fd, _ in poller.poll(-1, 64):
            if fd in listeners:
                poller.register(listeners[fd].accept()[0].detach(), select.EPOLLIN)
                continue
            try:
                data = read(fd, 448)  # small enough for Python's fast allocator
                if data == SENT:
                    write(fd, ECHOED)
                    continue
                if data == MESSAGE:
                    write(fd, MESSAGE)
                    continue
                if data.startswith(b"GET "):
                    while not data.endswith(b"\r\n\r\n") and (rest := read(fd, 4096)):
                        data += rest
                    path = data.split(b" ", 2)[1].decode()
                    if path == SLOW:
                        unanswered += 1
                    else:
                        write(fd, _ok(b"%d" % unanswered) if path == SLOW_COUNT else _answer(data))
                    continue
            except ConnectionError:
                pass
            os.close(fd)


if __name__ == "__main__":
    serve([int(port) for port in sys.argv[1:]])

"""Raw, blocking sockets, so that one test can play both the client and the backend."""

import socket
import ssl
import struct
import time
from contextlib import suppress

import pytest

PATIENCE = 30  # only ends a test that has failed
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY = 4, 20


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return result


def unread_by_peer(sock):
    """The bytes that have reached the other end of a loopback connection, and wait to be read."""
    # sock_diag(7) finds the one socket. /proc/net/tcp lists them all, which is slow beside other
    # tests, and skips rows while sockets come and go.
    (host, port), (our_host, our_port) = sock.getpeername(), sock.getsockname()
    which = struct.pack("!HH16s16s", port, our_port, *map(socket.inet_aton, (host, our_host)))
    query = struct.pack("BBxxi36sIq", socket.AF_INET, socket.IPPROTO_TCP, -1, which, 0, -1)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(struct.pack("IHH8x", 16 + len(query), _SOCK_DIAG_BY_FAMILY, 1) + query)
        kind, unread = struct.unpack_from("4xH66xI", kernel.recv(4096))
    assert kind == _SOCK_DIAG_BY_FAMILY
    return unread


class Wire:
    """One end of a connection."""

    def __init__(self, sock):
        self.socket, self._unread = sock, bytearray()
        sock.settimeout(PATIENCE)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    def to(cls, port, source="127.0.0.1"):
        return cls(socket.create_connection(("127.0.0.1", port), PATIENCE, (source, 0)))

    def secure(self, context, name="localhost"):
        self.socket = context.wrap_socket(self.socket, server_hostname=name)
        return self

    def send(self, data):
        self.socket.sendall(data)
        return self

    def flood(self, most=256 << 20):
        """Send zeros until the other end takes no more, and return how many it took."""
        sent, block = 0, bytes(65536)
        self.socket.settimeout(0.2)
        with suppress(TimeoutError):
            while sent < most:
                sent += self.socket.send(block)
        self.socket.settimeout(PATIENCE)
        return sent

    def read_slowly(self, size, seconds):
        """Take so much from the socket at an even pace. It is kept for the next read."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)  # or it would grow
        for _ in range(100):
            self._fill(size // 100)
            time.sleep(seconds / 100)

    def _fill(self, most=1 << 20):
        data = self.socket.recv(most)
        self._unread += data
        return data

    def read(self, size):
        """Fewer bytes only if the connection ends."""
        while len(self._unread) < size and self._fill():
            pass
        data = bytes(self._unread[:size])
        del self._unread[:size]
        return data

    def through(self, mark):
        while mark not in self._unread:
            assert self._fill(), f"the connection ended after {bytes(self._unread[-500:])}"
        return self.read(self._unread.index(mark) + len(mark))

    def head(self):
        return self.through(b"\r\n\r\n")

    def expect(self, data):
        assert self.read(len(data)) == data
        return self

    def chunked(self):
        """A chunked body, and its trailers."""
        body, trailers = bytearray(), b""
        while size := int(self.through(b"\r\n"), 16):
            body += self.read(size)
            self.expect(b"\r\n")
        while (line := self.through(b"\r\n")) != b"\r\n":
            trailers += line
        return bytes(body), trailers

    def rest(self):
        """All that comes until an orderly close."""
        while self._fill():
            pass
        return self.read(len(self._unread))

    def ended(self):
        """All that comes until a close or a reset."""
        with suppress(ConnectionError, ssl.SSLEOFError):
            return self.rest()
        return self.read(len(self._unread))

    def expect_reset(self):
        with pytest.raises(ConnectionResetError):
            self.rest()

    def refusal(self):
        """The status and the reason of the balancer's own response, which ends the connection."""
        head, body = self.head(), self.rest()
        assert b"\r\nContent-Length: %d\r\nConnection: close\r\n" % len(body) in head
        return int(head[9:12]), body.decode().removesuffix("\n")

    def half_close(self):
        self.socket.shutdown(socket.SHUT_WR)

    def close(self):
        self.socket.close()

    def reset(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()


class Origin:
    """A backend that does only what the test tells it to."""

    def __init__(self, path=None, tls=None, listening=True):
        self.socket = socket.socket(socket.AF_UNIX if path else socket.AF_INET)
        self.socket.bind(str(path) if path else ("127.0.0.1", 0))
        if listening:
            self.socket.listen(128)
        self.port = None if path else self.socket.getsockname()[1]
        scheme = "https://" if tls else ""
        self.address = f"unix:{path}" if path else f"{scheme}127.0.0.1:{self.port}"
        self._tls, self.wires = tls, []

    def accept(self):
        self.socket.settimeout(PATIENCE)
        self.wires.append(wire := Wire(self.socket.accept()[0]))
        if self._tls:
            wire.socket = self._tls.wrap_socket(wire.socket, server_side=True)
        return wire

    def asked(self):
        """A new connection, with a request's head taken from it."""
        wire = self.accept()
        wire.head()
        return wire

    def was_dialled(self):
        """Whether a connection is waiting to be accepted."""
        self.socket.setblocking(False)
        try:
            self.wires.append(Wire(self.socket.accept()[0]))
        except BlockingIOError:
            return False
        return True

    def close(self):
        for each in (self.socket, *self.wires):
            each.close()

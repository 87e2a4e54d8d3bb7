"""A scripted backend that records every byte. It runs in the client's thread, when stepped."""

import selectors
import socket
from contextlib import suppress

from tests.differential import lenient
from tests.differential.messages import OK, SECOND_OK

NUDGE_LINE = b"GET /nudge HTTP/1.1\r\n"


class Peer:
    """One end of a connection, with all that it has received."""

    def __init__(self, sock):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self.received = sock, b""
        self.ended = self.was_reset = False

    def receive(self):
        try:
            data = self.socket.recv(65536)
        except ConnectionError:
            data, self.was_reset = b"", True
        self.received += data
        self.ended = not data
        return data

    def send(self, data):
        # A proxy that refuses a message is free to hang up at any point.
        with suppress(ConnectionError):
            self.socket.sendall(data)


class Connection(Peer):
    def __init__(self, sock):
        super().__init__(sock)
        self.requests, self._unread = [], b""
        self._continued = self._switched = self._finished = False

    def serve(self, message):
        data = self.receive()
        self._unread += data
        while not (self._switched or self._finished) and (read := lenient.request(self._unread)):
            if read.body is None:
                if read.headers.get(b"expect") == b"100-continue" and not self._continued:
                    self._continued = True
                    self.send(b"HTTP/1.1 100 Continue\r\n\r\n")
                break
            self.requests.append(read)
            self._unread = read.rest
            self._answer(read, message)
        if self._switched:
            # What a tunnel carries is not HTTP, so it is kept from the checks on framing.
            self.received = self.received.removesuffix(self._unread)
            self.send(self._unread.upper())
            self._unread = b""

    def _answer(self, read, message):
        if read.method_and_target == (b"GET", b"/second"):
            self.send(SECOND_OK)
        elif self.received.startswith(NUDGE_LINE):
            self.send(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
        elif message.tunnel and b"upgrade" not in read.headers:
            self.send(OK)
        else:
            self.send(message.response)
            self._switched = message.tunnel
            if message.closes:
                self.finish()

    def finish(self):
        """Only the sending side closes, so that whatever else the proxy sends is recorded."""
        self._finished = True
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)


class Backend:
    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.message, self.connections = None, []

    def step(self, timeout, client=None):
        """Deal with what has arrived here or at `client`, and say whether anything had."""
        with selectors.PollSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            for peer in (*self.connections, client):
                if peer is not None and not peer.ended:
                    selector.register(peer.socket, selectors.EVENT_READ, peer)
            ready = [key.data for key, _ in selector.select(timeout)]
        for peer in ready:
            if peer is None:
                self.connections.append(Connection(self._listener.accept()[0]))
            elif peer is client:
                peer.receive()
            else:
                peer.serve(self.message)
                if peer.ended:
                    peer.socket.close()
        return bool(ready)

    def finish(self):
        """Hang up on the proxy, and say whether it has closed every connection in its turn."""
        while self.step(0):
            pass
        for connection in self.connections:
            connection.finish()
        return all(connection.ended for connection in self.connections)

    def forget(self):
        """The connections that carried anything, which leaves out probes and nudges."""
        connections, self.connections = self.connections, []
        for connection in connections:
            connection.socket.close()
        return [c for c in connections if c.received and not c.received.startswith(NUDGE_LINE)]

    def close(self):
        self.forget()
        self._listener.close()

"""Plays the client and the backends of one worker, and notes all that the worker does.

Nothing here waits for a while to see whether more comes. Each exchange is made so that the worker
ends it, and so an outcome does not depend on how fast the machine is.
"""

import re
import select
import socket
import time
from contextlib import suppress
from typing import NamedTuple

from stickylb.holds.visits import Seen
from stickylb.ipc.messages import CatchUp, Confirm, Visits, Waited
from tests.harness.stage import OK, closing
from tests.harness.wire import PATIENCE

# This may follow a request, to end whatever that left open and to show what it left behind.
LAST = b"GET /last HTTP/1.1\r\nHost: h\r\nConnection: close\r\nX-Last: 1\r\n\r\n"
_LAST_ANSWER = b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\nConnection: close\r\n\r\nlast"
_SEPARATOR = "127.255.255.253"  # a client whose line in the log follows those of each exchange
_CHUNKED = b"\r\nTransfer-Encoding: chunked\r\n"
_CHUNK_SIZE = re.compile(rb"([0-9a-f]+)\r\n")
_TRAILERS = re.compile(rb"(?:[^\r\n]+\r\n)*\r\n")


class Exchange(NamedTuple):
    request: bytes  # If it does not ask for a close, it must end with LAST.
    response: bytes = closing(OK)
    source: str = "127.0.0.1"
    stays: bool = False  # The backend keeps its connection open after the response.


class Outcome(NamedTuple):
    to_backends: list  # each whole request, with its backend and its turn on that connection
    to_client: bytes
    is_reset: bool
    log: list


def dechunked(data):
    """The body that `data` begins with, and all after its last chunk, or None if that is absent."""
    body, at = b"", 0
    while line := _CHUNK_SIZE.match(data, at):
        if not (size := int(line[1], 16)):
            return body, data[line.end() :]
        body, at = body + data[line.end() :][:size], line.end() + size + 2
    return body + data[at:], None


def without_chunk_boundaries(data):
    head, blank, rest = data.partition(b"\r\n\r\n")
    if _CHUNKED in head + blank and not rest.startswith(b"HTTP/"):
        body, rest = dechunked(rest)
        blank += body + (b"<cut>" if rest is None else b"<end>")
    return head + blank + (without_chunk_boundaries(rest) if rest else b"")


def is_whole(request):
    """Of what a worker has sent. A body that has taken in all of LAST will get no longer."""
    head, blank, rest = request.partition(b"\r\n\r\n")
    if _CHUNKED in head + blank:
        body, after = dechunked(rest)
        return body.endswith(LAST[-14:]) if after is None else bool(_TRAILERS.match(after))
    length = re.search(rb"\r\ncontent-length: (\d+)", head, re.I)
    return bool(blank) and (not length or len(rest) >= int(length[1]) or rest.endswith(LAST[-14:]))


class _Connection:
    """From the worker to a backend."""

    def __init__(self, backend):
        self.backend, self.unread, self.turns, self.is_open = backend, b"", 0, True


class Player:
    def __init__(self, stage):
        self.stage, self._connections, self._visits = stage, {}, set()
        self._origins = {}

    def origins(self, count):
        """So many new backends, which a pool names A, B, C and so on."""
        origins = [self.stage.origin() for _ in range(count)]
        self._origins |= {each.socket: "ABCDEFGH"[at] for at, each in enumerate(origins)}
        return origins

    def outcomes(self, exchanges):
        known = len(self.stage.logged("request"))
        outcomes = [self._play(exchange) for exchange in exchanges]
        waiting = iter(outcomes)
        outcome = next(waiting)
        for line in self.stage.logged("request")[known:]:
            if line["client"] == _SEPARATOR:
                outcome = next(waiting, None)
            else:
                outcome.log.append(self._steady_fields(line))
        return outcomes

    def visits(self):
        """All since the last call, but for what depends on how they were spread over time."""
        self.stage.worker.beats(2)
        self.stage.settle()
        self._be_control()
        visits, self._visits = self._visits, set()
        # A slow request is also reported while it is open, before its key is issued or ended.
        changed = {key for key, _, seen in visits if seen >= Seen.ISSUED}
        return {
            (key, token, Seen.REQUEST if seen is Seen.REQUESTS else seen)
            for key, token, seen in visits
            if seen > Seen.ACTIVE or (seen is not Seen.ACTIVE and key not in changed)
        }

    def close(self):
        for connection in self._connections:
            connection.close()
        self.stage.close()

    def _play(self, exchange):
        asked, received, is_reset = [], b"", False
        with self._connect(0, exchange.source) as client:
            client.sendall(exchange.request)
            try:
                while True:
                    if self._serve(exchange, asked, client):
                        if not (data := client.recv(1 << 20)):
                            break
                        received += data
            except ConnectionResetError:
                is_reset = bool(received)  # with no answer, it depends on what had been read
        # The next exchange must find no used connection to a backend. The worker has seen these
        # closes by the time that it refuses the separator.
        for sock in [sock for sock, each in self._connections.items() if each.turns]:
            del self._connections[sock]
            sock.close()
        with self._connect(-1, _SEPARATOR) as separator:
            separator.sendall(b"\0")
            while separator.recv(1024):
                pass
        return Outcome(asked, self._steady(received), is_reset, [])

    def _connect(self, listener, source):
        address = "127.0.0.1", self.stage.ports[listener]
        return socket.create_connection(address, PATIENCE, (source, 0))

    def _serve(self, exchange, asked, client):
        """Waits for something to happen, and says whether the client can read."""
        sockets = [*self._origins, *self._connections, client]
        deadline = time.monotonic() + PATIENCE
        while not (ready := select.select(sockets, [], [], 0.002)[0]):
            assert time.monotonic() < deadline, f"the worker never ended {exchange}"
            self._be_control()
        for sock in ready:
            if sock in self._origins:
                self._connections[sock.accept()[0]] = _Connection(self._origins[sock])
            elif sock in self._connections:
                self._be_backend(sock, exchange, asked)
        return client in ready

    def _be_backend(self, sock, exchange, asked):
        connection, data = self._connections[sock], b""
        with suppress(ConnectionResetError):
            data = sock.recv(1 << 20)
        if not data:
            del self._connections[sock]
            sock.close()
        elif connection.is_open:
            connection.unread += data
            if is_whole(request := connection.unread):
                connection.unread, connection.turns = b"", connection.turns + 1
                is_first = not asked
                asked.append((connection.backend, connection.turns, self._steady(request)))
                with suppress(ConnectionError):
                    sock.sendall(exchange.response if is_first else _LAST_ANSWER)
                if not (is_first and exchange.stays):
                    connection.is_open = False
                    with suppress(OSError):
                        sock.shutdown(socket.SHUT_WR)

    def _be_control(self):
        while self.stage.worker.messages:
            message = self.stage.worker.messages.pop(0)
            if isinstance(message, Confirm | CatchUp):
                self.stage.worker.send(Waited(message.ticket, by_all=True))
            elif isinstance(message, Visits):
                self._visits.update(message.visits)

    def _steady(self, data):
        """Without what differs from one run to the next."""
        data = re.sub(rb"\r\nDate: \w{3}, [^\r]* GMT", b"\r\nDate: <now>", data)
        data = re.sub(rb"(?<=Id: )[0-9a-f]{32}(?=\r)", b"<id>", data)
        data = re.sub(rb"(127\.0\.0\.1:|X-Port: )%d\b" % self.stage.ports[0], rb"\1<port>", data)
        return without_chunk_boundaries(data)

    def _steady_fields(self, line):
        fields = {name: "<time>" if name.endswith("seconds") else x for name, x in line.items()}
        if re.fullmatch("[0-9a-f]{32}", fields.get("request_id", "")):
            fields["request_id"] = "<id>"
        # Whether the next request meets a backend's close, and so is sent again, is a race.
        if fields.get("path") == "/last":
            del fields["retries"]
        return fields

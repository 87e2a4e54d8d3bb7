"""Sends messages through a proxy, one at a time, and records what came of each."""

import socket
import time
from typing import NamedTuple

from tests.differential import lenient
from tests.differential.backend import NUDGE_LINE, Peer
from tests.differential.messages import SECOND, SECOND_ANSWER, Message, request
from tests.harness.wire import PATIENCE

PING = b"ping"


class Outcome(NamedTuple):
    message: Message
    requests: list[lenient.Read]  # These reached the backend whole.
    response: lenient.Read | None
    to_backend: list[bytes]  # There is one for each connection.
    to_client: bytes
    hung: bool

    @property
    def shortfall(self):
        """Why the message does not count as passed, or None."""
        message, response = self.message, self.response
        if response is None:
            return "no answer"
        if response.status != message.status:
            return f"status {response.status}"
        if response.body is None:
            return "a cut answer"
        if response.body != message.response_body:
            return f"the client got {response.body[:40]!r}"
        if not self.requests:
            return "the backend got no request"
        if self.requests[0].body != message.request_body:
            return f"the backend got {self.requests[0].body[:40]!r}"
        if message.tunnel and response.rest != PING.upper():
            return "no tunnel"
        if message.second and SECOND_ANSWER not in response.rest:
            return "no second answer"
        return None

    @property
    def passed(self):
        return self.shortfall is None

    def __str__(self):
        return ("passes" if self.passed else f"no ({self.shortfall})") + " and hangs" * self.hung


class Client:
    def __init__(self, port, backend, nudges=False):
        self._port, self._backend, self._patience = port, backend, PATIENCE
        self._nudges = nudges

    def outcome(self, message):
        outcome = self._exchange(message)
        if not outcome.passed:
            # A proxy that gave up on the backend would seem to refuse every later message.
            plain = self._exchange(request())
            assert plain.passed, f"after {message.name}, a plain request gets: {plain}"
        return outcome

    def _exchange(self, message):
        backend, self._hung = self._backend, False
        backend.message = message
        with socket.create_connection(("127.0.0.1", self._port), PATIENCE) as sock:
            peer = Peer(sock)
            response = self._converse(peer, message)
        # Once the proxy has closed its connections, none can carry over to the next message.
        if self._nudges and not backend.finish():
            self._nudge()
        self._until(backend.finish)
        connections = backend.forget()
        requests = [read for connection in connections for read in connection.requests]
        to_backend = [connection.received for connection in connections]
        return Outcome(message, requests, response, to_backend, peer.received, self._hung)

    def _nudge(self):
        """Make a proxy look at its idle connections now, which it might leave to its next sweep."""
        with socket.create_connection(("127.0.0.1", self._port), PATIENCE) as sock:
            peer = Peer(sock)
            peer.send(NUDGE_LINE + b"Host: app.test\r\n\r\n")
            self._until(lambda: b"\r\n\r\n" in peer.received, peer)

    def _converse(self, peer, message):
        def response():
            closed = peer.ended and not peer.was_reset
            return lenient.response(peer.received, message.to_head, closed)

        def is_answered():
            return (read := response()) is not None and read.body is not None

        peer.send(message.request + SECOND * message.pipelined)
        if message.held:
            self._until(lambda: b"\r\n\r\n" in peer.received, peer)
            peer.send(message.held)
        self._until(is_answered, peer)
        if not is_answered():
            return response()
        if response().status != 101:
            if not message.pipelined and response().headers.get(b"connection") != b"close":
                peer.send(SECOND)
            self._until(lambda: peer.ended, peer)
        elif message.tunnel:
            peer.send(PING)
            self._until(lambda: len(response().rest) >= len(PING), peer)
        return response()

    def _until(self, condition, peer=None):
        deadline = time.monotonic() + self._patience
        while not (condition() or (peer and peer.ended)):
            if time.monotonic() > deadline:
                # No proxy should hang. If one does, many more long waits would bury the report.
                self._hung, self._patience = True, 1
                return
            self._backend.step(0.1, peer)

"""The sockets that one worker accepts on, as snapshots add, change and take them away."""

import asyncio
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from stickylb.ipc.snapshot import Listener
from stickylb.proxy.admission import Admission
from stickylb.proxy.client_limits import Claim, ClientLimits
from stickylb.proxy.listener import Acceptor
from stickylb.proxy.routes import Routes
from stickylb.proxy_protocol import Ends

Serve = Callable[[Listener, Routes, Ends | None, Claim | None], asyncio.Protocol]


def kind(listener: Listener) -> tuple[object, ...]:
    """The settings that a connection takes from its listener once, when it is accepted."""
    greeting = bool(listener.certificates), listener.proxies is None, listener.tcp is None
    return listener.name, *greeting, listener.redirect, listener.https_port


@dataclass
class _Binding:
    """A listener, with the routes from the same snapshot. A listener refers to its route by a
    number that is valid only among those routes, and a handshake may outlast the snapshot."""

    listener: Listener
    routes: Routes
    _serve: Serve

    def serve(self, listener: Listener, ends: Ends | None, claim: Claim | None) -> asyncio.Protocol:
        return self._serve(listener, self.routes, ends, claim)


class Acceptors:
    def __init__(
        self,
        admission: Admission,
        limits: ClientLimits,
        serve: Serve,
        free_descriptors: Callable[[], None],
    ) -> None:
        self._admission, self._serve, self._free_descriptors = admission, serve, free_descriptors
        self._limits = limits
        # By the number of each socket's descriptor.
        self._open: dict[int, tuple[Acceptor, _Binding]] = {}
        self._closed: list[Acceptor] = []  # kept until their last handshakes end
        self._starting: set[asyncio.Task[None]] = set()
        self._stopped = False

    def configure(
        self,
        listeners: Sequence[Listener],
        routes: Routes,
        wanted: Mapping[int, int],
        given: Mapping[int, socket.socket],
    ) -> None:
        """`wanted` maps each socket's number to its listener's. `given` has at least the sockets
        that are new."""
        old, self._open, spare = self._open, {}, dict(given)
        for number, index in () if self._stopped else wanted.items():
            listener = listeners[index]
            if number not in old:
                self._add(number, spare.pop(number), listener, routes)
                continue
            acceptor, binding = old.pop(number)
            if kind(binding.listener) == kind(listener):
                binding.listener, binding.routes = listener, routes
                acceptor.configure(listener)
                self._open[number] = acceptor, binding
            else:
                self._add(number, acceptor.release(), listener, routes)
                self._closed.append(acceptor)
        names = {listener.name for listener in listeners}
        for acceptor, binding in old.values():
            self._close(acceptor, for_good=binding.listener.name not in names)
        for sock in spare.values():
            sock.close()

    def _add(self, number: int, sock: socket.socket, listener: Listener, routes: Routes) -> None:
        binding = _Binding(listener, routes, self._serve)
        acceptor = Acceptor(
            listener,
            sock,
            binding.serve,
            self._has_room,
            self._free_descriptors,
            self._limits.claim,
        )
        self._open[number] = acceptor, binding
        self._starting.add(task := asyncio.create_task(acceptor.start()))
        task.add_done_callback(self._starting.discard)

    def _close(self, acceptor: Acceptor, for_good: bool) -> None:
        if for_good:
            acceptor.stop()
        else:
            acceptor.release().close()
        self._closed = [acceptor, *(each for each in self._closed if each.greeting)]

    def stop(self, for_good: bool) -> None:
        """Stop accepting. If the sockets are closing `for_good`, first accept the connections in
        their listen queues. Otherwise leave those to other workers."""
        self._stopped = True
        while self._open:
            self._close(self._open.popitem()[1][0], for_good)

    @property
    def greeting(self) -> int:
        """How many connections have been accepted, but have yet to finish their handshake."""
        acceptors = (*(acceptor for acceptor, _ in self._open.values()), *self._closed)
        return sum(len(acceptor.greeting) for acceptor in acceptors)

    def _has_room(self) -> bool:
        """Whether to admit a connection that needs a handshake. The check comes first, as a
        handshake costs too much to spend on a connection that is then refused."""
        return self._admission.admits(ahead=self.greeting)

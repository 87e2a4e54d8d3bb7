"""Requests that wait for the same thing, with their clients taking turns."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

W = TypeVar("W")


class Line(Generic[W]):
    """A fair queue. Each client's requests keep their order, and after each is served the client
    goes to the back.

    So a client's next request waits for at most one request of each other client, however many
    those have sent.
    """

    def __init__(self) -> None:
        # The clients in order of turn. Each has its requests, and when it began to wait for its
        # turn.
        self._clients: OrderedDict[bytes, tuple[OrderedDict[W, None], float]] = OrderedDict()
        # The clients with one request, those with two, and so on.
        self._by_count: list[dict[bytes, None]] = []
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[W]:
        return (each for requests, _ in self._clients.values() for each in requests)

    @property
    def turn(self) -> float:
        """When the next client began to wait for its turn. Zero if the line is empty."""
        return next(iter(self._clients.values()))[1] if self._clients else 0.0

    def add(self, client: bytes, request: W, now: float) -> None:
        if client not in self._clients:
            self._clients[client] = OrderedDict(), now
        requests = self._clients[client][0]
        requests[request] = None
        self._recount(client, len(requests) - 1, len(requests))

    def remove(self, client: bytes, request: W) -> None:
        requests = self._clients[client][0]
        del requests[request]
        if not requests:
            del self._clients[client]
        self._recount(client, len(requests) + 1, len(requests))

    def take_turn(self, now: float) -> W:
        """Move the next client to the back, and return its first request, which the caller must
        remove."""
        client, (requests, _) = self._clients.popitem(last=False)
        self._clients[client] = requests, now
        return next(iter(requests))

    def last_of_the_greediest(self) -> W:
        """The latest request of the client that has the most requests."""
        return next(reversed(self._clients[next(reversed(self._by_count[-1]))][0]))

    def _recount(self, client: bytes, was: int, count: int) -> None:
        by_count = self._by_count
        self._length += count - was
        if was:
            del by_count[was - 1][client]
        if count > len(by_count):
            by_count.append({})
        if count:
            by_count[count - 1][client] = None
        if not by_count[-1]:
            by_count.pop()

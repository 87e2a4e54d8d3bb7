"""The hash ring: an immutable value that knows nothing of health.

The formula is released and never changes (docs/routing.md). Points are sorted by position,
then by name. A key belongs to the first point at or after its position, wrapping round.
"""

import json
import math
from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from heapq import merge
from itertools import chain, compress, count, repeat
from operator import itemgetter
from typing import Self

import mmh3
from sortedcontainers import SortedList

SIZE = 2**32
DEFAULT_VNODES = 4096
_OWNER_BITS = 16
_SECTOR_BITS = 22  # so that a ring has 1,024 sectors
_POINTS_AT_ONCE = 100_000
_MOST_SEARCHES = 32  # for the points of more backends, one pass over all the points is quicker


def position(text: str) -> int:
    """Where `text` falls on the ring."""
    # Bytes that were not UTF-8 on the wire are hashed as the bytes they were.
    return mmh3.hash(text.encode("utf-8", "surrogateescape"), 0, False)


def point_count(weight: float, vnodes: int) -> int:
    return round(weight * vnodes)


def points(name: str, how_many: int) -> Iterator[int]:
    return (position(f"{name}#{i}") for i in range(how_many))


class Ring:
    """Backends placed on a circle of 2**32 positions.

    >>> ring = Ring(["web-1", "web-2", "web-3", "web-4"])
    >>> ring.preference("203.0.113.7")
    ['web-2', 'web-1', 'web-3', 'web-4']

    `backends` is some names, or a mapping of names to weights. A key is text, which is hashed,
    or an integer position.
    """

    __slots__ = ("_backends", "_names", "_numbers", "_owners", "_positions", "_sectors")

    def __init__(
        self, backends: Iterable[str] | Mapping[str, float], *, vnodes: int = DEFAULT_VNODES
    ) -> None:
        if isinstance(backends, str):
            raise TypeError("backends must be a collection of names, not one string")
        weights = backends if isinstance(backends, Mapping) else dict.fromkeys(backends, 1)
        for name, weight in weights.items():
            if not math.isfinite(weight) or point_count(weight, vnodes) < 1:
                raise ValueError(f"{name!r} has no points at weight {weight} and {vnodes} vnodes")
        self._place({name: points(name, point_count(w, vnodes)) for name, w in weights.items()})

    @classmethod
    def from_points(cls, backends: Mapping[str, Iterable[int]]) -> Self:
        """A ring with each backend at exactly the given positions."""
        ring = cls.__new__(cls)
        ring._place(backends)
        return ring

    def _place(self, backends: Mapping[str, Iterable[int]]) -> None:
        numbers = {name: number for number, name in enumerate(backends)}
        self._set(numbers, *_sorted_points(backends, numbers))

    def _set(
        self, numbers: dict[str, int], positions: Sequence[int], owners: Sequence[int]
    ) -> None:
        """`owners` has a backend's number for each position. A number says nothing of order."""
        self._numbers, self._positions, self._owners = numbers, positions, owners
        self._names = {number: name for name, number in numbers.items()}
        self._backends = tuple(sorted(numbers))
        # Where each sector's points begin and end, for `owner_at` to fill in as it needs them.
        self._sectors: list[tuple[int, int] | None] = [None] * (SIZE >> _SECTOR_BITS)

    def __len__(self) -> int:
        """The number of points."""
        return len(self._positions)

    def __repr__(self) -> str:
        return f"<Ring of {len(self._names)} backends, {len(self)} points>"

    @property
    def backends(self) -> tuple[str, ...]:
        """The names, sorted."""
        return self._backends

    @staticmethod
    def position(key: str) -> int:
        """Where a key falls, from 0 to 2**32 - 1."""
        return position(key)

    def owner(self, key: str | int) -> str:
        """The backend that the key belongs to. Raises LookupError if the ring is empty."""
        if not self._positions:
            raise LookupError("the ring has no backends")
        return self._names[self._owners[self._index(key) % len(self._positions)]]

    def preference(self, key: str | int) -> list[str]:
        """Every backend, in the order that the key would fall back on them."""
        return list(walk(self, key))

    def shares(self) -> dict[str, float]:
        """The exact fraction of all positions that each backend owns."""
        lengths = dict.fromkeys(self._names, 0)
        if self._positions:
            previous = self._positions[-1] - SIZE
            for end, owner in zip(self._positions, self._owners, strict=True):
                lengths[owner] += end - previous
                previous = end
        return {name: lengths[self._numbers[name]] / SIZE for name in self._backends}

    def _index(self, key: str | int) -> int:
        if isinstance(key, str):
            key = position(key)
        elif not 0 <= key < SIZE:
            raise ValueError(f"position {key} is outside 0 to 2**32 - 1")
        return bisect_left(self._positions, key)


# What follows serves the balancer, and is kept off the class so as not to be released with it.


def owner_at(ring: Ring, position: int) -> str:
    """`Ring.owner` without its checks, for the request path."""
    positions, sector = ring._positions, position >> _SECTOR_BITS
    # Each step of a search is dear in shared memory, so it is kept to the position's own sector.
    if (bounds := ring._sectors[sector]) is None:
        first = bisect_left(positions, sector << _SECTOR_BITS)
        last = bisect_left(positions, sector + 1 << _SECTOR_BITS)
        bounds = ring._sectors[sector] = first, last
    index = bisect_left(positions, position, bounds[0], bounds[1])
    return ring._names[ring._owners[index % len(positions)]]


def walk(ring: Ring, key: str | int) -> Iterator[str]:
    """The key's preference list, found only as far as it is read."""
    start, owners, names = ring._index(key), ring._owners, ring._names
    seen = set()
    for index in chain(range(start, len(owners)), range(start)):
        owner = owners[index]
        if owner not in seen:
            seen.add(owner)
            yield names[owner]
            if len(seen) == len(names):
                return


def arcs(ring: Ring, among: Collection[str], start: int = 0) -> Iterator[tuple[int, str]]:
    """(last position, owner) of each arc from `start` on, were only `among` on the ring."""
    names, positions, owners = ring._names, ring._positions, ring._owners
    for index in range(bisect_left(positions, start), len(positions)):
        if (name := names[owners[index]]) in among:
            yield positions[index], name
    if first := next((names[owner] for owner in owners if names[owner] in among), None):
        yield SIZE - 1, first


def stretches(ring: Ring, among: Collection[str], name: str) -> Iterator[tuple[int, int]]:
    """The first and last position of each arc that `name`, one of `among`, owns."""
    names, positions, owners = ring._names, ring._positions, ring._owners
    for index in _find(bytes(_view(owners)), ring._numbers[name]):
        before = index - 1
        while names[owners[before]] not in among:
            before -= 1
        if before < 0:
            yield positions[before] + 1, SIZE - 1
        yield positions[before] + 1 if before >= 0 else 0, positions[index]


def edited(ring: Ring, remove: Collection[str], add: Mapping[str, Iterable[int]]) -> Ring:
    """`ring` with some of its backends taken off, and then some that it lacks put on.

    The others keep their numbers, so all that lies between the changed points is a plain copy.
    """
    kept = {name: number for name, number in ring._numbers.items() if name not in remove}
    if not kept:
        return Ring.from_points(add)
    taken = set(kept.values())
    if len(remove) > _MOST_SEARCHES:
        stays = bytes(map(taken.__contains__, ring._owners))
        left = array("I", compress(ring._positions, stays))
        ring, remove = _assemble(kept, left, array("H", compress(ring._owners, stays))), ()
    new = dict(zip(add, (number for number in count() if number not in taken), strict=False))
    newcomers = {number: name for name, number in new.items()}
    packed = bytes(_view(ring._owners))
    # Each change is the index in the old ring where it falls, and the point to put there, if any.
    cuts = [zip(_find(packed, ring._numbers[name]), repeat(None)) for name in remove]
    insertions = (
        (_index_for(ring, point, newcomers[owner]), (point, owner))
        for point, owner in zip(*_sorted_points(add, new), strict=True)
    )
    positions, owners, done = array("I"), array("H"), 0
    changes = merge(insertions, *cuts, [(len(ring), None)], key=itemgetter(0))
    for index, point in changes:
        positions.frombytes(_view(ring._positions)[4 * done : 4 * index])
        owners.frombytes(packed[2 * done : 2 * index])
        if point is not None:
            positions.append(point[0])
            owners.append(point[1])
        done = index + (point is None)
    return _assemble(kept | new, positions, owners)


def _find(owners: bytes, number: int) -> Iterator[int]:
    """The index of each point of one backend."""
    needle, at = array("H", [number]).tobytes(), -1
    while (at := owners.find(needle, at + 1)) >= 0:
        if at % 2 == 0:
            yield at // 2


def _index_for(ring: Ring, point: int, name: str) -> int:
    index = bisect_left(ring._positions, point)
    while index < len(ring) and ring._positions[index] == point:
        if ring._names[ring._owners[index]] > name:
            break
        index += 1
    return index


def to_bytes(ring: Ring) -> bytes:
    """The ring in this machine's byte order, for `from_buffer` in another process."""
    size, numbers = array("I", [len(ring)]), json.dumps(ring._numbers).encode()
    return b"".join((size, _view(ring._positions), _view(ring._owners), numbers))


def from_buffer(buffer: memoryview) -> Ring:
    """A ring that reads its points in place, so that processes can share one copy."""
    size, body = buffer[:4].cast("I")[0], buffer[4:]
    positions, owners = body[: 4 * size].cast("I"), body[4 * size : 6 * size].cast("H")
    return _assemble(json.loads(bytes(body[6 * size :])), positions, owners)


def _view(numbers: Sequence[int]) -> memoryview:
    return memoryview(numbers).cast("B")  # type: ignore[arg-type]  # an array, or a view of one


def _assemble(numbers: dict[str, int], positions: Sequence[int], owners: Sequence[int]) -> Ring:
    ring = Ring.__new__(Ring)
    ring._set(numbers, positions, owners)
    return ring


def _sorted_points(
    backends: Mapping[str, Iterable[int]], numbers: Mapping[str, int]
) -> tuple[Sequence[int], Sequence[int]]:
    if len(backends) > 1 << _OWNER_BITS:
        raise ValueError(f"a ring takes at most {1 << _OWNER_BITS} backends")
    names = sorted(backends)
    own: list[Sequence[int]] = []
    for name in names:
        ascending = sorted(backends[name])
        if not ascending or ascending[0] < 0 or ascending[-1] >= SIZE:
            raise ValueError(f"{name!r} needs one or more points from 0 to 2**32 - 1")
        own.append(array("I", ascending))
    number_of_rank = [numbers[name] for name in names]
    # One sort of millions of points would hold the interpreter's lock for seconds, and stall the
    # probes on another thread. A SortedList takes them a batch at a time, and stays quick and
    # small by taking one stretch of the ring at a time.
    positions, owners = array("I"), array("H")
    stretch = -(-SIZE // (1 + sum(map(len, own)) // _POINTS_AT_ONCE))
    for start in range(0, SIZE, stretch):
        placed: SortedList[int] = SortedList()
        batch: list[int] = []
        for rank, its in enumerate(own):
            inside = its[bisect_left(its, start) : bisect_left(its, start + stretch)]
            batch += [point << _OWNER_BITS | rank for point in inside]
            if len(batch) >= _POINTS_AT_ONCE // 3:
                placed.update(batch)
                batch = []
        placed.update(batch)
        positions.extend([point >> _OWNER_BITS for point in placed])
        owners.extend([number_of_rank[point & (1 << _OWNER_BITS) - 1] for point in placed])
    return positions, owners

"""The hash ring: an immutable value that knows nothing of health.

The formula is released and never changes (docs/routing.md). Points are sorted by position,
then by name. A key belongs to the first point at or after its position, wrapping round.
"""

import math
from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress
from typing import Self

import mmh3
from sortedcontainers import SortedList

SIZE = 2**32
DEFAULT_VNODES = 4096
_OWNER_BITS = 16
_POINTS_AT_ONCE = 100_000


def position(text: str) -> int:
    """Where `text` falls on the ring."""
    # Bytes that were not UTF-8 on the wire are hashed as the bytes they were.
    return mmh3.hash(text.encode("utf-8", "surrogateescape"), 0, False)


def point_count(weight: float, vnodes: int) -> int:
    return round(weight * vnodes)


def points(name: str, count: int) -> Iterator[int]:
    return (position(f"{name}#{i}") for i in range(count))


class Ring:
    """Backends placed on a circle of 2**32 positions.

    >>> ring = Ring(["web-1", "web-2", "web-3", "web-4"])
    >>> ring.preference("203.0.113.7")
    ['web-2', 'web-1', 'web-3', 'web-4']

    `backends` is some names, or a mapping of names to weights. A key is text, which is hashed,
    or an integer position.
    """

    __slots__ = ("_names", "_owners", "_positions")
    _names: tuple[str, ...]
    _positions: Sequence[int]
    _owners: Sequence[int]  # for each position, an index into the sorted names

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
        self._names = tuple(sorted(backends))
        self._positions, self._owners = _sorted_points(backends, self._names)

    def __len__(self) -> int:
        """The number of points."""
        return len(self._positions)

    def __repr__(self) -> str:
        return f"<Ring of {len(self._names)} backends, {len(self)} points>"

    @property
    def backends(self) -> tuple[str, ...]:
        """The names, sorted."""
        return self._names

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
        lengths = [0] * len(self._names)
        if self._positions:
            previous = self._positions[-1] - SIZE
            for end, owner in zip(self._positions, self._owners, strict=True):
                lengths[owner] += end - previous
                previous = end
        return {name: length / SIZE for name, length in zip(self._names, lengths, strict=True)}

    def _index(self, key: str | int) -> int:
        if isinstance(key, str):
            key = position(key)
        elif not 0 <= key < SIZE:
            raise ValueError(f"position {key} is outside 0 to 2**32 - 1")
        return bisect_left(self._positions, key)


# What follows serves the balancer, and is kept off the class so as not to be released with it.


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
    packed = bytes(memoryview(owners))  # type: ignore[arg-type]
    needle, at = array("H", [names.index(name)]).tobytes(), -1
    while (at := packed.find(needle, at + 1)) >= 0:
        if at % 2:
            continue
        before = at // 2 - 1
        while names[owners[before]] not in among:
            before -= 1
        if before < 0:
            yield positions[before] + 1, SIZE - 1
        yield positions[before] + 1 if before >= 0 else 0, positions[at // 2]


def edited(ring: Ring, remove: Collection[str], add: Mapping[str, Iterable[int]]) -> Ring:
    """`ring` with some backends taken off and then some put on, hashing only those."""
    kept = set(ring._names).difference(remove)
    if not kept:
        return Ring.from_points(add)
    names = tuple(sorted(kept.union(add)))
    rank = {name: index for index, name in enumerate(names)}
    stays = [name in kept for name in ring._names]
    new_rank = [rank.get(name, 0) for name in ring._names]
    mask = bytes(map(stays.__getitem__, ring._owners))
    old_positions = array("I", compress(ring._positions, mask))
    old_owners = array("H", map(new_rank.__getitem__, compress(ring._owners, mask)))

    positions, owners, done = array("I"), array("H"), 0
    for point, owner in zip(*_sorted_points(add, names), strict=True):
        at = bisect_left(old_positions, point, done)
        while at < len(old_positions) and old_positions[at] == point and old_owners[at] < owner:
            at += 1
        positions += old_positions[done:at]
        owners += old_owners[done:at]
        positions.append(point)
        owners.append(owner)
        done = at
    return _assemble(names, positions + old_positions[done:], owners + old_owners[done:])


def to_bytes(ring: Ring) -> bytes:
    """The points in this machine's byte order, for `from_buffer` in another process."""
    return b"".join((array("I", ring._positions), array("H", ring._owners)))


def from_buffer(names: Sequence[str], buffer: memoryview) -> Ring:
    """A ring that reads its points in place, so that processes can share one copy."""
    split = len(buffer) // 6 * 4
    return _assemble(tuple(names), buffer[:split].cast("I"), buffer[split:].cast("H"))


def _assemble(names: tuple[str, ...], positions: Sequence[int], owners: Sequence[int]) -> Ring:
    ring = Ring.__new__(Ring)
    ring._names, ring._positions, ring._owners = names, positions, owners
    return ring


def _sorted_points(
    backends: Mapping[str, Iterable[int]], names: Sequence[str]
) -> tuple[Sequence[int], Sequence[int]]:
    if len(names) > 1 << _OWNER_BITS:
        raise ValueError(f"a ring takes at most {1 << _OWNER_BITS} backends")
    own: dict[int, Sequence[int]] = {}
    for owner, name in enumerate(names):
        if name in backends:
            ascending = sorted(backends[name])
            if not ascending or ascending[0] < 0 or ascending[-1] >= SIZE:
                raise ValueError(f"{name!r} needs one or more points from 0 to 2**32 - 1")
            own[owner] = array("I", ascending)
    # One sort of millions of points would hold the interpreter's lock for seconds, and stall the
    # probes on another thread. A SortedList takes them a batch at a time, and stays quick and
    # small by taking one stretch of the ring at a time.
    positions, owners = array("I"), array("H")
    stretch = -(-SIZE // (1 + sum(map(len, own.values())) // _POINTS_AT_ONCE))
    for start in range(0, SIZE, stretch):
        placed: SortedList[int] = SortedList()
        batch: list[int] = []
        for owner, its in own.items():
            inside = its[bisect_left(its, start) : bisect_left(its, start + stretch)]
            batch += [point << _OWNER_BITS | owner for point in inside]
            if len(batch) >= _POINTS_AT_ONCE // 3:
                placed.update(batch)
                batch = []
        placed.update(batch)
        positions.extend([point >> _OWNER_BITS for point in placed])
        owners.extend([point & (1 << _OWNER_BITS) - 1 for point in placed])
    return positions, owners

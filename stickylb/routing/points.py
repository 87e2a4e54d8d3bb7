"""Sorting and editing the two arrays of a ring, in steps of a few thousand points.

Points are in order of position, and then of their owners' names.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import compress
from mmap import MAP_PRIVATE, mmap
from typing import NamedTuple

from stickylb.routing.steps import Steps, batches

SIZE = 2**32
AT_ONCE = 2048
_OWNER_BITS = 16
_OWNER_MASK = (1 << _OWNER_BITS) - 1
_BUCKET_BITS = 22  # so that there are 1,024 buckets, and the largest ring has 5,000 points in each
_MOST_SEARCHES = 32  # for the points of more backends, one pass over all the points is quicker


class Points(NamedTuple):
    """Each is an array, or a view of mapped memory."""

    positions: Sequence[int]  # of 32 bits
    owners: Sequence[int]  # of 16 bits: a backend's number, which says nothing of order


def raw(numbers: Sequence[int]) -> memoryview:
    return memoryview(numbers).cast("B")  # type: ignore[arg-type]  # an array, or a view of one


class _Output:
    """Points in memory that is reserved at once, and touched only as they come.

    An array that grows is copied whole from time to time, which on a large ring is a long step.
    """

    def __init__(self, most: int) -> None:
        memory = memoryview(mmap(-1, 6 * most + 1, MAP_PRIVATE))  # mmap refuses a size of zero
        self._positions, self._owners = (
            memory[: 4 * most].cast("I"),
            memory[4 * most : -1].cast("H"),
        )
        self._used = 0

    def extend(self, positions: "array[int]", owners: "array[int]") -> None:
        start, self._used = self._used, self._used + len(positions)
        self._positions[start : self._used] = memoryview(positions)
        self._owners[start : self._used] = memoryview(owners)

    def points(self) -> Points:
        return Points(self._positions[: self._used], self._owners[: self._used])


def sort(backends: Mapping[str, Iterable[int]], numbers: Mapping[str, int]) -> Steps[Points]:
    if len(backends) > 1 << _OWNER_BITS:
        raise ValueError(f"a ring takes at most {1 << _OWNER_BITS} backends")
    names = sorted(backends)
    # Hashes fall evenly, so dealing them out by their top bits leaves many short sorts.
    buckets = [array("Q") for _ in range(SIZE >> _BUCKET_BITS)]
    for rank, name in enumerate(names):
        batch: list[int] = []
        for batch in batches(backends[name], AT_ONCE):
            if min(batch) < 0 or max(batch) >= SIZE:
                raise _misplaced(name)
            for point in batch:
                buckets[point >> _BUCKET_BITS].append(point << _OWNER_BITS | rank)
            yield
        if not batch:
            raise _misplaced(name)
    number_of_rank = [numbers[name] for name in names]
    output = _Output(sum(map(len, buckets)))
    for bucket in filter(None, buckets):
        ascending = sorted(bucket)
        del bucket[:]
        output.extend(
            array("I", [point >> _OWNER_BITS for point in ascending]),
            array("H", [number_of_rank[point & _OWNER_MASK] for point in ascending]),
        )
        yield
    return output.points()


def _misplaced(name: str) -> ValueError:
    return ValueError(f"{name!r} needs one or more points from 0 to 2**32 - 1")


def edit(old: Points, gone: Set[int], new: Points, names: Mapping[int, str]) -> Steps[Points]:
    """`old` without the points of the owners that are `gone`, and then with those of `new`."""
    most = len(old.positions) + len(new.positions)
    output, width = _Output(most), -(-SIZE // (1 + most // AT_ONCE))
    for start in range(0, SIZE, width):
        positions, owners = _without(gone, *_between(old, start, start + width))
        for position, owner in zip(*_between(new, start, start + width), strict=True):
            index = bisect_left(positions, position)
            while index < len(positions) and positions[index] == position:
                if names[owners[index]] > names[owner]:
                    break
                index += 1
            positions.insert(index, position)
            owners.insert(index, owner)
        output.extend(positions, owners)
        yield
    return output.points()


def _between(points: Points, start: int, stop: int) -> "tuple[array[int], array[int]]":
    part = slice(bisect_left(points.positions, start), bisect_left(points.positions, stop))
    positions, owners = raw(points.positions[part]), raw(points.owners[part])
    return array("I", bytes(positions)), array("H", bytes(owners))


def _without(
    gone: Set[int], positions: "array[int]", owners: "array[int]"
) -> "tuple[array[int], array[int]]":
    if len(gone) > _MOST_SEARCHES:
        stays = [owner not in gone for owner in owners]
        return array("I", compress(positions, stays)), array("H", compress(owners, stays))
    for index in sorted((at for owner in gone for at in find(owners, owner)), reverse=True):
        del positions[index], owners[index]
    return positions, owners


def find(owners: Sequence[int], number: int) -> Iterator[int]:
    """The index of each point of one backend."""
    needle, size = array("H", [number]).tobytes(), 8 * AT_ONCE
    for first in range(0, len(owners), size):
        block, at = bytes(raw(owners[first : first + size])), -1
        while (at := block.find(needle, at + 1)) >= 0:
            if at % 2 == 0:
                yield first + at // 2

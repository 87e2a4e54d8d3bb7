"""Long work, cut into short steps so that an event loop can do it between its other duties.

Such work is a generator that yields after each step, and returns its result.
"""

from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from typing import TypeVar

_T = TypeVar("_T")
Steps = Generator[None, None, _T]


def finish(steps: Steps[_T]) -> _T:
    """Take all the steps at once."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: _T = end.value
        return result


def batches(items: Iterable[_T], size: int) -> Iterator[list[_T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch

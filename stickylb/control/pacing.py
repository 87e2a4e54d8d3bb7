"""Doing long work on the event loop, a little in each of its turns.

A thread would be worse. While a thread computes, the loop waits for the GIL at every callback, and
with 1,000 probes a second those waits add up to long stalls.
"""

import asyncio
from time import monotonic
from typing import TypeVar

from stickylb.routing.steps import Steps

_T = TypeVar("_T")
TURN = 0.002  # seconds of work, after which whatever else is ready comes first


async def paced(steps: Steps[_T]) -> _T:
    try:
        while True:
            until = monotonic() + TURN
            next(steps)
            while monotonic() < until:
                next(steps)
            await asyncio.sleep(0)
    except StopIteration as end:
        result: _T = end.value
        return result

"""Waiting for a change to reach the workers, so that it is in force when it is acknowledged."""

import asyncio
from collections.abc import Awaitable, Callable

from stickylb import logs
from stickylb.control.driver import Driver
from stickylb.control.publisher import Publisher
from stickylb.control.supervisor import Supervisor

APPLIED_WITHIN = 3.0  # This is less than a peer waits for the answer to an inquiry.

Apply = Callable[[], Awaitable[bool]]  # `apply`, with its arguments filled in


async def apply(driver: Driver, publisher: Publisher, supervisor: Supervisor) -> bool:
    """Wait for every worker to apply the node's current state, and return whether they all did.

    A worker that misses the deadline still gets the change later.
    """
    driver.step()
    try:
        async with asyncio.timeout(APPLIED_WITHIN):
            await publisher.flush()
            await supervisor.applied()
    except TimeoutError:
        logs.log("warning", "a worker is slow to apply a change", waited=APPLIED_WITHIN)
        return False
    return True

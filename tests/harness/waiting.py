import asyncio
import inspect
import time


async def until(condition, within=30, every=0.02):
    """Wait for `condition`, which may be async, to give something true, and return that.

    `within` only ends a test that has failed. It is no measure of speed.
    """
    began = time.monotonic()
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        if (waited := time.monotonic() - began) > within:
            source = inspect.getsource(condition).strip() if inspect.isfunction(condition) else ""
            raise AssertionError(f"still {result!r} after {within} s: {source or condition}")
        # Each look takes CPU from the processes that it waits for, so a long wait looks less often.
        await asyncio.sleep(max(every, min(every * (1 + 2 * waited), 0.1)))

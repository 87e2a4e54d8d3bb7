import asyncio
import inspect
import time


async def until(condition, within=30, every=0.02):
    """Wait for `condition`, which may be async, to give something true, and return that.

    `within` only ends a test that has failed. It is no measure of speed.
    """
    deadline = time.monotonic() + within
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        if time.monotonic() > deadline:
            source = inspect.getsource(condition).strip() if inspect.isfunction(condition) else ""
            raise AssertionError(f"still {result!r} after {within} s: {source or condition}")
        await asyncio.sleep(every)

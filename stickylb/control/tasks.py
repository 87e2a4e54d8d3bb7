"""Control's tasks. One that fails is logged, counted and started again.

Workers serve by their last snapshot meanwhile, so no such failure is worth ending the traffic for.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from time import monotonic
from typing import Any

from stickylb import dialling, logs, shortages

_LONGEST_PAUSE = 1.0  # before a task is started again; it doubles up to this
FAILING_FOR = 5.0  # a task that has failed this recently shows in the status


def describe(error: BaseException) -> str:
    if isinstance(error, OSError):
        return dialling.describe(error)
    return ": ".join(filter(None, (type(error).__name__, str(error))))[:300]


class Tasks:
    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.fatal: asyncio.Future[None] = loop.create_future()  # fails if the process must end
        self.failures: Counter[str] = Counter()  # by task
        self._latest: dict[str, tuple[float, str]] = {}
        self._running: set[asyncio.Task[object]] = set()  # the loop keeps only weak references
        self._complaints = logs.Throttle(10)
        loop.set_exception_handler(self._unhandled)

    def keep(self, name: str, run: Callable[[], Awaitable[object]]) -> asyncio.Task[object]:
        """Call `run` until it returns. It must be safe to call again after it has failed."""
        self.failures[name] += 0
        return self.spawn(name, self._until_it_returns(name, run))

    async def _until_it_returns(self, name: str, run: Callable[[], Awaitable[object]]) -> None:
        pause = 0.0
        while True:
            started = monotonic()
            with self.containing(name, is_retried=True):
                await run()
                return
            pause = 0.0 if monotonic() - started > FAILING_FOR else pause
            await asyncio.sleep(pause := min(2 * pause + 0.05, _LONGEST_PAUSE))

    def spawn(self, name: str, coroutine: Coroutine[None, None, object]) -> asyncio.Task[object]:
        """Run work once. It is not retried, as whoever wanted it will ask again."""
        task = asyncio.create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(partial(self._ended, name))
        return task

    def _ended(self, name: str, task: asyncio.Task[object]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.failed(name, error)

    @contextmanager
    def containing(self, name: str, is_retried: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failed(name, error, is_retried)

    def _unhandled(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Record an exception from a callback, or from a task that was not started here."""
        if error := context.get("exception"):
            self.failed("other", error)
        else:
            loop.default_exception_handler(context)

    def failed(self, name: str, error: BaseException, is_retried: bool = False) -> None:
        self.failures[name] += 1
        shortages.note(error)
        self._latest[name] = monotonic(), describe(error)
        fields = {"task": name, "reason": describe(error)}
        if not isinstance(error, OSError | MemoryError):  # so it is a fault of the code
            details = type(error), error, error.__traceback__
            fields["traceback"] = logging.Formatter().formatException(details)
        outlook = ", and is tried again" if is_retried else ""
        self._complaints.log("error", f"the {name} task failed{outlook}", **fields)

    def failing(self) -> dict[str, str]:
        """The reason for each task that has failed within `FAILING_FOR`."""
        since = monotonic() - FAILING_FOR
        return {name: why for name, (when, why) in sorted(self._latest.items()) if when > since}

    def end_process(self, error: BaseException) -> None:
        if not self.fatal.done():
            self.fatal.set_exception(error)

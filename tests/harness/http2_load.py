"""Threads that keep asking while a test disturbs the balancer or a backend."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.harness.wire import eventually


class Repeating:
    """Each step is called again and again in a thread of its own. A step's error fails the test."""

    def __init__(self, steps):
        self._steps, self._done = steps, [0] * len(steps)
        self._stopping = threading.Event()

    def __enter__(self):
        self._threads = ThreadPoolExecutor(len(self._steps))
        self._runs = [self._threads.submit(self._repeat, i) for i in range(len(self._steps))]
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._threads.shutdown()
        for run in self._runs:
            run.result()

    async def __aenter__(self):
        return self.__enter__()

    async def __aexit__(self, *_):
        """The last steps may need a backend that runs on the test's event loop."""
        await asyncio.to_thread(self.__exit__)

    def rounds(self, count=5):
        """Wait until each step has been done so many more times, or one has failed."""
        goals = [done + count for done in self._done]
        eventually(
            lambda: (
                any(run.done() for run in self._runs)
                or all(done >= goal for done, goal in zip(self._done, goals, strict=True))
            )
        )

    def _repeat(self, index):
        while not self._stopping.wait(0.002):
            self._steps[index]()
            self._done[index] += 1

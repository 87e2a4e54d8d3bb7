"""Control's long-running tasks. Half a balancer is worse than none, so an error in any ends all."""

import asyncio
from collections.abc import Coroutine


class Tasks:
    def __init__(self) -> None:
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._running: set[asyncio.Task[object]] = set()  # the loop keeps only weak references

    def spawn(self, coroutine: Coroutine[None, None, object]) -> asyncio.Task[object]:
        task = asyncio.create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    def fail(self, error: BaseException) -> None:
        if not self.failure.done():
            self.failure.set_exception(error)

    def _ended(self, task: asyncio.Task[object]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)

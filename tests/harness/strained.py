"""A backend with little capacity, which can also hang on requests or reset them."""

import asyncio
from contextlib import nullcontext

from aiohttp import web

from tests.harness.backends import App


class Strained(App):
    """As `App`, and /work?seconds=N takes that long.

    With `slots`, it answers 503 to a request past that many. With `threads`, such a request waits,
    and so does a probe. `fault` is None, "hang" or "reset", and spares the probes.
    """

    slots = threads = fault = None
    working = most_at_once = 0

    def limit(self, slots=None, threads=None):
        self.slots, self.threads = slots, threads and asyncio.Semaphore(threads)
        return self

    async def _handle(self, request):
        async with self.threads or nullcontext():
            if request.path == "/healthz":
                return await super()._handle(request)
            if self.fault == "hang":
                await asyncio.Event().wait()
            if self.fault == "reset":
                request.transport.abort()
                return web.Response()
            return await self._serve(request)

    async def _serve(self, request):
        if self.slots is not None and self.working >= self.slots:
            return web.Response(status=503, headers={"X-Backend": self.name})
        self.working += 1
        self.most_at_once = max(self.most_at_once, self.working)
        try:
            await asyncio.sleep(float(request.query.get("seconds", 0)))
            return await super()._handle(request)
        finally:
            self.working -= 1

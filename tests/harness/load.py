"""Clients that keep asking, each from its own address, and remember every answer."""

import asyncio
from contextlib import AsyncExitStack
from itertools import cycle, groupby, islice

import aiohttp

from tests.harness.clients import session
from tests.harness.waiting import until


class Load:
    """Each client goes round `urls`, on kept-alive connections, and never retries."""

    def __init__(self, urls, clients, methods=("GET",), pause=0.02):
        self.urls = list(urls)
        self.answers = {client: [] for client in clients}  # the backends, in order
        self.failures = []
        self._methods, self._pause = methods, pause
        self._running = True

    async def __aenter__(self):
        self._stack = AsyncExitStack()
        self._tasks = [
            asyncio.create_task(self._ask(await self._stack.enter_async_context(session(c)), c, i))
            for i, c in enumerate(self.answers)
        ]
        await self.rounds()
        return self

    async def __aexit__(self, *_):
        self._running = False
        await asyncio.gather(*self._tasks)
        await self._stack.aclose()

    async def rounds(self, count=3):
        """Wait until every client has had so many more answers."""
        goals = {client: len(answers) + count for client, answers in self.answers.items()}
        await until(lambda: self.failures or all(len(self.answers[c]) >= goals[c] for c in goals))

    def journeys(self):
        """For each client, the backends that it has been on, such as "A" or "AC"."""
        return {c: "".join(b for b, _ in groupby(answers)) for c, answers in self.answers.items()}

    def moved(self):
        return {client: journey for client, journey in self.journeys().items() if len(journey) > 1}

    async def _ask(self, http, client, turn):
        http._retry_connection = False
        for method in islice(cycle(self._methods), turn, None):
            if not self._running:
                return
            turn += 1
            body = b"x" * 100 if method == "POST" else None
            try:
                async with http.request(method, self.urls[turn % len(self.urls)], data=body) as got:
                    status, backend = got.status, got.headers.get("X-Backend")
                    await got.read()
            except aiohttp.ClientError as error:
                status = repr(error)
            if status == 200:
                self.answers[client].append(backend)
            else:
                self.failures.append((client, method, status))
            await asyncio.sleep(self._pause)

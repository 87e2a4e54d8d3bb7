"""MCP sessions keep their state while one server joins and another drains.

    pip install . 'mcp>=2'
    cd examples/mcp
    export XDG_STATE_HOME=$(mktemp -d)    # so that the join and the drain are not remembered
    for n in 1 2 3 4; do python app.py mcp-$n 900$n & done
    for n in 1 2 3; do N=$n stickylb run & done
    python check.py                       # once `stickylb status` shows three backends up

All sessions come from one address, and each HTTP request of a session goes to the next balancer.
"""

import argparse
import asyncio
import ssl
import subprocess
import sys
from collections import Counter
from itertools import count

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

EARLY, LATE = 30, 15  # This many sessions begin before the changes, and this many after them.
PAUSE = 1.0
TLS = ssl.create_default_context()  # Each HTTP client would otherwise take time to make its own.


class Session:
    """It calls the server's tool until `finish` is set, and checks every answer."""

    def __init__(self, number: int, balancers: list[str], finish: asyncio.Event) -> None:
        self.balancers, self.turns, self.finish = balancers, count(number), finish
        self.server, self.calls, self.error = None, 0, None
        self.begun = asyncio.Event()
        self.task = asyncio.create_task(self.run())

    async def send_to_next_balancer(self, request: httpx2.Request) -> None:
        balancer = self.balancers[next(self.turns) % len(self.balancers)]
        request.url = httpx2.URL(f"http://{balancer}/mcp")

    async def run(self) -> None:
        url, hooks = f"http://{self.balancers[0]}/mcp", {"request": [self.send_to_next_balancer]}
        http = httpx2.AsyncClient(event_hooks=hooks, timeout=60, verify=TLS, trust_env=False)
        # This mode begins with `initialize`, whose response has the Mcp-Session-Id. By default
        # the SDK prefers a later version of the protocol, which has no sessions.
        client = Client(streamable_http_client(url, http_client=http), mode="legacy")
        try:
            async with http, client:
                await self.converse(client)
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            self.error = error
        self.begun.set()

    async def converse(self, client: Client) -> None:
        while not self.finish.is_set():
            await self.call(client)
            self.begun.set()
            await asyncio.sleep(PAUSE)
        for _ in self.balancers:
            await self.call(client)

    async def call(self, client: Client) -> None:
        answer = (await client.call_tool("count")).content[0].text
        self.server, self.calls = self.server or answer.split()[0], self.calls + 1
        if answer != f"{self.server} {self.calls}":
            raise ValueError(f"call {self.calls} to {self.server} was answered with {answer!r}")


async def begin(number: int, balancers: list[str], finish: asyncio.Event) -> list[Session]:
    sessions = [Session(i, balancers, finish) for i in range(number)]
    for session in sessions:
        await session.begun.wait()
    spread = Counter(session.server or "failed" for session in sessions)
    print(f"{number} sessions began:", ", ".join(f"{n} {spread[n]}" for n in sorted(spread)))
    return sessions


async def change(admin: str, *arguments: str) -> None:
    print("stickylb backend", *arguments)
    command = [sys.executable, "-m", "stickylb", "backend", *arguments, f"--admin=http://{admin}"]
    await asyncio.to_thread(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)


async def check(balancers: list[str], admin: str, joining: str) -> int:
    finish = asyncio.Event()
    sessions = await begin(EARLY, balancers, finish)
    await change(admin, "add", "mcp-4", joining)
    await change(admin, "enable", "mcp-4", "--wait")
    await change(admin, "drain", "mcp-1")
    sessions += await begin(LATE, balancers, finish)
    finish.set()
    await asyncio.gather(*(session.task for session in sessions))

    errors = [repr(session.error) for session in sessions if session.error]
    for error, times in Counter(errors).items():
        print(f"{times} failed with {error}")
    print(f"{len(errors)} of {len(sessions)} sessions were lost")
    return 1 if errors else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--balancers", nargs="+", default=[f"127.0.0.1:808{n}" for n in "123"])
    parser.add_argument("--admin", default="127.0.0.1:9181")
    parser.add_argument("--joining", default="127.0.0.1:9004", help="the address of mcp-4")
    sys.exit(asyncio.run(check(**vars(parser.parse_args()))))

"""Users stay logged in while their addresses change, one backend joins and another drains.

    pip install .
    cd examples/session-cookie
    export XDG_STATE_HOME=$(mktemp -d)    # so that the join and the drain are not remembered
    for n in 1 2 3 4; do python app.py app-$n 900$n & done
    for n in 1 2 3; do N=$n stickylb run & done
    python check.py                       # once `stickylb status` shows three backends up

Users log in from one address, as in an office, and then each moves to an address of its own in
127.0.0.0/8, all of which Linux has on loopback. Each request of a user goes to the next balancer.
"""

import argparse
import asyncio
import subprocess
import sys
from collections import Counter
from itertools import count

import aiohttp

OFFICE = "127.0.0.1"
USERS = 45  # This many log in before the changes, and as many again after them.
PAUSE = 1.0


class User:
    def __init__(self, number: int, balancers: list[str]) -> None:
        self.name, self.home = f"user-{number}", f"127.0.1.{number + 1}"
        self.balancers, self.turns = balancers, count(number)
        self.address, self.backend, self.visits, self.lost = OFFICE, None, 0, False
        self.cookies = aiohttp.CookieJar(unsafe=True)  # Otherwise it ignores hosts with no name.

    async def ask(self, method: str, path: str, **form: str) -> dict:
        url = f"http://{self.balancers[next(self.turns) % len(self.balancers)]}{path}"
        connector = aiohttp.TCPConnector(local_addr=(self.address, 0))
        async with (
            aiohttp.ClientSession(connector=connector, cookie_jar=self.cookies) as http,
            http.request(method, url, data=form or None, raise_for_status=True) as response,
        ):
            return await response.json()

    def expect_session(self, answer: dict) -> None:
        self.lost |= answer != {
            "backend": self.backend,
            "address": self.address,
            "user": self.name,
            "visits": self.visits,
        }

    async def log_in(self) -> None:
        self.backend, self.visits = (await self.ask("GET", "/"))["backend"], 1
        self.expect_session(await self.ask("POST", "/login", user=self.name))
        await self.visit()

    async def visit(self) -> None:
        self.visits += 1
        self.expect_session(await self.ask("GET", "/"))

    async def go_home(self) -> None:
        self.address = self.home
        for _ in self.balancers:
            await self.visit()

    async def log_out(self) -> None:
        self.expect_session(await self.ask("POST", "/logout"))


async def log_in(numbers: range, balancers: list[str]) -> list[User]:
    users = [User(number, balancers) for number in numbers]
    await asyncio.gather(*(user.log_in() for user in users))
    spread = Counter(user.backend for user in users)
    print(f"{len(users)} users logged in:", ", ".join(f"{n} {spread[n]}" for n in sorted(spread)))
    return users


async def change(users: list[User], admin: str, *arguments: str) -> None:
    """The users go on visiting while the command runs."""
    print("stickylb backend", *arguments)
    command = [sys.executable, "-m", "stickylb", "backend", *arguments, f"--admin=http://{admin}"]
    running = asyncio.create_task(
        asyncio.to_thread(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
    )
    while not running.done():
        await asyncio.gather(*(user.visit() for user in users))
        await asyncio.wait([running], timeout=PAUSE)
    await running


async def check(balancers: list[str], admin: str, joining: str) -> int:
    users = await log_in(range(USERS), balancers)
    await asyncio.gather(*(user.go_home() for user in users[::2]))
    await change(users, admin, "add", "app-4", joining)
    await change(users, admin, "enable", "app-4", "--wait")
    await change(users, admin, "drain", "app-1")
    users += await log_in(range(USERS, 2 * USERS), balancers)
    await asyncio.gather(*(user.go_home() for user in users))
    await asyncio.gather(*(user.log_out() for user in users))

    lost = sum(user.lost for user in users)
    print(f"{lost} of {len(users)} sessions were lost")
    return 1 if lost else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--balancers", nargs="+", default=[f"127.0.0.1:808{n}" for n in "123"])
    parser.add_argument("--admin", default="127.0.0.1:9181")
    parser.add_argument("--joining", default="127.0.0.1:9004", help="the address of app-4")
    sys.exit(asyncio.run(check(**vars(parser.parse_args()))))

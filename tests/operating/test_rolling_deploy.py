"""The recipe in docs/guides/operating.md, as it is written there."""

import asyncio
import os
import re
import shlex
from functools import partial
from itertools import count
from subprocess import PIPE, STDOUT

from tests.harness.balancers import COMMAND, ENVIRONMENT, QUICK_HEALTH, ROOT
from tests.harness.clients import addresses, fetch
from tests.harness.waiting import until

SHELL = """
stickylb() {{ {command} "$@" --admin {admin}; }}
restart() {{ echo "restart $1"; read -r done; }}
"""


async def test_a_rolling_deploy_fails_no_request_and_moves_no_session(rig):
    recipe = re.search(
        r"```sh\n(.*?)```", (ROOT / "docs/guides/operating.md").read_text(), re.DOTALL
    )[1]
    apps = {app.name: app for app in await rig.apps(["web-1", "web-2", "web-3"])}
    cluster = await rig.cluster(2, list(apps.values()), sticky={"hold": "3s"}, health=QUICK_HEALTH)
    newcomers, sessions, restarted = iter(addresses(50_000)), [], []

    async def is_held_everywhere(client):
        routes = [await balancer.api("GET", f"/route?key={client}") for balancer in cluster]
        return all(route["reason"].startswith("a hold keeps") for route in routes)

    async def come_and_go():
        """Each session is six requests, GET and POST, through one balancer after the other."""
        turns = count()
        while script.returncode is None:
            client, replies = next(newcomers), []
            for method in ("GET", "POST") * 3:
                url = cluster[next(turns) % 2].url
                replies.append(await fetch(url, client, method, data=b"x" * 10))
                # A session that outruns its own hold can move: see docs/reference/sessions.md.
                await until(partial(is_held_everywhere, client))
            sessions.append({(reply.status, reply.backend) for reply in replies})

    prelude = SHELL.format(command=shlex.join(COMMAND), admin=cluster[0].admin)
    script = await asyncio.create_subprocess_exec(
        "sh", "-c", prelude + recipe, stdin=PIPE, stdout=PIPE, stderr=STDOUT, env=ENVIRONMENT
    )
    async with asyncio.TaskGroup() as clients:
        for _ in range(4):
            clients.create_task(come_and_go())
        async for line in script.stdout:
            print(line.decode(), end="")
            if line.startswith(b"restart "):
                app = apps[line.split()[1].decode()]
                await app.stop()
                await cluster[0].until_backend(app.name, state="down")
                await app.start()
                restarted.append(app.name)
                script.stdin.write(b"\n")
        assert await script.wait() == os.EX_OK

    assert restarted == list(apps)
    assert [session for session in sessions if len(session) > 1] == []
    assert set().union(*sessions) == {(200, name) for name in apps}
    assert [await balancer.metric("failovers_total") for balancer in cluster] == [0, 0]

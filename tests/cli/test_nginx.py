"""`ring.layout: nginx` against a real nginx: no client is placed differently."""

import asyncio
import ipaddress
import json
import random
import subprocess
import tempfile
from pathlib import Path

import aiohttp
import pytest

from tests.cli.running import at, cli
from tests.harness.tools import tool, unavailable
from tests.harness.waiting import until

NGINX = """
daemon off; master_process off; user root; pid nginx.pid; error_log stderr emerg;
events {{}}
http {{
    access_log off;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
    scgi_temp_path tmp; uwsgi_temp_path tmp;
    upstream app {{ hash $remote_addr consistent; {servers} }}
    server {{
        listen unix:{socket};
        set_real_ip_from unix:;
        real_ip_header X-Forwarded-For;
        add_header X-Tried $upstream_addr always;
        add_header X-Key $remote_addr always;
        location / {{ proxy_pass http://app; }}
    }}
}}
"""


def clients():
    """Of both families, with every arrangement of zero groups."""
    rng = random.Random(1)

    def group(present):
        return f"{rng.randrange(1, 16 ** rng.randint(1, 4)) * present:x}"

    ipv4 = [str(ipaddress.IPv4Address(rng.getrandbits(32))) for _ in range(150)]
    # Left out is ::/112, which is reserved, and which nginx prints in a way of its own.
    patterns = [f"{number:08b}" for number in range(2, 256)]
    ipv6 = [":".join(group(int(bit)) for bit in pattern) for pattern in patterns]
    return [*ipv4, *ipv6, "::1", "2001:DB8::A"]


@pytest.fixture
async def nginx():
    """Starts one, and returns a function that asks it about clients."""
    processes = []
    directory = tempfile.TemporaryDirectory()  # short enough for a socket's path
    socket = Path(directory.name, "nginx.sock")

    async def start(servers, prefix=()):
        lines = " ".join(f"server {server};" for server in servers)
        socket.with_name("nginx.conf").write_text(NGINX.format(servers=lines, socket=socket))
        command = [*prefix, tool("nginx"), "-p", directory.name, "-c", "nginx.conf", "-e", "stderr"]
        processes.append(subprocess.Popen(command))
        await until(lambda: socket.with_name("nginx.pid").exists())
        return lambda sources, header: ask(
            "http://localhost", sources, header, aiohttp.UnixConnector(str(socket))
        )

    with directory:
        yield start
        for process in processes:
            process.kill()
            process.wait()


async def ask(url, sources, header, connector=None):
    answers = {}
    async with aiohttp.ClientSession(connector=connector) as client:
        for source in sources:
            async with client.get(url, headers={"X-Forwarded-For": source}) as response:
                await response.read()
                answers[source] = response.headers[header]
    return answers


def differences(ours, theirs):
    return {client: (ours[client], b) for client, b in theirs.items() if ours[client] != b}


async def test_no_client_differs_with_weights_and_then_a_dead_backend(rig, nginx):
    apps = await rig.apps("ABCD")
    weights = dict(zip(apps, (1, 3, 2, 1), strict=True))
    theirs = await nginx(f"{app.address} weight={weight}" for app, weight in weights.items())
    ours = await rig.balancer(
        [app.entry(weight=weight) for app, weight in weights.items()],
        ring={"layout": "nginx"},
        trusted_proxies=["127.0.0.1"],
    )
    for alive in "ABCD", "ABD":
        if "C" not in alive:
            await apps[2].stop()
        expected, placed = await asyncio.gather(
            theirs(clients(), "X-Backend"), ask(ours.url, clients(), "X-Backend")
        )
        assert set(expected.values()) == set(alive)
        assert differences(placed, expected) == {}

    # The exception that docs/migrating.md names: to us, this client is 1.2.3.4.
    assert await theirs(["::ffff:1.2.3.4"], "X-Key") == {"::ffff:1.2.3.4": "::ffff:1.2.3.4"}


async def test_every_spelling_of_a_backend_gets_the_points_that_nginx_gives_it(tmp_path, nginx):
    """In an empty network namespace, nginx reaches no server, and lists them as it tries them."""
    isolated = [tool("unshare"), "--map-root-user", "--net"]
    if subprocess.run([*isolated, "true"]).returncode:
        unavailable("a network namespace cannot be made")
    spellings = {  # as typed, and as nginx reports it
        "127.0.0.1:9001": "127.0.0.1:9001",
        "127.0.0.2": "127.0.0.2:80",
        "[::1]": "[::1]:80",
        "[0:0::0:1]:9002": "[::1]:9002",
        "unix:/nonexistent/app.sock": "unix:/nonexistent/app.sock",
        "unix:/nonexistent/app:80": "unix:/nonexistent/app:80",
    }
    theirs = await nginx((f"{typed} max_fails=0" for typed in spellings), isolated)
    backends = [{"name": name, "address": typed} for typed, name in spellings.items()]
    file = tmp_path / "lb.yaml"
    file.write_text(json.dumps({"backends": backends, "ring": {"layout": "nginx"}}))

    # Further down the list, nginx may have given up on its ring.
    tried = {c: text.split(", ")[:3] for c, text in (await theirs(clients(), "X-Tried")).items()}
    routes = cli("route", "-", "--json", "-c", file, stdin="\n".join(tried)).out.splitlines()
    ours = {c: json.loads(line)["preference"][:3] for c, line in zip(tried, routes, strict=True)}
    assert {first for first, *_ in tried.values()} == set(spellings.values())
    assert differences(ours, tried) == {}


async def test_holds_carry_every_session_from_that_layout_to_ours(rig):
    balancer = await rig.balancer(
        await rig.apps("ABC"),
        ring={"layout": "nginx"},
        sticky={"hold": "10m"},
        trusted_proxies=["127.0.0.1"],
    )
    sources = clients()[::5]
    before = await ask(balancer.url, sources, "X-Backend")

    async def all_held():
        return await balancer.metric("sessions_held") == len(sources)

    await until(all_held)
    balancer.write(ring={})
    assert "IPv6 clients lose their holds" in (await at(balancer, "plan", balancer.file)).err
    balancer.write(sticky={"hold": "10m", "ipv6_prefix": 128})
    planned = await at(balancer, "plan", balancer.file)
    assert "held sessions, none move" in planned.out
    assert "IPv6" not in planned.err
    await balancer.reload()
    assert await ask(balancer.url, sources, "X-Backend") == before

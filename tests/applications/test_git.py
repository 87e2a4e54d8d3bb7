"""git over HTTP. Each backend has its own repository, and HAProxy sends each request to the next
of three balancers, so a push or a clone works only if they all choose alike."""

import asyncio
import random
import socket

import pytest
from aiohttp import web

from tests.harness.engines import each_engine
from tests.harness.ports import free_port
from tests.harness.tools import tool

pytestmark = each_engine

FRONT = """
defaults
    mode http
    timeout connect 60s
    timeout client 60s
    timeout server 60s
listen front
    bind fd@{descriptor}
    balance roundrobin
    option forwardfor
"""


def http_backend(run, root, chunked):
    """`git http-backend`, as CGI. The path of each chunked request is added to `chunked`."""

    async def handle(request):
        if request.headers.get("Transfer-Encoding") == "chunked":
            chunked.append(request.path)
        out, _ = await run(
            *("git", "http-backend"),
            stdin=await request.read(),
            GIT_PROJECT_ROOT=str(root),
            GIT_HTTP_EXPORT_ALL="1",
            GIT_PROTOCOL=request.headers.get("Git-Protocol", ""),
            REMOTE_USER="test",
            REQUEST_METHOD=request.method,
            PATH_INFO=request.path,
            QUERY_STRING=request.query_string,
            CONTENT_TYPE=request.content_type,
        )
        head, _, body = out.partition(b"\r\n\r\n")
        headers = [line.split(": ", 1) for line in head.decode().split("\r\n")]
        response = web.StreamResponse(headers=headers)
        await response.prepare(request)
        await response.write(body)
        return response

    application = web.Application(client_max_size=16 << 20)
    application.router.add_route("*", "/{rest:.*}", handle)
    return application


@pytest.fixture
async def front(tmp_path):
    """Starts HAProxy before some balancers, and gives its URL."""
    processes = []

    async def start(balancers):
        with socket.create_server(("127.0.0.1", 0)) as sock:
            servers = "".join(f"    server lb-{b.port} 127.0.0.1:{b.port}\n" for b in balancers)
            file = tmp_path / "haproxy.cfg"
            file.write_text(FRONT.format(descriptor=sock.fileno()) + servers)
            command = tool("haproxy"), "-db", "-f", file
            processes.append(
                await asyncio.create_subprocess_exec(*command, pass_fds=[sock.fileno()])
            )
            return f"http://127.0.0.1:{sock.getsockname()[1]}"

    yield start
    for process in processes:
        process.kill()
        await process.wait()


async def test_a_chunked_push_and_a_clone(rig, run, front, aiohttp_server, tmp_path):
    backends, chunked = [], []
    for name in "ABC":
        await run("git", "init", "--bare", "-b", "main", f"{name}/project.git")
        server = await aiohttp_server(http_backend(run, tmp_path / name, chunked), port=free_port())
        backends.append(f"127.0.0.1:{server.port}")
    balancers = await rig.cluster(3, backends, trusted_proxies=["127.0.0.1"])
    url = f"{await front(balancers)}/project.git"

    content = random.Random(0).randbytes(3 << 20)  # git's http.postBuffer is 1 MiB
    await run("git", "init", "-b", "main", "ours")
    (tmp_path / "ours/file").write_bytes(content)
    git = "git", "-C", "ours", "-c", "user.name=test", "-c", "user.email=test@localhost"
    await run(*git, "add", "file")
    await run(*git, "commit", "-m", "Add a file")
    await run(*git, "push", url, "main")
    await run("git", "clone", url, "theirs")

    assert (tmp_path / "theirs/file").read_bytes() == content
    assert chunked == ["/project.git/git-receive-pack"]
    for balancer in balancers:
        assert await balancer.metric("requests_total", code="200")

"""curl keeps a file in one backend's memory, each command through the next of three balancers."""

import random
from itertools import cycle

import pytest
from aiohttp import web

from tests.harness.engines import each_engine
from tests.harness.ports import free_port

pytestmark = each_engine

FILE = random.Random(0).randbytes(3 << 20)


def store():
    files = {}

    async def put(request):
        if request.content_type == "multipart/form-data":
            files[request.path] = bytes(await (await (await request.multipart()).next()).read())
        else:
            files[request.path] = await request.read()
        return web.Response(status=201)

    async def get(request):
        status = 206 if "Range" in request.headers else 200
        return web.Response(status=status, body=files[request.path][request.http_range])

    async def refuse(request):
        return web.Response(status=403)

    application = web.Application(client_max_size=2 * len(FILE))
    application.router.add_put("/forbidden", put, expect_handler=refuse)
    application.router.add_put("/{name}", put)
    application.router.add_get("/{name}", get)
    return application


@pytest.fixture
async def backends(aiohttp_server):
    return [f"127.0.0.1:{(await aiohttp_server(store(), port=free_port())).port}" for _ in range(3)]


async def test_uploads_expectations_upgrade_offers_and_ranges(rig, backends, run, tmp_path):
    balancers = cycle(await rig.cluster(3, backends))
    (tmp_path / "file").write_bytes(FILE)

    async def curl(path, *options, stdin=b""):
        """The body, the statuses that came, and how many bytes of its own body it sent."""
        options += "-sSv", "--expect100-timeout", "60", "-w", "%{stderr}\n%{size_upload}"
        body, trace = await run("curl", *options, next(balancers).url + path, stdin=stdin)
        lines = trace.splitlines()
        statuses = [int(line.split()[2]) for line in lines if line.startswith(b"< HTTP/1.1 ")]
        return body, statuses, int(lines[-1])

    uploads = {
        "/sized": (["-T", "file"], [100, 201]),
        "/chunked": (["-T", "-"], [100, 201]),
        "/form": (["-X", "PUT", "-F", "file=@file"], [100, 201]),
        "/unasked": (["-T", "file", "-H", "Expect:"], [201]),
        "/offer": (["-T", "file", "--http2"], [100, 201]),
        "/old": (["-T", "file", "--http1.0"], [201]),
    }
    for path, (options, statuses) in uploads.items():
        assert (await curl(path, *options, stdin=FILE * ("-" in options)))[1] == statuses, path
        assert await curl(path) == (FILE, [200], 0), path

    assert await curl("/forbidden", "-T", "file") == (b"", [403], 0)
    assert await curl("/sized", "--http2") == (FILE, [200], 0)
    assert await curl("/sized", "-r", "1000-1999") == (FILE[1000:2000], [206], 0)
    assert await curl("/sized", "-r", "-5") == (FILE[-5:], [206], 0)

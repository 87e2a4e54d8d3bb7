"""`stickylb run` with the native engine, and real clients in front of it."""

import asyncio
import json
import re
import subprocess
from contextlib import ExitStack, closing
from functools import partial

from ruamel.yaml import YAML

from stickylb import Ring
from tests.harness.balancers import QUICK_HEALTH, ROOT, all_hold, command
from tests.harness.http2 import Client
from tests.harness.http2_grpc import GrpcClient
from tests.harness.http2_load import Repeating
from tests.harness.tools import tool
from tests.harness.waiting import until
from tests.harness.wire import Wire


class Visitor:
    """Like a browser, it takes a new connection after a GOAWAY. Unlike one, it never retries."""

    def __init__(self, port):
        self._port, self.clients = port, []

    def post_several(self):
        if not self.clients or self.clients[-1].goaways:
            self.clients.append(Client(Wire.to(self._port)))
        streams = [self.clients[-1].post().send(b"x" * 100, end=True) for _ in range(4)]
        for stream in streams:
            status, body = stream.response()
            assert (status, json.loads(body)["size"]) == (200, 100)
        if self.clients[-1].goaways:
            self.close()

    def close(self):
        for client in self.clients:
            client.wire.close()


async def output(program, *arguments):
    run = partial(subprocess.run, capture_output=True, text=True, check=True, timeout=60)
    return (await asyncio.to_thread(run, [tool(program), *arguments])).stdout


def response(client, path, *headers):
    stream = client.get(path, *headers)
    head = stream.head()
    stream.rest()
    return head


async def restart(balancer):
    finished = await command("restart", "--admin", balancer.admin)
    assert finished.status == 0, finished.err


async def test_curl_and_h2load_are_served_over_tls(rig, authority):
    balancer, certificate = rig.prepare(await rig.apps("A")), authority.issue("127.0.0.1")
    tls = {"cert": certificate.cert, "key": certificate.key}
    balancer.config["listen"] = {"address": balancer.config["listen"], "tls": tls}
    await balancer.start()
    url = balancer.url.replace("http:", "https:")
    options = "--silent", "--noproxy", "*", "--cacert", authority.file
    assert (await output("curl", *options, "-w", " %{http_version}", url)).endswith("} 2")
    report = await output("h2load", "-n", "2000", "-c", "4", "-m", "20", url)
    assert "Application protocol: h2" in report
    assert "2000 succeeded, 0 failed" in report
    await balancer.until_metric("requests_total", 2001, backend="A")


async def test_a_restart_loses_no_request_and_cuts_no_event_stream(rig):
    (app,) = await rig.apps("A")
    balancer = await rig.balancer([app], health=QUICK_HEALTH)
    visitors = [Visitor(balancer.port) for _ in range(3)]
    with ExitStack() as stack:
        for visitor in visitors:
            stack.callback(visitor.close)
        listener = Client(stack.enter_context(closing(Wire.to(balancer.port))))
        events = listener.get("/events")
        assert await asyncio.to_thread(events.read, 9) == b"data: A\n\n"
        async with Repeating([visitor.post_several for visitor in visitors]) as load:
            await asyncio.to_thread(load.rounds)
            await restart(balancer)
            await until(lambda: all(len(visitor.clients) == 2 for visitor in visitors))
            await asyncio.to_thread(load.rounds)
        app.release.set()
        assert await asyncio.to_thread(events.rest) == b"data: A\n\n"
    await balancer.until_no_former_workers()


async def test_a_restart_loses_no_grpc_call(rig, grpc_server):
    server = grpc_server()
    balancer = await rig.balancer([server.entry()])
    with closing(GrpcClient(balancer.port)) as client:
        watch = client.call("Watch", b"first", "unary_stream")
        assert next(watch) == b"first"
        async with Repeating([partial(client.call, "Echo")] * 3) as load:
            load.rounds()
            await restart(balancer)
            load.rounds(20)
            server.release.set()
            assert list(watch) == [b"released"]
            await balancer.until_no_former_workers()
            load.rounds()


async def test_sessions_that_share_a_connection_each_keep_the_backend_that_issued_them(rig):
    sticky = {"by": "header:Mcp-Session-Id", "learn": True, "hold": "10m"}
    balancer = await rig.balancer(await rig.apps("ABC"), sticky=sticky)
    with closing(Wire.to(balancer.port)) as wire:
        ask = partial(asyncio.to_thread, response, Client(wire), "/mcp")
        issued = [await ask() for _ in range(40)]
        assert len({head.one("x-backend") for head in issued}) > 1
        for head in issued:
            again = await ask(("mcp-session-id", head.one("mcp-session-id")))
            assert (again.status, again.one("x-backend")) == (200, head.one("x-backend"))


async def test_the_manuals_file_places_calls_by_metadata_and_holds_them(rig, grpc_server):
    page = (ROOT / "docs/guides/http2.md").read_text()
    file = YAML(typ="safe").load(re.search(r"## gRPC.*?```yaml\n(.*?)```", page, re.S)[1])
    servers = [grpc_server(name) for name in "AB"]
    backends = [
        written | {"name": server.name, "address": server.address}
        for written, server in zip(file.pop("backends"), servers, strict=True)
    ]
    del file["listen"]
    balancer = await rig.balancer(backends, **file)
    keys = [f"session-{number}" for number in range(30)]
    with closing(GrpcClient(balancer.port)) as client:

        def homes():
            return [client.call("Name", metadata=[("session-id", key)]).decode() for key in keys]

        before = homes()
        assert before == [Ring(list("AB")).owner(key) for key in keys]
        await all_hold([balancer], len(keys))
        await balancer.reload(backends=[*backends, grpc_server("C").entry()])
        await balancer.until_backend("C", usable=True)
        assert homes() == before != [Ring(list("ABC")).owner(key) for key in keys]

"""The `websockets` client and server, through each of three balancers."""

import asyncio
import random
from http import HTTPStatus

import pytest
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

from tests.harness.engines import each_engine
from tests.harness.ports import free_port

pytestmark = each_engine

SIZE = 16 << 20


async def echo(socket):
    async for message in socket:
        if message == "leave":
            await socket.close(4000, "as asked")
        else:
            await socket.send(message)


def answer_probes(socket, request):
    return socket.respond(HTTPStatus.OK, "") if request.path == "/healthz" else None


@pytest.fixture
async def backend():
    port = free_port()
    options = {"max_size": None, "subprotocols": ["echo"], "process_request": answer_probes}
    async with serve(echo, "127.0.0.1", port, **options):
        yield f"127.0.0.1:{port}"


async def test_large_messages_cross_with_and_without_compression(rig, backend):
    balancers = await rig.cluster(3, [backend], health={"path": "/healthz", "timeout": "10s"})
    noise = random.Random(0).randbytes(SIZE)
    cases = (None, noise), ("deflate", noise[:256] * (SIZE // 256)), ("deflate", "é" * (SIZE // 2))

    for balancer, (compression, message) in zip(balancers, cases, strict=True):
        options = {"max_size": None, "subprotocols": ["echo"], "compression": compression}
        async with connect(f"ws://127.0.0.1:{balancer.port}/", proxy=None, **options) as socket:
            assert socket.subprotocol == "echo"
            extensions = socket.response.headers.get("Sec-WebSocket-Extensions", "")
            assert extensions.startswith("permessage-deflate") == bool(compression)
            _, echoed = await asyncio.gather(socket.send(message), socket.recv())
            assert echoed == message
            await (await socket.ping())
            await socket.send("leave")
            await socket.wait_closed()
            assert (socket.close_code, socket.close_reason) == (4000, "as asked")

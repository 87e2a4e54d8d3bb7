"""docs/recipes/socketio.md: a session lives in one server's memory, and takes many requests."""

import asyncio

import pytest
import socketio
from aiohttp import web

from stickylb import Ring
from tests.examples import recipes
from tests.harness.clients import addresses, session
from tests.harness.engines import each_engine
from tests.harness.ports import free_port

pytestmark = each_engine

NAMES = recipes.backend_names("socketio")
TURNS = 5


async def serve(name, port):
    """Answers each message with its name, the transport, and all that the client has said."""
    server, application = socketio.AsyncServer(async_mode="aiohttp"), web.Application()
    server.attach(application)

    @server.event
    async def say(sid, text):
        async with server.session(sid) as state:
            state.setdefault("heard", []).append(text)
        await server.emit("heard", (name, server.transport(sid), state["heard"]), to=sid)

    runner = web.AppRunner(application, shutdown_timeout=0.01, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    return server, runner


@pytest.fixture
async def servers():
    ports = {name: free_port() for name in NAMES}
    running = [await serve(name, port) for name, port in ports.items()]
    yield [f"127.0.0.1:{port}" for port in ports.values()]
    for server, runner in running:
        await server.shutdown()
        await runner.cleanup()


async def converse(url, source, transports):
    async with session(source) as http:
        client = socketio.AsyncClient(http_session=http, reconnection=False, handle_sigint=False)
        answers = asyncio.Queue()
        client.on("heard", lambda *answer: answers.put_nowait(answer))
        await client.connect(url, transports=transports, wait_timeout=30)
        heard = []
        for turn in range(TURNS):
            await client.emit("say", f"{source} {turn}")
            heard.append(await asyncio.wait_for(answers.get(), 30))
        # A plain disconnect waits for the last poll, which the server leaves open for 30 s.
        await client.eio.disconnect(abort=True)
        return heard


async def test_thirty_clients_hold_their_conversations_by_polling_and_upgraded(rig, servers):
    balancer = await recipes.start(rig, "socketio", servers)
    clients, ring = addresses(30), Ring(NAMES)
    assert {ring.owner(client) for client in clients} == set(NAMES)

    for transports in ["polling"], ["polling", "websocket"]:
        talks = await asyncio.gather(*(converse(balancer.url, c, transports) for c in clients))

        for client, heard in zip(clients, talks, strict=True):
            said = [f"{client} {turn}" for turn in range(TURNS)]
            assert heard == [
                (ring.owner(client), transports[-1], said[: turn + 1]) for turn in range(TURNS)
            ]

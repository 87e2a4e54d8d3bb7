"""A response that issues a key waits for its hold, and then crosses as any other does."""

import asyncio
import os
import signal
import socket
import ssl
from contextlib import suppress

import pytest
import trustme

from tests.harness.engines import each_engine
from tests.harness.ports import free_port
from tests.harness.waiting import until

pytestmark = each_engine

STICKY = {"by": "header:K", "learn": True, "hold": "10m"}
GET = b"GET / HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\r\n"
UPGRADE = b"GET / HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\nK: key\r\n"
LARGE = os.urandom(3 << 20)
CASES = {
    "a length": (GET, [OK + b"Content-Length: 2\r\n\r\nok"], b"\r\n\r\nok"),
    "a large body": (GET, [OK + b"Content-Length: %d\r\n\r\n" % len(LARGE), LARGE], LARGE),
    "until close": (GET, [OK + b"\r\n", b"ok"], b"2\r\nok\r\n0\r\n\r\n"),
    "a byte at a time": (GET, [bytes([b]) for b in OK + b"Content-Length: 2\r\n\r\nok"], b"\nok"),
    "after a hint": (
        GET,
        [b"HTTP/1.1 103 Hint\r\n\r\n" + OK + b"Content-Length: 1\r\n\r\n!"],
        b"!",
    ),
    "cut short": (GET, [OK + b"Content-Length: 9\r\n\r\nok"], b"\r\n\r\nok"),
    "an upgrade": (
        UPGRADE,
        [b"HTTP/1.1 101 Go\r\nK: key\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nhello"],
        b"\r\n\r\nhello",
    ),
}


@pytest.fixture
async def origin():
    """It answers a request with its `pieces`, and closes at once."""

    async def answer(reader, writer):
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if await reader.read(4096):
            for piece in server.pieces:
                writer.write(piece)
                await writer.drain()
            server.answered += 1
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", port := free_port()) as server:
        server.address, server.answered = f"127.0.0.1:{port}", 0
        yield server


async def test_every_framing_crosses_whole_though_the_backend_closes_meanwhile(rig, origin):
    balancer = await rig.balancer([origin.address], sticky=STICKY)
    for number, (name, (request, pieces, ending)) in enumerate(CASES.items(), 1):
        origin.pieces = [piece.replace(b"K: key", b"K: key%d" % number) for piece in pieces]
        reader, writer = await asyncio.open_connection("127.0.0.1", balancer.port)
        writer.write(request)
        response = await reader.read()
        writer.close()
        assert (response.count(b"\r\nK: key"), response.endswith(ending)) == (1, True), name
        await balancer.until_metric("sessions_learned_total", number)


async def test_a_client_that_leaves_during_the_wait_leaves_nothing_open(rig, origin):
    balancer = await rig.balancer([origin.address], sticky=STICKY | {"place": "least_sessions"})
    origin.pieces = CASES["a length"][1]
    os.kill(balancer.process.pid, signal.SIGSTOP)
    writers = []
    for request in GET, GET.replace(b"Host", b"K: unknown\r\nHost"):
        writers.append((await asyncio.open_connection("127.0.0.1", balancer.port))[1])
        writers[-1].write(request)
    await until(lambda: origin.answered)
    for writer in writers:
        writer.close()
    os.kill(balancer.process.pid, signal.SIGCONT)

    async def idle():
        return await balancer.metric("connections_open") == 0

    await until(idle)
    await balancer.until_backend(origin.address, in_flight=0, sessions=1)


async def test_a_tls_backend_that_closes_during_the_wait_still_has_its_answers_passed_on(rig):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(ca := str(rig.directory / "ca.pem"))

    async def answer(reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError):
            head = await reader.readuntil(b"\r\n\r\n")
            name = "an upgrade" if b"Upgrade" in head else "a length"
            if head.startswith(b"POST"):
                await reader.readexactly(200_000)
            writer.write(CASES[name][1][0].replace(b"key", os.urandom(8).hex().encode()))
        writer.close()

    upload = b"POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 200000\r\n\r\n" + bytes(200_000)
    async with await asyncio.start_server(answer, "127.0.0.1", port := free_port(), ssl=context):
        backend = {"address": f"https://127.0.0.1:{port}", "ca": ca}
        balancer = await rig.balancer([backend], sticky=STICKY)
        for requests, ending in (UPGRADE, b"hello"), (upload + GET, b"ok"):
            os.kill(balancer.process.pid, signal.SIGSTOP)  # so that the wait is a long one
            reader, writer = await asyncio.open_connection("127.0.0.1", balancer.port)
            writer.write(requests)
            response = await reader.read()
            writer.close()
            os.kill(balancer.process.pid, signal.SIGCONT)
            assert (response.endswith(ending), b" 502 " in response) == (True, False)
            await balancer.reload()

import asyncio
import ssl
from contextlib import asynccontextmanager

import pytest
import trustme

from stickylb.health.opinion import CLOSED, UNCLOSED
from stickylb.health.prober import probe
from stickylb.settings import Backend, Health
from tests.harness.ports import free_port

PATIENT = Health(path="/healthz", timeout=30)


@asynccontextmanager
async def answering(response, then_close=True, **options):
    heads, writers = [], []

    async def serve(reader, writer):
        writers.append(writer)
        if response is not None:
            heads.append(await reader.readuntil(b"\r\n\r\n"))
            writer.write(response)
        if then_close:
            writer.close()

    port = free_port()
    server = await asyncio.start_server(serve, "127.0.0.1", port, **options)
    yield Backend("A", f"127.0.0.1:{port}"), heads
    server.close()
    for writer in writers:
        writer.transport.abort()


@pytest.mark.parametrize(
    ("response", "passed", "reason"),
    [
        (b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok", True, "status 200"),
        (b"HTTP/1.0 302 Found\r\nLocation: /elsewhere\r\n\r\n", True, "status 302"),
        (b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 503 Busy\r\n\r\n", False, "status 503"),
        (b"HTTP/1.1 404 Not Found\r\n\r\n", False, "status 404"),
        (b"SSH-2.0-server\r\n", False, "answered, but not in HTTP"),
        (b"", False, "closed the connection with no answer"),
    ],
)
async def test_a_get_is_judged_by_its_final_status(response, passed, reason):
    async with answering(response) as (backend, _):
        result = await probe(backend, (), PATIENT)
    assert (result.passed, result.reason, result.silent) == (passed, reason, False)


async def test_host_and_status_are_configurable_and_an_endless_body_is_not_awaited():
    health = Health(path="/up?x=1", host="app.example", status=((401, 401),), timeout=30)
    async with answering(b"HTTP/1.1 401 No\r\n\r\nand so on", then_close=False) as (backend, heads):
        assert (await probe(backend, (), health)).passed
    assert heads[0].startswith(b"GET /up?x=1 HTTP/1.1\r\nHost: app.example\r\n")


CHUNKS = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
LACKS = "status 200, but the body lacks health.expect"


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nall ready", "status 200"),
        (CHUNKS + b"3\r\nrea\r\n2\r\ndy\r\n", "status 200"),
        (b"HTTP/1.1 200 OK\r\n\r\n" + bytes(16_379) + b"ready", "status 200"),
        (b"HTTP/1.1 200 OK\r\n\r\n" + bytes(16_380) + b"ready", LACKS),
        (b"HTTP/1.1 200 ready\r\nContent-Length: 5\r\n\r\nREADY", LACKS),
        (CHUNKS + b"7\r\nloading\r\n0\r\n\r\n", LACKS),
        (b"HTTP/1.1 503 No\r\nContent-Length: 5\r\n\r\nready", "status 503"),
    ],
    ids=range(7),
)
async def test_expected_text_is_sought_in_the_start_of_the_body(response, reason):
    async with answering(response, then_close=False) as (backend, _):
        result = await probe(backend, (), Health(path="/", expect="ready", timeout=30))
    assert (result.passed, result.reason) == (reason == "status 200", reason)


async def test_a_probe_can_be_a_head_and_go_to_another_port():
    response = b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n"
    async with answering(response, then_close=False) as (checker, heads):
        port = int(checker.address.rpartition(":")[2])
        health = Health(path="/", method="HEAD", port=port, timeout=30)
        assert (await probe(Backend("A", f"127.0.0.1:{free_port()}"), (), health)).passed
    assert heads[0].startswith(b"HEAD / HTTP/1.1\r\nHost: 127.0.0.1:%d\r\n" % port)
    refused = await probe(Backend("A", f"127.0.0.1:{free_port()}"), (), health)
    assert refused.reason == f"connection refused on port {port}"


async def test_silence_is_told_apart_from_refusal():
    async with answering(None, then_close=False) as (backend, _):
        silent = await probe(backend, (), Health(path="/", timeout=0.3))
        assert await probe(backend, (), Health(timeout=0.3)) == UNCLOSED
    refused = await probe(backend, (), PATIENT)
    assert (silent.passed, silent.silent) == (False, True)
    assert refused == (False, "connection refused", False, False)


async def test_without_a_path_a_backend_that_closes_its_side_passes():
    async with answering(None) as (backend, heads):
        assert await probe(backend, (), Health(timeout=30)) == CLOSED
    assert heads == []


async def test_a_probe_verifies_the_certificate_as_a_request_would(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("app.example").configure_cert(context)
    authority.cert_pem.write_to_path(ca := str(tmp_path / "ca.pem"))
    async with answering(b"HTTP/1.1 204 OK\r\n\r\n", ssl=context) as (plain, _):
        address = f"https://{plain.address}"
        right = await probe(Backend("A", address, ca=ca, server_name="app.example"), (), PATIENT)
        wrong = await probe(Backend("A", address, ca=ca, server_name="b.example"), (), PATIENT)
    assert right.passed
    assert wrong.reason.startswith("certificate not accepted: Hostname mismatch")

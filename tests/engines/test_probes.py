"""Control's probes of a backend that has `http2`."""

import socket

import pytest

from stickylb.health.http2 import GRPC_CHECK
from stickylb.health.prober import probe
from stickylb.settings import Backend, Health
from tests.engines.servers import NOT_SERVING, SERVING, grpc_server, h2_server


async def probed(address, ca=None, timeout=20.0, **health):
    backend = Backend("A", address, ca=ca, http2=True)
    return await probe(backend, ["127.0.0.1"], Health(timeout=timeout, **health))


@pytest.mark.parametrize(
    ("service", "health", "expected"),
    [
        (None, {}, (True, "speaks HTTP/2")),
        (None, {"path": "/healthz"}, (True, "gRPC: no health service")),
        (None, {"path": GRPC_CHECK}, (False, "gRPC: no health service")),
        (SERVING, {"path": "/healthz"}, (True, "gRPC: serving")),
        (SERVING, {"path": GRPC_CHECK}, (True, "gRPC: serving")),
        (NOT_SERVING, {"path": "/healthz"}, (False, "gRPC: not serving")),
        (NOT_SERVING, {"path": "/healthz", "method": "HEAD"}, (False, "gRPC: not serving")),
        (NOT_SERVING, {"path": GRPC_CHECK}, (False, "gRPC: not serving")),
    ],
)
async def test_a_grpc_server_is_asked_by_its_health_service(service, health, expected):
    with grpc_server(service) as address:
        assert (await probed(address, **health))[:2] == expected


@pytest.mark.parametrize(
    ("status", "health", "expected"),
    [
        (200, {}, (True, "status 200")),
        (503, {}, (False, "status 503")),
        (405, {}, (False, "status 405")),
        (405, {"status": ((405, 405),)}, (True, "status 405")),
        (200, {"expect": "ell"}, (True, "status 200")),
        (200, {"expect": "ill"}, (False, "status 200, but the body lacks health.expect")),
    ],
)
async def test_any_other_server_is_judged_by_its_status_and_its_body(status, health, expected):
    async with h2_server(status) as address:
        assert (await probed(address, path="/healthz", **health))[:2] == expected


async def test_a_server_that_is_frozen_or_never_answers_is_silent():
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        assert (await probed(f"127.0.0.1:{frozen.getsockname()[1]}", timeout=0.2)).silent
    async with h2_server(None) as address:
        assert (await probed(address, timeout=0.2, path="/")).silent


@pytest.mark.parametrize(
    ("offer", "reason"), [("h2", "status 200"), ("http/1.1", "does not offer HTTP/2 by ALPN")]
)
async def test_under_tls_it_needs_alpn(authority, offer, reason):
    context = authority.server("127.0.0.1")
    context.set_alpn_protocols([offer])
    async with h2_server(tls=context) as address:
        assert (await probed(f"https://{address}", authority.file, path="/")).reason == reason


async def test_a_server_of_http1_fails_unless_it_is_on_the_health_port(rig):
    app = await rig.app("A")
    assert (await probed(app.address))[:2] == (False, "answered, but not in HTTP/2")
    with grpc_server() as address:
        assert (await probed(address, path="/healthz", port=app.port))[:2] == (True, "status 200")

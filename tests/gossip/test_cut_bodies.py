"""A body that only a close ends must not look whole when something on its way dies."""

import asyncio

import pytest

from tests.harness.balancers import agreed
from tests.harness.stage import GET
from tests.harness.wire import Origin, Wire

UNFRAMED = b"HTTP/1.1 200 OK\r\n\r\n"
OLD_GET = b"GET / HTTP/1.0\r\n\r\n"


@pytest.fixture
def origin():
    origin = Origin()
    yield origin
    origin.close()


def begin_download(balancer, origin, request):
    client = Wire.to(balancer.port).send(request)
    while not (backend := origin.accept()).read(1):
        backend.close()  # a probe
    backend.head()
    backend.send(UNFRAMED + b"begun")
    client.through(b"begun")
    return client, backend


async def test_a_killed_balancer_resets_an_http_1_0_client(rig, origin):
    balancer = await rig.balancer([origin.address])
    client, backend = begin_download(balancer, origin, OLD_GET)
    sent = backend.flood()
    backend.close()
    assert client.rest() == bytes(sent)  # however far behind it is, a whole body ends in order

    client, _ = begin_download(balancer, origin, OLD_GET)
    balancer.kill()
    client.expect_reset()


async def test_a_cut_shows_through_a_peer(network, rig, origin):
    health = {"interval": "1h", "fall": 100}
    balancers = rig.prepare_cluster(2, [origin.address], health=health)
    near, peer = await asyncio.gather(*map(network.start, balancers))
    await agreed(balancers)
    network.block(near, origin.port, "reject")

    client, backend = begin_download(near, origin, GET)
    backend.close()
    client.expect(b"\r\n0\r\n\r\n").close()

    client, backend = begin_download(near, origin, GET)
    backend.reset()
    assert client.read(7) == b"\r\n"

    client, _ = begin_download(near, origin, GET)
    peer.kill()
    assert client.read(7) == b"\r\n"

"""A real balancer, with too little memory or too few descriptors for what is asked of it."""

import resource
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.harness.clients import addresses, fetch, placement, websocket
from tests.harness.namespaces import network
from tests.harness.ports import free_port
from tests.harness.scarcity import no_port_free_to, unbound
from tests.harness.stage import CHUNKED, GET, OK, SWITCHED, UPGRADE, closing, post
from tests.harness.waiting import until
from tests.harness.wire import Origin, Wire
from tests.harness.workers import cap_memory

__all__ = ["network"]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
HEADROOM = 32 << 20
RARE_PROBES = {"interval": "1h"}


@pytest.fixture
def origin():
    origin = Origin()
    yield origin
    origin.close()


def asked(origin):
    """The next connection that is not a probe's."""
    while not (wire := origin.accept()).read(1):
        wire.close()
    wire.head()
    return wire


async def test_floods_of_every_kind_fit_under_a_cap_on_memory(rig, origin):
    balancer = await rig.balancer([origin.address], health=RARE_PROBES)
    (worker,) = balancer.workers()
    cap_memory(worker, HEADROOM)
    clients = []

    def connect():
        clients.append(Wire.to(balancer.port))
        return clients[-1]

    def pour(wire, start, unit):
        block = unit * ((1 << 20) // len(unit))
        wire.socket.settimeout(0.3)
        with suppress(TimeoutError, ConnectionError):
            wire.send(start)
            for _ in range(3 * HEADROOM >> 20):
                wire.send(block)

    header = b"A: " + b"a" * 30000 + b"\r\n"
    for start, unit in [
        (GET[:-2], header),
        (post(None) + b"0\r\n", header),
        (post(1 << 40), b"a"),
        (post(None), b"40\r\n%b\r\n" % bytes(64)),
        (b"", GET),
        (UPGRADE, b"a"),
    ]:
        pour(connect(), start, unit)
    while origin.was_dialled():
        pass
    for request, start, unit in [
        (GET, OK[:17], header),
        (GET, CHUNKED + b"0\r\n", header),
        (GET, CHUNKED + b"ffffffffff\r\n", b"a"),
        (UPGRADE, SWITCHED, b"a"),
    ]:
        connect().send(request)
        pour(asked(origin), start, unit)

    client = connect().send(GET)
    asked(origin).send(OK)
    client.expect(OK)
    assert balancer.workers() == [worker]
    assert "MemoryError" not in balancer.log_text()
    for client in clients:
        client.close()


async def test_running_out_of_descriptors_sheds_load_and_blames_no_backend(rig, origin):
    balancer, proxied = rig.prepare([origin.address], health=RARE_PROBES), free_port()
    second = {"address": f"127.0.0.1:{proxied}", "proxy_protocol": True}
    balancer.write(listen=[balancer.config["listen"], second], trusted_proxies="127.0.0.1")
    await balancer.start()
    (worker,) = balancer.workers()
    resource.prlimit(worker, resource.RLIMIT_NOFILE, (48, 48))
    descriptors = Path(f"/proc/{worker}/fd")
    crowd = [Wire.to(balancer.port) for _ in range(60)]
    await until(lambda: len(list(descriptors.iterdir())) >= 48)
    assert crowd[-1].ended() == b""

    patient = Wire.to(proxied).send(b"PROXY UNKNOWN\r\n")
    await balancer.until_logged("cannot accept connections")
    assert crowd[0].send(GET).refusal() == (503, "the balancer is overloaded")
    for client in crowd:
        client.close()

    async def drained():
        return await balancer.metric("connections_open") == 1

    await until(drained)
    for client in patient, Wire.to(balancer.port):
        client.send(GET)
        asked(origin).send(closing(OK))
        client.expect(OK).close()
    assert not await balancer.metric("backend_errors_total")
    assert await balancer.metric("backend_up") == 1
    assert balancer.workers() == [worker]
    await balancer.until_logged("refusing requests", reason="too many open files")


async def test_running_out_of_ports_is_503_and_moves_no_session(network, rig):
    a, b = await rig.apps("AB", process=True)
    health = {"interval": "100ms", "timeout": "5s"}
    balancer = await rig.balancer([a, b], health=health, sticky={"hold": "10m", "grace": "0s"})
    homes = await placement(balancer.url, addresses(20))
    client = next(client for client, backend in homes.items() if backend == "A")
    await balancer.restart()  # for a worker that has no idle connection to A
    wire = Wire.to(balancer.port, client)

    def shortages():
        admin = unbound(balancer.admin_port).send(b"GET /metrics HTTP/1.0\r\n\r\n")
        text = admin.rest().decode()
        admin.close()
        return float(text.split('\nstickylb_shortages_total{resource="ports"} ')[1].split()[0])

    with no_port_free_to(a.port):
        assert wire.send(GET).refusal() == (503, "the balancer is overloaded")
        await until(lambda: shortages() > 5)  # more probes than it takes to call a backend down
    wire.close()
    assert await placement(balancer.url, list(homes)) == homes
    await balancer.until_logged("out of ports")
    assert not balancer.logged("backend is down")
    assert not await balancer.metric("backend_errors_total")


async def test_a_balancer_with_no_room_for_a_client_is_unready(rig):
    balancer = await rig.balancer(await rig.apps("A"), limits={"connections": 1})
    async with websocket(f"{balancer.url}/ws"):
        assert "limits.connections" in await balancer.until_readyz(503)
        assert (await fetch(balancer.url)).status == 503
    await balancer.until_readyz(200)
    assert (await fetch(balancer.url)).status == 200


async def test_a_balancer_is_unready_once_all_its_workers_are_out_of_descriptors(rig):
    balancer = await rig.balancer(await rig.apps("A"), workers=2)
    first, second = balancer.workers()
    limits = resource.prlimit(first, resource.RLIMIT_NOFILE)
    for pid in first, second:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    assert await balancer.until_readyz(503) == "every worker is out of descriptors"
    resource.prlimit(first, resource.RLIMIT_NOFILE, limits)
    await balancer.until_readyz(200)

"""Real Redis servers behind the TCP listeners of two balancers."""

import asyncio
import subprocess
from contextlib import suppress

import pytest

from stickylb import Ring
from tests.harness.balancers import agreed, all_hold, command
from tests.harness.clients import addresses
from tests.harness.engines import each_engine
from tests.harness.members import until_everywhere
from tests.harness.ports import free_port
from tests.harness.tools import tool
from tests.harness.waiting import until

pytestmark = each_engine


class Client:
    """Inline commands, which is all of the protocol that these tests need."""

    @classmethod
    async def connect(cls, port, source="127.0.0.1"):
        client = cls()
        streams = await asyncio.open_connection("127.0.0.1", port, local_addr=(source, 0))
        client.reader, client.writer = streams
        return client

    async def ask(self, line):
        self.writer.write(f"{line}\r\n".encode())
        reply = await self.reader.readline()
        if reply.startswith(b"$") and reply != b"$-1\r\n":
            return (await self.reader.readexactly(int(reply[1:]) + 2))[:-2].decode()
        return reply[1:-2].decode()


async def ask(port, line, source="127.0.0.1"):
    client = await Client.connect(port, source)
    try:
        return await client.ask(line)
    finally:
        client.writer.close()


@pytest.fixture
async def redis(tmp_path):
    """Starts a server that knows its name, and gives its entry for a file."""
    processes = {}

    async def start(name):
        port = free_port()
        options = "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", tmp_path
        processes[name] = subprocess.Popen(
            [tool("redis-server"), *options], stdout=subprocess.DEVNULL
        )

        async def named():
            with suppress(ConnectionError):
                return await ask(port, f"SET name {name}") == "OK"

        await until(named)
        return {"name": name, "address": f"127.0.0.1:{port}"}

    start.processes = processes
    yield start
    for process in processes.values():
        process.kill()
        process.wait()


async def cluster(rig, backends, **config):
    balancers = rig.prepare_cluster(
        2, backends, health={"interval": "100ms", "timeout": "5s"}, **config
    )
    for balancer in balancers:
        balancer.config["listen"] = [{"address": f"127.0.0.1:{balancer.port}", "tcp": "default"}]
    await asyncio.gather(*(balancer.start() for balancer in balancers))
    await agreed(balancers)
    return balancers


async def homes(balancer, clients):
    return {client: await ask(balancer.port, "GET name", client) for client in clients}


async def test_clients_keep_their_server_through_a_join_a_drain_and_anothers_death(rig, redis):
    backends, clients = [await redis(name) for name in "ABC"], addresses(40)
    first, second = both = await cluster(rig, backends, sticky={"hold": "10m", "grace": 0})
    before, ring = await homes(first, clients), Ring(list("ABC"))
    assert before == await homes(second, clients) == {each: ring.owner(each) for each in clients}
    await all_hold(both, len(clients))

    backends.append(await redis("D"))
    for balancer in both:
        await balancer.reload(backends=backends)
    await until_everywhere(both, "D", state="up")
    await first.change("PATCH", "A", {"draining": True})
    assert await homes(second, clients) == before
    assert set((await homes(second, addresses(40, block=2))).values()) == set("BCD")

    redis.processes["B"].kill()
    redis.processes["B"].wait()
    after = await homes(first, clients)  # with no wait for the verdict
    assert {before[each] for each in clients if after[each] != before[each]} == {"B"}
    await until_everywhere(both, "B", state="down")
    assert await homes(second, clients) == await homes(first, clients)
    await first.until_metric("requests_total", 3 * len(clients), code="tcp")
    assert not await first.metric("requests_total", code="502")


async def test_a_drain_waits_for_a_subscriber_and_only_force_ends_it(rig, redis):
    first, second = await cluster(rig, [await redis(name) for name in "AB"])
    subscriber = await Client.connect(second.port)
    home = await subscriber.ask("GET name")
    subscriber.writer.write(b"SUBSCRIBE news\r\n")
    await subscriber.reader.readuntil(b":1\r\n")
    assert await ask(first.port, "PUBLISH news hello") == "1"
    await subscriber.reader.readuntil(b"hello\r\n")

    drain = "backend", "drain", home, "--admin", first.admin
    assert (await command(*drain, "--deadline", "1s")).status == 1
    assert (await first.change("GET", home))["tunnels"] == 1
    assert await ask(first.port, "GET name") != home
    assert (await command(*drain, "--force")).status == 0
    with pytest.raises(ConnectionResetError):
        await subscriber.reader.read()
    subscriber.writer.close()


async def test_a_client_that_half_closes_gets_every_reply_beside_an_http_app(rig, redis):
    port, app = free_port(), await rig.app("web")
    balancer = rig.prepare(
        [app], health={"path": "/healthz"}, pools={"cache": {"backends": [await redis("A")]}}
    )
    listen = [balancer.config["listen"], {"address": f"127.0.0.1:{port}", "tcp": "cache"}]
    balancer.write(listen=listen)
    await balancer.start()
    await balancer.until_backend("A", pool="cache", state="up")
    client = await Client.connect(port)
    client.writer.write(b"INCR n\r\n" * 1000)
    client.writer.write_eof()
    assert (await client.reader.read()).split() == [b":%d" % n for n in range(1, 1001)]
    client.writer.close()

"""What a balancer makes of whatever reaches its cluster port."""

import asyncio
import random
import socket
from collections import Counter
from contextlib import ExitStack, suppress

from stickylb.cluster import wire
from stickylb.cluster.messages import Relay
from stickylb.cluster.stream import Stream
from stickylb.cluster.transport import MOST_OPENING
from stickylb.proxy.dialler import CONFIRMED
from tests.harness.clients import fetch
from tests.harness.members import members
from tests.harness.namespaces import port_of
from tests.harness.ports import free_port
from tests.harness.waiting import until

SECRET = "s" * 32
KEYS = wire.Keys("stickylb", [SECRET])
GREETING = wire.greeting(bytes(wire.GREETING_SIZE - 1))


async def rejected(balancer, reason, count):
    async def counted():
        return await balancer.metric("gossip_rejected_total", reason=reason) == count

    await until(counted)


async def converse(balancer, reply):
    """Send what `reply` makes of the balancer's greeting, and wait for it to close."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port_of(balancer))
    sent = reply(await reader.readexactly(wire.GREETING_SIZE))
    writer.write(sent)
    with suppress(OSError):  # it may have reset the connection by now
        writer.write_eof()
        await reader.read()
    writer.close()
    return sent


def relay_request(theirs):
    frames = wire.Frames(KEYS, GREETING, theirs, calling=True)
    return GREETING + frames.seal(wire.encode(Relay("default", "A")))


async def relay(balancer, pool, backend):
    """The first byte that comes back."""
    with Stream(socket.socket(), Counter()) as stream:
        await stream.connect(balancer.config["cluster"]["listen"])
        await stream.greet(KEYS, calling=True)
        await stream.send(Relay(pool, backend))
        return await stream.peek()


async def test_bad_packets_are_counted_and_a_relay_goes_only_to_the_pool(rig):
    a, noise, loop = await rig.app("A"), random.Random(1), asyncio.get_running_loop()
    with ExitStack() as sockets:
        udp = sockets.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(("127.0.0.1", free_port()))
        udp.setblocking(False)
        seeds = {"peers": [f"127.0.0.1:{udp.getsockname()[1]}"], "secret": SECRET}
        balancer = await rig.prepare_cluster(1, [a], cluster=seeds)[0].start()
        where, genuine = ("127.0.0.1", port_of(balancer)), await loop.sock_recv(udp, 2000)

        udp.sendto(genuine, where)
        for reason, packets in {
            "replayed": [genuine] * 50,
            "truncated": [genuine[: size % wire.OVERHEAD] for size in range(50)],
            "version": [b"\xff" + noise.randbytes(100) for _ in range(50)],
            "foreign": [genuine[:-1], b"\x01" * 9000]
            + [b"\x01" + noise.randbytes(100) for _ in range(48)],
        }.items():
            for packet in packets:
                udp.sendto(packet, where)
            await rejected(balancer, reason, 50)

        recorded = await converse(balancer, relay_request)
        await converse(balancer, lambda _: recorded)
        await converse(balancer, lambda _: GREETING + noise.randbytes(100))
        await rejected(balancer, "foreign", 52)
        await converse(balancer, lambda _: b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        await rejected(balancer, "version", 51)
        for size in 5, len(GREETING) + 5, len(GREETING) + wire.Frames.LENGTH_SIZE, -1:
            await converse(balancer, lambda theirs, size=size: relay_request(theirs)[:size])
        await converse(balancer, lambda _: b"")  # as a TCP health check does
        await rejected(balancer, "truncated", 54)

        outsider = sockets.enter_context(socket.create_server(("127.0.0.1", free_port())))
        assert await relay(balancer, "default", f"127.0.0.1:{outsider.getsockname()[1]}") == b""
        assert await relay(balancer, "default", a.address) == b""
        assert await relay(balancer, "other", "A") == b""

        # Connections that say nothing do not keep a peer out.
        for _ in range(MOST_OPENING + 10):
            sockets.enter_context(socket.create_connection(where))
        assert await relay(balancer, "default", "A") == CONFIRMED

    await until(lambda: len(balancer.logged("dropped gossip")) == 2)
    assert await members(balancer) == {"lb-1": "alive"}
    assert (await fetch(balancer.url)).backend == "A"


async def test_another_cluster_on_a_members_address_stays_apart(rig):
    ours, theirs = await rig.apps("AB")
    stayer, goner = await rig.cluster(2, [ours], cluster={"secret": SECRET})
    goner.kill()

    # The stranger has the dead member's address and node name, and the other as its seed.
    stranger = await rig.balancer([theirs], cluster=goner.config["cluster"] | {"name": "other"})
    await assert_apart(stayer, stranger)
    stranger.kill()
    stranger = await rig.balancer([theirs], cluster=goner.config["cluster"] | {"secret": "t" * 32})
    await assert_apart(stayer, stranger)


async def assert_apart(stayer, stranger):
    for balancer in stayer, stranger:
        before = await balancer.metric("gossip_rejected_total", reason="foreign")

        async def hears_the_other(balancer=balancer, before=before):
            return await balancer.metric("gossip_rejected_total", reason="foreign") > before

        await until(hears_the_other)
        await balancer.until_logged("another cluster, or sealed with another secret")
    assert await members(stranger) == {"lb-2": "alive"}
    assert list(await stranger.backends()) == ["B"]
    assert list(await stayer.backends()) == ["A"]

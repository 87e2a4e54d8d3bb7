import asyncio
from mmap import mmap
from types import SimpleNamespace

from stickylb.cluster.records import Member
from stickylb.cluster.replication import Replication
from stickylb.cluster.sessions import Sessions
from stickylb.routing.view import View
from stickylb.settings import Placement, Sticky
from tests.harness.waiting import until


async def test_a_peer_that_advertises_another_address_is_followed_there():
    called = []

    async def call(address, follow):
        called.append(address)
        raise ConnectionRefusedError

    sessions = Sessions(lambda pool, size: mmap(-1, size))
    sessions.configure({"p": View(Placement(), Sticky(hold=60.0, capacity=9), {})}, {})
    membership = SimpleNamespace(peers=[Member("lb", "127.0.0.1:1", boot=7, incarnation=1)])
    node, transport = SimpleNamespace(membership=membership), SimpleNamespace(call=call)
    running = asyncio.create_task(Replication(sessions, node, transport).run())
    await until(lambda: called)

    membership.peers = [Member("lb", "127.0.0.2:1", boot=7, incarnation=2)]
    await until(lambda: "127.0.0.2:1" in called, within=10)
    running.cancel()

"""The streams that carry holds, over links that fall silent and are never found broken."""

import asyncio
from itertools import permutations
from mmap import mmap
from time import monotonic
from types import SimpleNamespace

import pytest

from stickylb.cluster import replication
from stickylb.cluster.sessions import Sessions, Visit
from stickylb.routing.ring import Ring
from stickylb.routing.router import Router, token
from stickylb.routing.view import Standing, View
from stickylb.settings import Backend, Placement, Sticky
from tests.harness.waiting import until

NAMES = "abc"
VIEW = View(Placement(), Sticky(hold=600, capacity=10), {"A": Standing(Backend("A", "a:1"))})


class Balancer:
    """It stands in for its own transport."""

    def __init__(self, name, everyone, cut):
        self._name, self._everyone, self._cut = name, everyone, cut
        self.sessions = Sessions(lambda pool, size: mmap(-1, size))
        self.sessions.configure({"default": VIEW}, {})
        after = NAMES.index(name) + 1
        peers = [
            SimpleNamespace(node=each, address=each, boot=1)
            for each in (NAMES * 2)[after : after + len(NAMES) - 1]
        ]
        node = SimpleNamespace(membership=SimpleNamespace(peers=peers))
        self.replication = replication.Replication(self.sessions, node, self)
        self.replication.filled = True

    async def call(self, address, follow):
        stream = Stream()
        if {self._name, address} != self._cut:
            stream.serving = asyncio.create_task(
                self._everyone[address].replication.serve(stream, follow)
            )
        return stream


class Stream(asyncio.Queue):
    send, receive, serving = asyncio.Queue.put, asyncio.Queue.get, None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self.serving is not None:
            self.serving.cancel()


@pytest.mark.parametrize(("maker", "other"), list(permutations(NAMES, 2)))
async def test_a_hold_goes_round_a_cut_link_before_the_cut_is_noticed(monkeypatch, maker, other):
    monkeypatch.setattr(replication, "BROKEN_AFTER", 1000)
    everyone = {}
    everyone |= {name: Balancer(name, everyone, {maker, other}) for name in NAMES}
    running = [asyncio.create_task(each.replication.run()) for each in everyone.values()]
    try:
        router, visit = Router("default", VIEW, Ring(["A"])), Visit(7, token("default", "A"))
        everyone[maker].sessions.visited(router, [visit], monotonic(), 0)
        await until(lambda: len(everyone[other].sessions.tables["default"]), within=10)
    finally:
        for task in running:
            task.cancel()
        await asyncio.wait(running)

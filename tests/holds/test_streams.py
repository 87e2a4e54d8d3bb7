"""The task that runs the replication of holds."""

import asyncio
from random import Random
from types import SimpleNamespace

import pytest

from stickylb.control.hold_streams import HoldStreams
from stickylb.control.tasks import Tasks
from stickylb.holds.messages import Follow, Receipt
from stickylb.holds.replication import Replication
from stickylb.holds.store import HoldStore
from tests.harness.waiting import until

ALONE = SimpleNamespace(node=SimpleNamespace(membership=SimpleNamespace(peers=[])))


@pytest.mark.parametrize("asker", ["a worker", "a peer"])
async def test_the_workers_are_heard_before_a_catch_up_is_answered_and_only_then(asker):
    replication, events = Replication(HoldStore(None, Random(1)), boot=1), []
    streams = HoldStreams(replication, ALONE, Tasks())
    running = asyncio.create_task(
        streams.run(lambda: events.append("heard"), lambda done: events.append("stepped"))
    )
    await until(lambda: events)
    if asker == "a worker":
        replication.catch_up(1, 0.0)
    else:
        replication.received(replication.accepted(Follow(None)), Receipt(1, 0), 0.0)
    before = len(events)
    await until(lambda: streams.wake() or len(events) >= before + 3)
    running.cancel()
    assert (events.index("heard"), events.count("heard")) == (before, 1)

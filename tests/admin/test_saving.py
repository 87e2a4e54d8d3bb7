import asyncio
import threading
from contextlib import closing
from random import Random
from time import monotonic

from stickylb.cluster import records
from stickylb.cluster.node import Node
from stickylb.cluster.records import Override
from stickylb.control.overrides import Overrides
from stickylb.control.state import State
from stickylb.settings import Settings


async def test_a_write_whose_caller_was_cancelled_cannot_overtake_a_later_one(tmp_path):
    """A stop cancels the inquiries that are saving, and then saves."""
    began, go_on, ended = (threading.Event() for _ in range(3))

    class SlowAtFirst(State):
        def save_overrides(self, overrides):
            if began.is_set():
                return super().save_overrides(overrides)
            began.set()
            go_on.wait()
            super().save_overrides(overrides)
            return ended.set()

    node = Node("lb", "127.0.0.1:1", Random(0), monotonic(), 0.0)
    drains = [Override("p", name, "draining", 1, "peer", True) for name in "AB"]
    with closing(SlowAtFirst(Settings({}, str(tmp_path)))) as state:
        overrides = Overrides(node, state)
        node.learn([records.encode(drains[0]).raw], monotonic())
        first = asyncio.create_task(overrides.save())
        await asyncio.to_thread(began.wait)
        first.cancel()
        node.learn([records.encode(drains[1]).raw], monotonic())
        second = asyncio.create_task(overrides.save())
        await asyncio.wait([second], timeout=0.2)  # its chance to go first
        go_on.set()
        await asyncio.gather(second, asyncio.to_thread(ended.wait))
        assert state.load_overrides() == drains

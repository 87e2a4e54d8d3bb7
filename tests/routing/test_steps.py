"""Control's long work leaves its event loop free for gossip, however large the ring is."""

import asyncio
import sys
from itertools import count

import pytest

from stickylb import Ring
from stickylb.control import pacing
from stickylb.control.history import History
from stickylb.routing import layout, moves
from stickylb.routing.router import Router
from stickylb.routing.view import BackendView, View
from stickylb.settings import Backend, Placement, Sticky

BY_HEADER = Sticky(by="header:x-user")


def wanted(backends, vnodes):
    return {f"b{i}": layout.Footprint("stickylb", f"b{i}", vnodes) for i in range(backends)}


def router(backends, vnodes, sticky=None):
    footprints = wanted(backends, vnodes)
    views = {name: BackendView(Backend(name, f"{name}:80")) for name in footprints}
    view = View(Placement(vnodes=vnodes), sticky or Sticky(), views)
    return Router("p", view, layout.build(footprints))


class Lines:
    """Counts the lines of Python that this thread runs, which unlike time is the same each run."""

    def __enter__(self):
        self.run, self._before = 0, sys.gettrace()
        sys.settrace(self._trace)
        return self

    def _trace(self, *_):
        self.run += 1
        return self._trace

    def __exit__(self, *_):
        sys.settrace(self._before)


@pytest.mark.parametrize(
    ("had", "has"),
    [
        ({}, wanted(1, 100_000)),
        (wanted(100, 1000), wanted(101, 1000)),
        (wanted(100, 1000), wanted(50, 1000)),
    ],
    ids=["a build", "a join", "many removals"],
)
def test_no_step_of_a_ring_change_takes_much_of_the_ring(had, has):
    steps = layout.rebuild(layout.build(had) if had else Ring([]), had, has)
    with Lines() as lines:
        ends = [0, *(lines.run for _ in steps), lines.run]
    assert max(map(int.__sub__, ends[1:], ends)) < 10_000


async def account(old, new, meanwhile=lambda: None):
    history = History()
    running = asyncio.create_task(history.run())
    for each in old, new:
        history.record({"p": each}, lambda *_: "")
        while not history.caught_up.is_set():
            assert not running.done()
            meanwhile()
            await asyncio.sleep(0)
    running.cancel()
    return history


@pytest.mark.parametrize(("vnodes", "sticky"), [(200, BY_HEADER), (100, None)])
async def test_the_loop_keeps_turning_while_a_rekeys_moves_are_counted(vnodes, sticky, monkeypatch):
    old, new, ends = router(300, 200), router(300, vnodes, sticky), [0]
    monkeypatch.setattr(pacing, "monotonic", count(step=pacing.TURN / 4).__next__)
    with Lines() as lines:
        history = await account(old, new, lambda: ends.append(lines.run))
    # One pass over the ring's 60,000 points, or over the 90,000 pairs of backends, is far more.
    assert max(map(int.__sub__, ends[1:], ends)) < 30_000
    expected = (moves.reshuffle if sticky else moves.moves)(old, new)
    assert history.shares["p"] == expected.after
    assert history.moved["p", "settings"] == pytest.approx(expected.moved)


async def test_a_rekey_that_comes_with_a_join_takes_the_blame():
    old, new = router(3, 50), router(4, 50, BY_HEADER)
    history = await account(old, new)
    assert history.moved["p", "settings"] == pytest.approx(moves.reshuffle(old, new).moved)
    assert (history.moved["p", "join"], history.shares["p"]) == (0, moves.shares(new))

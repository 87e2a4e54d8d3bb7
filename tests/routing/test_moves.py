from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stickylb import Ring
from stickylb.routing.moves import moves, moves_by_cause, reshuffle, reshuffled, shares
from stickylb.routing.ring import SIZE
from stickylb.routing.router import Router
from stickylb.routing.steps import finish
from stickylb.routing.view import BackendView, View
from stickylb.settings import Backend, Placement, Sticky

CELLS = 16
CELL = SIZE // CELLS
# Points stand at the last position of a cell, so one client a cell tells all.
ENDS = range(CELL - 1, SIZE, CELL)


def router(ring, down=()):
    backend_views = {
        n: BackendView(Backend(n, "a:80"), "down" if n in down else "up") for n in ring.backends
    }
    return Router("p", View(Placement(), Sticky(), backend_views), ring)


names = st.sampled_from("ABCD")
points = st.dictionaries(names, st.lists(st.sampled_from(ENDS), min_size=1, max_size=4), min_size=1)
routers = st.builds(router, points.map(Ring.from_points), st.sets(names))


def fractions(items):
    return {item: count / CELLS for item, count in Counter(items).items()}


@given(routers, routers)
def test_moves_equal_a_count_of_every_client(old, new):
    before, after = ([each.first(end) for end in ENDS] for each in (old, new))
    found = moves(old, new)
    assert found.before == shares(old) == fractions(before)
    assert found.after == shares(new) == fractions(after)
    assert found.flows == fractions((a, b) for a, b in zip(before, after, strict=True) if a != b)
    assert found.least <= found.moved <= 1


def by_pair(changed, old, new):
    return finish(moves_by_cause(changed, old, new, shares(old), lambda *pair: pair))


anywhere = st.lists(st.sampled_from([0, *ENDS]) | st.integers(0, SIZE - 1), min_size=1, max_size=3)
steady = st.lists(anywhere, min_size=16, max_size=16)
changing = st.dictionaries(st.sampled_from("AB"), anywhere)


@given(steady, changing, changing, st.sets(st.sampled_from("AB")))
def test_looking_only_at_the_changed_backends_gives_the_same_moves(others, had, has, down):
    rest = {f"n{i}": its for i, its in enumerate(others)} | {"off": [others[0][0], 7]}
    old = router(Ring.from_points(rest | had), {"off"})
    new = router(Ring.from_points(rest | has), {"off", *down})
    assert by_pair({"A", "B"}, old, new) == moves(old, new)[1:]


@given(routers, routers)
def test_moves_summed_as_they_are_found_equal_the_flows(old, new):
    assert by_pair(set("ABCD"), old, new) == moves(old, new)[1:]
    assert reshuffled(shares(old), shares(new)) == pytest.approx(reshuffle(old, new).moved)


def test_a_join_moves_no_more_than_it_must():
    found = moves(router(Ring(list("ABCD"))), router(Ring(list("ABCDE"))))
    assert {target for _, target in found.flows} == {"E"}
    assert found.moved == pytest.approx(found.least) == pytest.approx(0.2, abs=0.01)


def test_nothing_moves_to_or_from_an_empty_pool():
    empty, full = router(Ring([])), router(Ring(["A"]))
    assert moves(empty, full) == ({}, {"A": 1.0}, {})
    assert (moves(full, empty).moved, moves(full, empty).least) == (0, 0)


def test_a_reshuffle_leaves_only_the_lucky():
    four = router(Ring(list("ABCD")))
    assert reshuffle(four, four).moved == pytest.approx(0.75, abs=0.01)

"""The ring's samples and stretches agree with the router, also where the ring wraps."""

from hypothesis import given
from hypothesis import strategies as st

from stickylb.admin.ring import MARGIN, MOST_SKIPPED, owners, stretch
from stickylb.routing.ring import SIZE, Ring
from stickylb.routing.router import Router
from stickylb.routing.view import BackendView, View
from stickylb.settings import Backend, Placement, Sticky

positions = st.integers(0, SIZE - 1) | st.sampled_from([0, SIZE // 2, SIZE - 1])
names = st.sampled_from("abcd")
layouts = st.dictionaries(names, st.lists(positions, min_size=1, max_size=8), min_size=1)


def make_router(layout, down=()):
    backends = {n: BackendView(Backend(n, "x:1"), "down" if n in down else "up") for n in layout}
    return Router("default", View(Placement(), Sticky(), backends), Ring.from_points(layout))


@given(layouts, st.sets(names), st.integers(1, 16))
def test_samples_are_what_the_router_does(layout, down, samples):
    router = make_router(layout, down)
    found, at = owners(router, samples), [i * SIZE // samples for i in range(samples)]

    assert [found["backends"][i] for i in found["owners"]] == list(map(router.ring.owner, at))
    assert [found["backends"][i] for i in found["serving"]] == list(map(router.first, at))


@given(layouts, st.sets(names), positions)
def test_a_stretch_is_consecutive_points_through_the_one_that_serves(layout, down, position):
    router = make_router(layout, down)
    found = stretch(router, position)

    laps = (-SIZE, 0, SIZE)
    unrolled = sorted((p + lap - position, n) for n in layout for p in layout[n] for lap in laps)
    owner = next(i for i, (offset, _) in enumerate(unrolled) if offset >= 0)
    chosen = next(i for i in range(owner, len(unrolled)) if unrolled[i][1] in router.eligible)
    listed = min(chosen, owner + MOST_SKIPPED)
    assert [(point["offset"], point["backend"]) for point in found["points"]] == [
        *unrolled[max(0, owner - MARGIN) : listed],
        *unrolled[chosen : chosen + 1 + MARGIN],
    ]
    assert found["omitted"] == chosen - listed
    assert [p["backend"] for p in found["points"] if p["part"] == "chosen"] == [
        router.first(position)
    ]


def test_an_empty_pool_has_nothing_to_draw():
    assert owners(make_router({}), 10) == {"backends": (), "owners": [], "serving": []}
    assert stretch(make_router({}), 0) == {"points": [], "omitted": 0}

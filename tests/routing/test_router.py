from hypothesis import given
from hypothesis import strategies as st

from stickylb import Ring
from stickylb.routing.ring import SIZE
from stickylb.routing.router import Router, token
from stickylb.routing.view import BackendView, View
from stickylb.settings import Backend, Placement, Sticky

positions = st.integers(0, SIZE - 1)
conditions = st.fixed_dictionaries(
    {
        "state": st.sampled_from(["up", "up", "down", "unknown"]),
        "draining": st.booleans(),
        "leaving": st.sampled_from([False, False, True]),
    }
)
pools = st.dictionaries(st.sampled_from("ABCDE"), conditions)


def router(**backends):
    def backend_view(name, draining=False, **fields):
        return BackendView(Backend(name, "a:80", draining=draining), **fields)

    view = View(Placement(), Sticky(), {n: backend_view(n, **each) for n, each in backends.items()})
    return Router("p", view, Ring([backend.name for backend in view.on_ring], vnodes=4))


@given(pools, positions)
def test_the_order_is_the_usable_then_the_doubtful_then_the_draining(backends, position):
    def tier(name):
        return 2 if backends[name]["draining"] else backends[name]["state"] != "up"

    ours = router(**backends)
    expected = sorted(ours.ring.preference(position), key=tier)
    assert set(expected) == {name for name in backends if not backends[name]["leaving"]}
    assert list(ours.order(position)) == expected
    assert ours.first(position) == next(iter(expected), None)
    for pinned in backends:
        others = [name for name in expected if name != pinned]
        assert list(ours.order(position, pinned)) == [pinned, *others]


@given(positions)
def test_a_failover_goes_where_the_verdict_will_send_the_client(position):
    owner, second, _ = router(A={}, B={}, C={}).order(position)
    after = router(**{"A": {}, "B": {}, "C": {}} | {owner: {"state": "down"}})
    assert after.first(position) == second


def test_a_pin_reaches_every_backend_that_is_not_released():
    ours = router(
        A={"draining": True},
        B={"leaving": True},
        C={"state": "down"},
        D={"state": "down", "released": True},
        E={"draining": True, "evicted": True, "released": True},
    )
    assert ours.pinned == {token("p", name): name for name in "ABC"}
    causes = [ours.cause(token("p", name)) for name in "CDEF"]
    assert causes == ["failover", "down", "drain", "removed"]


def test_a_token_is_as_released():
    assert f"{token('default', 'web-1'):016x}" == "96603d4dfddd0a0c"


@given(positions)
def test_a_backend_drained_by_force_is_the_very_last_resort(position):
    ours = router(A={"draining": True, "evicted": True}, B={"draining": True})
    assert list(ours.order(position)) == ["B", "A"]

"""A backend is frozen once every observer has had nothing from it for `grace`."""

import pytest

from stickylb.settings import Sticky
from tests.simulator import Cluster, pool

GRACE = 20.0


def cluster_with_a_down(state):
    cluster = Cluster(4, pool(sticky=Sticky(grace=GRACE)))
    cluster.run(10)
    cluster.servers["A"].state = state
    cluster.until_all(lambda each: each.usable == set("BCD"), within=8)
    return cluster


def is_frozen(balancer):
    return balancer.node.derived.views["default"].backends["A"].frozen


def test_silence_must_last_for_grace_even_where_sessions_move_at_once():
    cluster = cluster_with_a_down("frozen")
    cluster.run(GRACE - 2)
    assert not any(map(is_frozen, cluster))
    cluster.until_all(is_frozen, within=5)


@pytest.mark.parametrize("state", ["refusing", "up"])
def test_any_answer_ends_it(state):
    cluster = cluster_with_a_down("frozen")
    cluster.until_all(is_frozen, within=GRACE + 3)
    cluster.servers["A"].state = state
    cluster.until_all(lambda each: not is_frozen(each), within=2.5)


def test_refusals_are_no_silence():
    cluster = cluster_with_a_down("refusing")
    cluster.run(2 * GRACE)
    assert not any(map(is_frozen, cluster))

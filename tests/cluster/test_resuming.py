"""A member that restarts in place goes on as the member that it was."""

import pytest

from stickylb.cluster.detector import INDIRECT_FOR, RESTART_WITHIN, SUSPECT_FOR
from stickylb.cluster.membership import FORGET_AFTER, HEARSAY_FOR
from stickylb.settings import Sticky
from tests.simulator import Cluster, pool

GRACE = 20.0
HELD = pool(sticky=Sticky(hold=600.0, capacity=1000, grace=GRACE))
DEAD_AFTER = RESTART_WITHIN + INDIRECT_FOR + SUSPECT_FOR


def quiet(size, pools=None, **options):
    """A cluster in which the last votes have been cast, with nothing on record."""
    cluster = Cluster(size, pools, **options)
    cluster.run(10)
    forget_the_past(cluster)
    return cluster


def forget_the_past(cluster):
    for each in cluster:
        each.notices.clear()
        each.changes.clear()


def called(state, balancer):
    return [n.fields["member"] for n in balancer.notices if n.message == f"member is {state}"]


@pytest.mark.parametrize("takes", [0.3, 4, RESTART_WITHIN - 0.5])
@pytest.mark.parametrize("size", [2, 3, 7])
def test_peers_see_no_death_and_no_view_changes(size, takes):
    cluster = quiet(size, HELD)
    cluster.servers["D"].state = "refusing"
    cluster.run(GRACE + 10)
    forget_the_past(cluster)
    restarted, *peers = cluster
    was, views = restarted.node.author.me, restarted.node.derived.views
    cluster.healthy = set("ABC")
    restarted.restart_in_place(takes)
    cluster.run(takes + 30)
    assert [(each.notices, each.changes) for each in peers] == [([], [])] * len(peers)
    assert not any(changed.views for changed in restarted.changes)
    assert (restarted.node.author.me, restarted.node.derived.views) == (was, views)
    assert (restarted.notices, restarted.rejected) == ([], {})
    assert cluster.agrees()


@pytest.mark.parametrize("seed", range(5))
def test_all_can_restart_at_once_again_and_again(seed):
    cluster = quiet(5, seed=seed)
    cluster.healthy = set("ABCD")
    for _ in range(10):
        for each in cluster:
            each.restart_in_place(cluster.rng.uniform(0.1, 3))
            cluster.run(cluster.rng.uniform(0, 0.2))
        cluster.run(3)
    cluster.settle()
    assert not any(called("suspect", each) or called("dead", each) for each in cluster)


def test_what_it_writes_afterwards_beats_what_it_wrote_before():
    cluster = quiet(3)
    restarted = cluster.balancers[0]
    restarted.drain("A")
    restarted.restart_in_place(pools=pool("ABCDE"))
    cluster.until_all(lambda each: each.usable == set("BCDE"), within=3)
    restarted.drain("A", draining=False)
    cluster.servers["B"].state = "refusing"
    cluster.until_all(lambda each: each.usable == set("ACDE"), within=5)
    cluster.run(3)
    votes = cluster.balancers[1].node.store.votes["default", "B"]
    assert not votes[restarted.name].passing


def test_it_learns_what_happened_meanwhile():
    cluster = quiet(3)
    restarted, peer, _ = cluster
    restarted.restart_in_place(5)
    peer.drain("A")
    cluster.servers["B"].state = "refusing"
    cluster.run(5.1)
    assert restarted.usable == set("CD")


@pytest.mark.parametrize("size", [1, 3])
def test_grace_goes_on(size):
    cluster = quiet(size, HELD)
    restarted = cluster.balancers[0]
    cluster.servers["A"].state = "refusing"
    cluster.until(lambda: restarted.backends["A"].state == "down", within=5)
    down_at = cluster.now
    cluster.run(GRACE / 2)
    restarted.restart_in_place(2)
    cluster.until(lambda: restarted.backends["A"].released, within=GRACE)
    assert cluster.now - down_at == pytest.approx(GRACE, abs=0.4)


def test_a_backend_that_the_new_file_lacks_keeps_its_sessions():
    cluster = quiet(1, HELD)
    (lone,) = cluster
    homes = {client: lone.request(client) for client in map(str, range(40))}
    cluster.run(1)
    without_a = pool("BCD", sticky=HELD["default"].sticky)
    for _ in range(2):
        lone.restart_in_place(3, without_a)
        cluster.run(10)
        assert lone.backends["A"].leaving
        assert {client: lone.request(client) for client in homes} == homes


@pytest.mark.parametrize("size", [2, 3, 7])
def test_a_member_that_dies_during_its_restart_is_declared_dead(size):
    cluster = quiet(size)
    cluster.healthy = set("ABCD")
    restarted = cluster.balancers[0]
    restarted.restart_in_place(1)
    restarted.kill()
    took = cluster.until_all(lambda each: each.members["lb0"] == "dead", within=30)
    assert DEAD_AFTER <= took <= DEAD_AFTER + HEARSAY_FOR + 0.5
    cluster.settle()


def test_the_excuse_ends_and_a_slow_member_still_returns():
    cluster = quiet(3)
    restarted, *peers = cluster
    restarted.restart_in_place(30)
    cluster.run(RESTART_WITHIN)
    assert not any(called("suspect", each) for each in peers)
    cluster.run(INDIRECT_FOR + 0.5)
    assert [each.members["lb0"] for each in peers] == ["suspect"] * 2
    cluster.run(SUSPECT_FOR + HEARSAY_FOR)
    assert [each.members["lb0"] for each in peers] == ["dead"] * 2
    cluster.settle(within=20)
    assert not called("dead", restarted)


def test_the_excuse_covers_no_other_member_and_no_later_silence():
    cluster = quiet(3)
    restarted, other, watcher = cluster
    restarted.restart_in_place(RESTART_WITHIN - 1)
    other.kill()
    assert cluster.until(lambda: watcher.members["lb1"] == "dead", within=30) < 8
    cluster.run(RESTART_WITHIN)
    restarted.kill()
    assert cluster.until(lambda: watcher.members["lb0"] == "dead", within=30) < 8


@pytest.mark.parametrize(("takes", "states"), [(1, []), (5, ["suspect"]), (9, ["suspect", "dead"])])
def test_a_peer_that_hears_no_excuse_judges_the_silence_as_any_other(takes, states):
    cluster = quiet(2)
    restarted, peer = cluster
    restarted.restart_in_place(takes, announce=False)
    cluster.run(takes)
    cluster.settle()
    assert [state for state in ("suspect", "dead") if called(state, peer)] == states


def test_the_dead_stay_dead_and_the_forgotten_are_still_pinged():
    cluster = quiet(3)
    *side, cut_off = cluster
    cut_off.configure(seeds=[])
    cluster.partition(side)
    cluster.run(20)
    side[0].restart_in_place()
    cluster.run(1)
    assert side[0].members["lb2"] == "dead"
    cluster.run(FORGET_AFTER + 20)
    side[0].restart_in_place()
    cluster.run(1)
    assert [member.node for member in side[0].node.membership.dead()] == ["lb2"]
    cluster.heal()
    cluster.settle()

"""Each change of a member's state, and the faults that have broken other gossip systems."""

import pytest
from msgspec.structs import replace

from stickylb.cluster import membership, records, wire
from stickylb.cluster.membership import FORGET_AFTER
from stickylb.cluster.records import Member
from tests.simulator import Cluster, pool

YEAR = 365 * 86400


def said(balancer, message):
    return [each.fields.get("member") for each in balancer.notices if each.message == message]


def tell(balancer, member, **changes):
    raw = records.encode(replace(member, **changes)).raw
    balancer.handle(balancer.node.learn, [raw], balancer.now)


def record(balancer):
    return balancer.node.author.me


def test_a_balancer_with_no_seeds_is_ready_after_one_probe():
    cluster = Cluster()
    lone = cluster.add(seeds=[])
    cluster.until(lambda: lone.ready, within=0.05)
    assert lone.usable == set("ABCD")
    assert lone.sent == 0


def test_unknown_to_alive_through_any_seed():
    cluster = Cluster(4)
    cluster.add(seeds=[cluster.balancers[-1].address])
    cluster.settle(within=1)
    assert all(each.members["lb4"] == "alive" for each in cluster)


def test_unknown_stays_unknown_until_it_answers():
    cluster = Cluster(3)
    tell(cluster.balancers[0], Member("ghost", "127.2.0.1:7946", boot=1, incarnation=5))
    cluster.run(5)
    assert not any(said(each, "member is alive").count("ghost") for each in cluster)


def test_alive_stays_alive_while_it_answers_indirect_pings():
    cluster = Cluster(3)
    a, b, _ = cluster
    cluster.partition([a], [b])
    cluster.run(30)
    assert not any(said(each, "member is suspect") for each in cluster)
    a.drain("A")
    cluster.until(lambda: "A" not in b.usable, within=0.1)


def test_alive_to_suspect_on_silence_and_a_suspect_keeps_its_say():
    cluster = Cluster(2)
    a, b = cluster
    b.configure(pool("ABCDE"))
    cluster.run(1)
    b.kill()
    assert cluster.until(lambda: a.members["lb1"] == "suspect", within=4) > 2
    assert "E" in a.usable


def test_suspect_to_alive_by_refutation():
    cluster = Cluster(3)
    a, b, _ = cluster
    before = record(b).incarnation
    tell(a, record(b), state="suspect")
    assert a.members["lb1"] == "suspect"
    cluster.settle(within=0.5)
    assert record(b).incarnation == before + 1
    assert cluster.lapses == []


@pytest.mark.parametrize("size", [2, 7, 16])
def test_suspect_to_dead_within_ten_seconds_of_a_kill(size):
    cluster = Cluster(size)
    cluster.balancers[1].kill()
    cluster.until_all(lambda each: each.members["lb1"] == "dead", within=10)
    assert all(said(each, "member is suspect") == ["lb1"] for each in cluster)
    assert cluster.lapses == []


def test_suspect_to_dead_within_ten_seconds_even_after_long_pauses():
    cluster = Cluster(2)
    a, b = cluster
    for _ in range(3):
        b.pause(5)
        cluster.run(7)
    b.kill()
    cluster.until(lambda: a.members["lb1"] == "dead", within=10)


def test_alive_to_suspect_and_no_further_on_false_news_of_death():
    cluster = Cluster(3)
    a, b, _ = cluster
    tell(a, record(b), state="dead")
    assert a.members["lb1"] == "suspect"
    cluster.settle(within=1)
    cluster.run(5)
    assert not any(said(each, "member is dead") for each in cluster)


def test_suspect_to_dead_on_news_that_it_does_not_refute():
    cluster = Cluster(3)
    a, b, _ = cluster
    b.kill()
    tell(a, record(b), state="dead")
    assert cluster.until(lambda: a.members["lb1"] == "dead", within=3) >= membership.HEARSAY_FOR


def test_alive_to_left_at_once():
    cluster = Cluster(5)
    cluster.balancers[2].leave()
    cluster.until_all(lambda each: each.members["lb2"] == "left", within=0.05)
    cluster.run(15)
    assert not any(said(each, "member is suspect") for each in cluster)
    assert cluster.lapses == []


@pytest.mark.parametrize("address", ["127.1.0.3:7946", "127.1.9.9:7946"])
@pytest.mark.parametrize("state", ["alive", "dead", "left"])
def test_any_state_to_alive_on_a_restart(state, address):
    cluster = Cluster(3)
    old = cluster.balancers[2]
    old.leave() if state == "left" else old.kill()
    cluster.until_all(lambda each: each.members["lb2"] == state, within=10)
    new = cluster.restart(old, address=address)
    cluster.settle(within=3)
    assert all(each.node.store.members["lb2"] == record(new) for each in cluster)
    assert cluster.lapses == []


def test_dead_to_forgotten_and_yet_to_alive_with_no_seed_left():
    cluster = Cluster(2)
    a, b = cluster
    a.configure(seeds=[])
    b.configure(seeds=[])
    cluster.partition([a])
    cluster.run(FORGET_AFTER + 10)
    assert (a.members, b.members) == ({"lb0": "alive"}, {"lb1": "alive"})
    cluster.heal()
    cluster.settle(within=3)


def test_a_partition_outlasts_every_timeout_while_c_is_dead():
    cluster = Cluster(4)
    cluster.servers["C"].state = "refusing"
    cluster.run(15)
    cluster.healthy |= set("ABD")
    cluster.partition(cluster.balancers[:2])
    cluster.run(FORGET_AFTER + 30)
    assert all(len(each.members) == 2 for each in cluster)
    cluster.heal()
    cluster.settle(within=10)
    cluster.run(5)
    assert all(each.backends["C"].state == "down" for each in cluster)
    assert len(cluster.lapses) == 4  # so it was never up in between


def test_a_restart_with_the_clock_set_back_is_accepted_and_so_are_its_changes():
    cluster = Cluster(3)
    a, _, c = cluster
    a.drain("A")
    cluster.run(1)
    c = cluster.restart(c, skew=-YEAR, saved=())
    cluster.settle(within=2)
    c.drain("A", False)
    cluster.until_all(lambda each: "A" in each.usable, within=1)


def test_a_balancer_that_has_run_for_a_year_is_accepted():
    cluster = Cluster(2)
    a, b = cluster
    a.drain("A")
    cluster.run(1)
    for each in (a, b):
        each.age(YEAR)
    cluster.run(10)
    newcomer = cluster.add(skew=YEAR)
    cluster.settle(within=2)
    newcomer.drain("A", False)
    cluster.until_all(lambda each: each.usable == set("ABCD"), within=1)
    assert not any(said(each, "member is suspect") or each.rejected for each in cluster)


@pytest.mark.parametrize("seed", range(4))
def test_a_balancer_frozen_for_30_seconds_convicts_nobody_on_waking(seed):
    cluster = Cluster(4, seed=seed)
    sleeper, witness, *_ = cluster
    sleeper.pause(30)
    cluster.run(29)
    assert witness.members["lb0"] == "dead"
    cluster.run(1)
    cluster.settle(within=3)
    cluster.run(10)
    assert {name for each in cluster for name in said(each, "member is suspect")} == {"lb0"}
    assert cluster.lapses == []


@pytest.mark.parametrize("keys", [wire.Keys("other", ["s" * 32]), wire.Keys("stickylb", ["t"])])
def test_an_address_reused_by_another_cluster_keeps_the_clusters_apart(keys):
    cluster = Cluster(3)
    a, b, c = cluster
    b.kill()
    stranger = cluster.add("stranger", address=b.address, keys=keys, pools=pool("XY"))
    cluster.run(20)
    assert (a.live, c.live, stranger.live) == ({"lb0", "lb2"}, {"lb0", "lb2"}, {"stranger"})
    assert (a.usable, stranger.usable) == (set("ABCD"), set("XY"))
    assert set(stranger.rejected) == set(a.rejected) == {"foreign"}


def test_an_address_reused_under_another_name_does_not_keep_the_old_one_alive():
    cluster = Cluster(3)
    old = cluster.balancers[2]
    old.kill()
    cluster.add("heir", address=old.address)
    cluster.settle(within=10)
    assert cluster.balancers[0].members["lb2"] == "dead"


def test_a_seed_that_resolves_late_is_joined_then():
    cluster = Cluster(2)
    late = cluster.add(seeds=[])
    cluster.run(20)
    assert late.ready
    assert late.live == {"lb2"}
    late.configure(seeds=[cluster.balancers[0].address])
    cluster.settle(within=3)


def test_a_thousand_balancers_come_and_go_and_nothing_grows():
    cluster = Cluster(2, pool("A"))
    a, _ = cluster
    cluster.healthy.add("A")

    def churn(count):
        cluster.largest_message = 0
        for number in range(count):
            visitor = cluster.add()
            cluster.until(lambda name=visitor.name: name in a.live, within=3)
            visitor.leave() if number % 100 else visitor.kill()
            cluster.run(0.5)
        return cluster.largest_message

    early = churn(200)
    assert churn(800) < 1.25 * early
    cluster.settle(within=15)
    cluster.run(15)
    assert len(a.node.store.entries) <= membership.MOST_GONE + 6
    admitted = said(a, "member is alive")
    assert len(admitted) == len(set(admitted)) == 1001  # nobody came back


def test_a_newcomer_with_a_taken_name_learns_of_its_elder_and_disturbs_nothing():
    cluster = Cluster(3)
    elder = cluster.balancers[2]
    before = record(elder)
    twin = cluster.add("lb2", skew=-YEAR, pools=pool("X"))
    cluster.until(lambda: twin.node.membership.elder_twin == before, within=1)
    cluster.run(5)
    assert cluster.agrees()
    assert record(elder) == before


def test_of_twins_that_meet_after_a_partition_the_younger_stops():
    cluster = Cluster(3)
    elder = cluster.balancers[2]
    twin = cluster.add("lb2", seeds=[])
    cluster.run(10)
    twin.configure(seeds=elder.seeds)
    cluster.until(lambda: twin.node.membership.elder_twin is not None, within=3)
    assert twin.node.leave() == []
    cluster.settle(within=3)
    assert elder.running


@pytest.mark.parametrize("seed", range(5))
def test_of_twins_that_start_together_exactly_one_stops(seed):
    cluster = Cluster(2, seed=seed)
    twins = [cluster.add("twin"), cluster.add("twin")]
    cluster.run(5)
    assert sum(each.running for each in twins) == 1
    cluster.settle(within=3)


def test_one_survivor_keeps_serving_and_probing():
    cluster = Cluster(20)
    survivor, *others = cluster
    for each in others:
        each.kill()
    cluster.settle(within=15)
    cluster.run(15)
    assert cluster.lapses == []
    cluster.servers["B"].state = "failing"
    cluster.until(lambda: survivor.usable == set("ACD"), within=3)


def test_the_secret_changes_with_no_downtime():
    cluster = Cluster(3)
    old, new = "s" * 32, "n" * 32
    for secrets in ([old, new], [new, old], [new]):
        for each in cluster:
            each.rekey(wire.Keys("stickylb", secrets))
            cluster.run(4)
    assert not any(each.rejected for each in cluster)
    cluster.add(keys=wire.Keys("stickylb", [new]))
    cluster.settle(within=1)

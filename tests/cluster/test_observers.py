"""Who probes a backend, and the verdict that all reach."""

import pytest
from msgspec.structs import replace

from stickylb.settings import Backend, Health
from tests.simulator import Cluster, pool


def with_health(**health):
    return {"default": replace(pool()["default"], health=Health("/healthz", **health))}


def probes(cluster, backend, seconds=10):
    """How often each balancer probes a backend in the next seconds."""
    counts = cluster.servers[backend].probes
    counts.clear()
    cluster.run(seconds)
    return dict(counts)


def observers(balancer, backend):
    return [vote.node for vote in balancer.node.derived.verdicts["default", backend].votes]


@pytest.mark.parametrize("size", [1, 2, 3, 7, 16])
def test_a_backend_gets_three_probes_an_interval_however_many_balancers(size):
    cluster = Cluster(size)
    cluster.run(2)
    assert list(probes(cluster, "A").values()) == [10] * min(size, 3)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("state", "path", "within"),
    [("failing", "/up", 3), ("refusing", None, 3), ("frozen", "/up", 5), ("frozen", None, 5)],
)
def test_all_of_seven_leave_a_bad_backend_in_time_and_return(state, path, within, seed):
    cluster = Cluster(7, pool(path=path), seed=seed)
    cluster.run(2 + cluster.rng.random())
    cluster.servers["A"].state = state
    cluster.until_all(lambda each: each.usable == set("BCD"), within)
    cluster.servers["A"].state = "up"
    assert cluster.until_all(lambda each: each.usable == set("ABCD"), within=4.5) > 2


def test_a_backend_that_never_closes_a_half_closed_connection_is_up():
    cluster = Cluster(0, pool(path=None))
    cluster.servers["A"].state = "frozen"
    lone = cluster.add()
    cluster.run(20)
    assert "A" in lone.usable


def test_a_verdict_says_who_voted_and_why():
    cluster = Cluster(5)
    cluster.servers["A"].state = "refusing"
    cluster.run(3)
    verdict = cluster.balancers[0].node.derived.verdicts["default", "A"]
    assert verdict.reason == "by 3 of 3 observers: connection refused"
    assert {vote.node for vote in verdict.votes} == set(probes(cluster, "A"))


@pytest.mark.parametrize("size", [1, 3])
def test_probes_alternate_and_nobody_moves(size):
    cluster = Cluster(size)
    cluster.servers["A"].state = "alternating"
    cluster.run(30)
    cluster.add()
    cluster.run(30)
    assert cluster.lapses == []


@pytest.mark.parametrize("size", [2, 3])
def test_one_balancer_loses_its_path_and_all_still_agree(size):
    cluster = Cluster(size)
    cluster.servers["A"].hidden_from = {"lb0"}
    cluster.run(15)
    blind, other, *_ = cluster
    assert blind.node.observer.unreachable == {("default", "A")}
    assert cluster.lapses == []
    assert all(blind.request(str(n)) == other.request(str(n)) for n in range(40))


def test_a_failed_connection_makes_a_bystander_probe_until_its_path_is_back():
    cluster = Cluster(6)
    bystander = next(each for each in cluster if each.name not in observers(each, "A"))
    cluster.servers["A"].hidden_from = {bystander.name}
    assert "A" in {bystander.request(str(n)) for n in range(40)}
    assert bystander.name in probes(cluster, "A", 5)
    assert bystander.name not in observers(bystander, "A")
    cluster.servers["A"].hidden_from = set()
    cluster.run(3)
    assert bystander.name not in probes(cluster, "A", 5)
    assert not bystander.node.observer.unreachable


def test_failed_connections_hasten_the_verdict_but_cannot_flood_a_backend():
    cluster = Cluster(5, with_health(interval=20.0))
    balancer = cluster.balancers[0]

    def complain(seconds):
        for _ in range(seconds * 10):
            balancer.handle(balancer.node.connection_failed, ("default", "A"), balancer.now)
            cluster.run(0.1)

    cluster.servers["A"].probes.clear()
    complain(20)
    assert max(cluster.servers["A"].probes.values()) <= 5
    cluster.servers["A"].state = "refusing"
    complain(11)
    assert all("A" not in each.usable for each in cluster)


@pytest.mark.parametrize("seed", range(6))
def test_a_handover_never_makes_a_backend_unusable(seed):
    # With one seat, a withdrawal that overtakes the successor's vote leaves no vote at all.
    cluster = Cluster(3, pool(observers=1), seed=seed)
    cluster.network.loss, cluster.network.delay = 0.1, (0.001, 0.1)
    for name in "ABCD":
        cluster.servers[name].lossy = False
    for _ in range(9):
        cluster.add()
        cluster.run(0.05)
    cluster.run(6)
    assert cluster.lapses == []
    assert len(probes(cluster, "A", 2)) == 1


def test_the_death_of_all_its_observers_changes_no_verdict():
    cluster = Cluster(7)
    cluster.servers["B"].state = "failing"
    cluster.run(3)
    cluster.lapses.clear()
    doomed = observers(cluster.balancers[0], "A")
    for each in cluster:
        if each.name in doomed:
            each.kill()
    cluster.run(25)
    assert cluster.lapses == []
    assert all(each.usable == set("ACD") for each in cluster)
    assert len(probes(cluster, "A")) == 3


@pytest.mark.parametrize("cut_off", [1, 2])
def test_what_isolated_members_concluded_dies_with_the_partition(cut_off):
    cluster = Cluster(5)
    names = observers(cluster.balancers[0], "A")[:cut_off]
    isolated = [each for each in cluster if each.name in names]
    cluster.partition(isolated)
    cluster.run(12)
    cluster.servers["A"].hidden_from = set(names)
    cluster.until(lambda: all("A" not in each.usable for each in isolated), within=10)
    cluster.servers["A"].hidden_from = set()
    cluster.heal()
    cluster.lapses.clear()
    cluster.settle(within=10)
    cluster.run(5)
    assert cluster.lapses == []


def test_a_new_backend_gets_no_client_before_a_passing_vote():
    cluster = Cluster(3)
    cluster.servers["E"].state = "frozen"
    for each in cluster:
        each.configure(pool("ABCDE"))
        assert each.backends["E"].state == "unknown"
        assert "E" not in each.usable


def test_a_backend_that_moves_is_judged_at_its_new_address_by_one_probe():
    cluster = Cluster(1)
    cluster.servers["A"].state = "refusing"
    cluster.run(3)
    cluster.servers["A"].state = "up"
    cluster.balancers[0].configure(pool([Backend("A", "elsewhere:80")]))
    cluster.until_all(lambda each: each.usable == {"A"}, within=0.1)


def test_each_observer_probes_by_its_own_file():
    cluster = Cluster(2)
    cluster.balancers[1].configure(with_health(interval=0.5))
    cluster.run(1.2)
    assert probes(cluster, "A") == {"lb0": 10, "lb1": 20}


def test_clients_are_served_while_every_health_endpoint_fails():
    cluster = Cluster(3)
    a, b, _ = cluster
    before = [a.request(str(n)) for n in range(40)]
    for server in cluster.servers.values():
        server.state = "failing"
    cluster.until_all(lambda each: not each.usable, within=3)
    assert [b.request(str(n)) for n in range(40)] == before

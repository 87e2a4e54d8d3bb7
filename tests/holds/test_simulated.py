"""With `hold`, clients that alternate among three balancers stay where they are."""

from collections import Counter

import pytest

from tests.simulator import Cluster, pool

HOLD = 20
GRACE = 10


class Crowd:
    """Clients that each make a request a second, and every backend that each has met."""

    def __init__(self, cluster, size=60, prefix="client"):
        self._cluster, self._turn = cluster, 0
        self.paths = {f"{prefix} {n}": [] for n in range(size)}
        self.browse(1)

    def browse(self, seconds):
        for _ in range(seconds):
            self._turn += 1
            ready = [each for each in self._cluster if each.ready]
            for number, (client, path) in enumerate(self.paths.items(), self._turn):
                backend = ready[number % len(ready)].request(client)
                if path[-1:] != [backend]:
                    path.append(backend)
            self._cluster.run(1)

    def on(self, backend):
        return [client for client, path in self.paths.items() if path[0] == backend]

    @property
    def moved(self):
        return [client for client, path in self.paths.items() if len(path) > 1]


@pytest.fixture
def cluster():
    return Cluster(3, pool("ABC", hold=HOLD, vnodes=1024))


def reload(cluster, backends, hold=HOLD):
    for each in cluster:
        each.configure(pool(backends, hold=hold, vnodes=1024))


def test_d_joins_and_gets_a_quarter_of_new_clients_and_no_live_session(cluster):
    crowd = Crowd(cluster)
    reload(cluster, "ABCD")
    crowd.browse(3 * HOLD)
    assert crowd.moved == []
    assert len(Crowd(cluster, 1000, "new").on("D")) == pytest.approx(250, abs=50)


def test_without_hold_the_same_join_moves_sessions(cluster):
    reload(cluster, "ABC", hold=None)
    crowd = Crowd(cluster)
    reload(cluster, "ABCD", hold=None)
    crowd.browse(2)
    assert {crowd.paths[client][1] for client in crowd.moved} == {"D"}


def test_a_new_hold_reaches_every_balancer_within_half_a_second(cluster):
    a, b, _ = cluster
    cluster.partition([a], [b])
    cluster.run(3)
    a.request("client")
    cluster.until_all(lambda each: len(each.holds()) == 1, within=0.5)


def test_a_hold_outlasts_its_idle_time_by_at_most_a_quarter(cluster):
    crowd = Crowd(cluster)
    crowd.browse(HOLD // 4)
    cluster.run(HOLD - 1.1)
    assert all(len(each.holds()) == 60 for each in cluster)
    cluster.run(HOLD / 4 + 0.5)
    assert all(len(each.hold_store.tables["default"]) == 0 for each in cluster)


def test_a_death_moves_only_its_own_sessions_and_only_once(cluster):
    crowd = Crowd(cluster)
    cluster.servers["A"].state = "refusing"
    crowd.browse(GRACE + 5)
    cluster.servers["A"].state = "up"
    crowd.browse(10)
    assert "A" in cluster.balancers[0].usable
    assert crowd.moved == crowd.on("A")
    assert all(len(crowd.paths[client]) == 2 for client in crowd.moved)
    moved = sum((each.hold_store.moved for each in cluster), Counter())
    assert moved == {("default", "down"): len(crowd.moved)}


def test_a_backend_that_is_back_within_grace_keeps_its_sessions(cluster):
    crowd = Crowd(cluster)
    cluster.servers["A"].state = "refusing"
    crowd.browse(GRACE - 4)
    cluster.servers["A"].state = "up"
    crowd.browse(GRACE)
    assert {crowd.paths[client][-1] for client in crowd.on("A")} == {"A"}


def test_requests_stay_with_a_socket_that_was_opened_while_a_was_dead(cluster):
    client = Crowd(cluster).on("A")[0]
    cluster.servers["A"].state = "refusing"
    socket_on = cluster.balancers[0].request(client, tunnel=True)
    cluster.run(3)
    cluster.servers["A"].state = "up"
    cluster.until_all(lambda each: "A" in each.usable, within=5)
    assert {each.request(client) for each in cluster} == {socket_on} != {"A"}


def test_a_drain_keeps_its_sessions_takes_no_new_ones_and_empties(cluster):
    crowd = Crowd(cluster)
    cluster.balancers[0].drain("A")
    crowd.browse(2 * HOLD)
    assert crowd.moved == []
    assert Crowd(cluster, prefix="new").on("A") == []
    cluster.until_all(lambda each: not each.hold_store.tables["default"].held, 1.25 * HOLD, step=1)


@pytest.mark.parametrize(
    ("change", "cause"), [(("update", None, True, True), "drain"), (("remove",), "removed")]
)
def test_a_forced_drain_or_a_removal_moves_its_sessions_at_once(cluster, change, cause):
    crowd = Crowd(cluster)
    cluster.balancers[0].change("A", *change)
    cluster.run(0.05)
    crowd.browse(1)
    assert crowd.moved == crowd.on("A")
    assert {key for each in cluster for key in each.hold_store.moved} == {("default", cause)}


def test_fifty_first_requests_race_across_two_balancers(cluster):
    served = set()
    for turn in range(50):
        served.add(cluster.balancers[turn % 2].request("client"))
        cluster.run(0.002)
    cluster.run(0.5)
    assert len(served) == 1
    assert all(each.holds() == cluster.balancers[0].holds() != {} for each in cluster)


def test_every_health_endpoint_fails_for_a_minute_and_they_return_one_by_one(cluster):
    crowd = Crowd(cluster)
    for name in "ABC":
        cluster.servers[name].state = "failing"
    crowd.browse(60)
    for name in "ABC":
        cluster.servers[name].state = "up"
        crowd.browse(4)
    crowd.browse(GRACE)
    assert crowd.moved == []


def test_reloads_weights_and_restarts_move_no_session(cluster):
    crowd = Crowd(cluster)
    cluster.balancers[0].change("A", "update", 5, None, False)
    for turn in range(20):
        reload(cluster, "ABCDE"[: 4 + turn % 2])
        if turn % 5 == 0:
            cluster.restart(cluster.balancers[turn % 3])
        crowd.browse(1)
    assert crowd.moved == []


def test_a_session_bound_twice_in_a_partition_ends_on_the_older_hold(cluster):
    a, b, _ = cluster
    cluster.partition([a])
    cluster.run(10)
    older = b.request("client")
    a.drain(older)
    cluster.run(2)
    assert a.request("client") != older
    cluster.run(1)
    cluster.heal()
    cluster.settle()
    cluster.run(0.5)
    assert {each.request("client") for each in cluster} == {older}


def test_a_hold_whose_maker_has_gone_reaches_a_balancer_that_missed_it(cluster):
    a, _, c = cluster
    cluster.partition([a], [c])
    a.request("client")
    cluster.run(0.1)
    a.leave()
    cluster.until(lambda: len(c.holds()) == 1, within=3)

"""Learned keys and our cookie among three balancers, and the faults that must move nobody."""

import pytest
from msgspec.structs import replace

from stickylb.settings import Sticky
from tests.simulator import Cluster, pool
from tests.simulator.users import APP_COOKIE, HEADER, App

BY_ADDRESS = Sticky(hold=600)
BY_HEADER = Sticky(HEADER, hold=600, learn=True)
BY_APP_COOKIE = Sticky(APP_COOKIE, hold=600, learn=True)
BY_OUR_COOKIE = Sticky("cookie", hold=600)
KEYED = BY_HEADER, BY_APP_COOKIE, BY_OUR_COOKIE


def each_of(*stickies):
    return pytest.mark.parametrize("sticky", stickies, ids=[each.by for each in stickies])


class Site:
    def __init__(self, sticky, seed=0):
        self.sticky, self._app, self.users = sticky, App(sticky.by), []
        self.cluster = Cluster(3, pool("ABC", sticky=sticky), seed=seed)

    def reload(self, backends):
        for each in self.cluster:
            each.configure(pool(backends, sticky=self.sticky))

    def arrive(self, number, seconds=1.0, order=None):
        """Newcomers, each of whom goes straight from one balancer to the next."""
        users = [self._app.user() for _ in range(number)]
        for user in users:
            ready = [each for each in self.cluster if each.ready]
            user.go_round(order or self.cluster.rng.sample(ready, len(ready)))
            self.cluster.run(seconds / number)
        self.cluster.until(lambda: all(user.path for user in users), within=2)
        self.users += users
        return users

    def browse(self, seconds):
        """Everybody makes one request in this time, each at any balancer."""
        for user in self.users:
            user.ask(self.cluster.rng.choice([each for each in self.cluster if each.ready]))
            self.cluster.run(seconds / len(self.users))

    @property
    def moved(self):
        return sum(len(user.path) > 1 for user in self.users)


def homes(users):
    return {user.path[0] for user in users}


@each_of(*KEYED)
def test_no_session_is_lost_through_a_drain_and_a_balancer_killed_and_restarted(sticky):
    site = Site(sticky)
    one, _, three = site.cluster
    assert homes(site.arrive(40)) == set("ABC")
    one.drain("A")
    site.arrive(40)
    three.kill()
    assert homes(site.arrive(40)) == set("BC")
    site.cluster.restart(three)
    site.arrive(60, seconds=3)
    assert all(each.ready for each in site.cluster)
    site.browse(3)
    assert site.moved == 0


def test_without_learn_the_same_users_lose_their_sessions_and_the_worker_says_why():
    site = Site(replace(BY_HEADER, learn=False))
    site.arrive(40)
    assert site.moved > 15
    assert all(each.worker.troubles == {"unlearned"} for each in site.cluster)


@each_of(BY_HEADER, BY_APP_COOKIE)
def test_a_key_is_at_every_balancer_before_its_client_has_it(sticky):
    cluster, user, found = Site(sticky).cluster, App(sticky.by).user(), []
    user.ask(
        cluster.balancers[0],
        then=lambda _: found.extend(user.filed_under in each.holds() for each in cluster),
    )
    cluster.until(lambda: found, within=0.1, step=0.01)
    assert found == [True] * 3


@each_of(BY_HEADER, BY_APP_COOKIE)
def test_a_key_goes_round_a_cut_link_before_its_client_can(sticky):
    site = Site(sticky)
    one, two, _ = site.cluster
    site.cluster.partition([one], [two])
    site.arrive(40, seconds=10, order=[one, two])
    site.arrive(40, seconds=10, order=[two, one])
    site.browse(1)
    assert site.moved == 0


@each_of(BY_HEADER, BY_APP_COOKIE)
def test_a_key_that_is_issued_in_a_partition_is_unknown_across_it_until_it_heals(sticky):
    site = Site(sticky)
    one, two, _ = site.cluster
    site.arrive(20)
    site.cluster.partition([one])
    during = site.arrive(20, order=[one, two])
    site.browse(6)
    assert site.moved == sum(len(user.path) > 1 for user in during) > 5
    site.cluster.heal()
    site.cluster.until_all(lambda each: len(each.holds()) == 40, within=4)
    site.browse(1)
    assert all(user.path[-1] == user.path[0] for user in site.users)


def test_a_partition_is_nothing_to_our_cookie():
    site = Site(BY_OUR_COOKIE)
    site.cluster.partition(site.cluster.balancers[:1])
    site.arrive(40, seconds=15)
    assert site.moved == 0


@each_of(BY_HEADER, BY_APP_COOKIE)
def test_a_session_that_ends_in_a_partition_is_not_brought_back_by_the_other_side(sticky):
    site = Site(sticky)
    one, two, _ = site.cluster
    ended, kept = site.arrive(2)
    site.cluster.partition([one])
    ended.ask(one, "DELETE")
    site.cluster.run(10)
    assert ended.filed_under in two.holds()
    site.cluster.heal()
    site.cluster.until_all(lambda each: each.holds().keys() == {kept.filed_under}, within=4)


def after_a_join(sticky):
    """The ring would now send a quarter of the addresses elsewhere, and most of the keys."""
    site = Site(sticky)
    site.arrive(400 if sticky.by == "ip" else 40)
    site.reload("ABCD")
    site.cluster.until_all(lambda each: "D" in each.usable, within=5)
    site.cluster.settle()
    return site


def spoilt(sticky, whole_section):
    return Sticky() if whole_section else replace(sticky, hold=None, learn=False)


@each_of(BY_ADDRESS, *KEYED)
@pytest.mark.parametrize("whole_section", [False, True])
def test_a_balancer_that_sorts_first_and_lacks_hold_joins_for_three_seconds(sticky, whole_section):
    site = after_a_join(sticky)
    first = site.cluster.add("a", pools=pool("ABCD", sticky=spoilt(sticky, whole_section)))
    site.cluster.until_all(lambda each: each.ready and "a" in each.live, within=5)
    site.browse(3)
    first.leave()
    site.browse(3)
    assert site.moved == 0


@each_of(BY_ADDRESS, *KEYED)
def test_a_half_written_file_is_reloaded_and_then_the_whole(sticky):
    site = after_a_join(sticky)
    first = site.cluster.balancers[0]
    first.configure(pool("AB", sticky=Sticky()))
    site.browse(3)
    first.configure(pool("ABCD", sticky=sticky))
    site.browse(3)
    assert site.moved == 0


@each_of(BY_ADDRESS, BY_HEADER, BY_APP_COOKIE)
def test_holds_outlast_a_half_written_file_at_every_balancer(sticky):
    site = after_a_join(sticky)
    for each in site.cluster:
        each.configure(pool("ABCD", sticky=Sticky()))
    site.browse(3)
    assert all(each.router().view.sticky == Sticky() for each in site.cluster)
    site.reload("ABCD")
    site.browse(3)
    assert site.moved == 0


def test_the_ring_alone_would_have_moved_those_sessions():
    site = after_a_join(Sticky())
    site.browse(1)
    assert site.moved == pytest.approx(100, abs=35)


@each_of(BY_ADDRESS, BY_HEADER, BY_OUR_COOKIE)
def test_a_health_path_that_fails_three_times_turns_away_only_newcomers(sticky):
    site = Site(sticky)
    cluster, server = site.cluster, site.cluster.servers["A"]
    assert "A" in homes(site.arrive(15))
    for start in 0, 8.9, 17.8:
        cluster.timeline.after(start, setattr, server, "state", "failing")
        cluster.timeline.after(start + 2.2, setattr, server, "state", "up")
    down_for = longest = 0
    for _ in range(45):
        site.browse(1)
        down = all("A" not in each.usable for each in cluster)
        down_for = down_for + 1 if down else 0
        longest = max(longest, down_for)
        if down_for == sticky.grace - 2:
            assert homes(site.arrive(10, seconds=0.1)) == set("BC")
    assert longest >= sticky.grace
    assert all("A" in each.usable for each in cluster)
    assert site.moved == 0


def test_our_cookie_without_hold_outlasts_a_first_file_with_no_sticky_section():
    site = after_a_join(Sticky("cookie"))
    site.cluster.balancers[0].configure(pool("ABCD", sticky=Sticky()))
    site.browse(3)
    assert site.moved == 0


def test_our_cookie_for_a_backend_that_is_back_waits_for_a_peer_to_hear_of_it():
    site = Site(BY_OUR_COOKIE)
    cluster = site.cluster
    cluster.servers["A"].state = "refusing"
    cluster.run(BY_OUR_COOKIE.grace + 3)
    cluster.servers["A"].state = "up"
    cluster.until(lambda: any("A" in each.usable for each in cluster), within=5, step=0.0005)
    site.arrive(40, seconds=0.004, order=sorted(cluster, key=lambda each: "A" not in each.usable))
    cluster.run(2)
    assert site.moved == 0

"""Confirmation and catching up, in virtual time."""

from itertools import permutations
from mmap import mmap
from random import Random

import pytest

from stickylb.holds import journal
from stickylb.holds.following import Peer
from stickylb.holds.hold import from_version_1
from stickylb.holds.messages import Follow, Holds
from stickylb.holds.replication import CONFIRM_WITHIN, Close, Open, Replication, Send
from stickylb.holds.rounds import Done
from stickylb.holds.store import HoldStore
from stickylb.holds.visits import Seen, Visit
from stickylb.routing.layout import learned_key
from stickylb.routing.router import token
from stickylb.routing.view import View
from stickylb.settings import Placement, Sticky
from tests.simulator import Cluster, pool


@pytest.fixture
def cluster():
    made = Cluster(3, pool("ABC", hold=600))
    made.run(1)
    return made


def issue(balancer, text):
    visit = Visit(learned_key(text), token("default", "A"), Seen.ISSUED)
    balancer.hold_store.visited(balancer.router(), [visit], balancer.now, 0)


def wait(balancer, how):
    """How long it took, and whether every peer took part."""
    cluster, results = balancer.cluster, []
    method = getattr(balancer.streams.replication, how)
    balancer.handle(balancer.streams.wait, method, results.append)
    return cluster.until(lambda: results, within=5, step=0.001), results[0]


def has(balancer, text):
    return learned_key(text) in balancer.holds()


def test_a_confirmed_hold_is_at_every_peer_after_one_round_trip(cluster):
    for number in range(30):
        issuer = cluster.balancers[number % 3]
        issue(issuer, str(number))
        took, by_all = wait(issuer, "confirm")
        assert (took < 0.012, by_all) == (True, True)
        assert all(has(each, str(number)) for each in cluster)


def test_a_frozen_peer_is_waited_for_once_and_again_only_when_it_has_caught_up(cluster):
    a, b, c = cluster
    c.pause(2)
    issue(a, "first")
    assert wait(a, "confirm") == (pytest.approx(CONFIRM_WITHIN, abs=0.005), False)
    issue(a, "second")
    took, by_all = wait(a, "confirm")
    assert (took < 0.012, by_all, has(b, "second")) == (True, False, True)
    cluster.until(lambda: wait(a, "confirm")[1], within=3)
    assert has(c, "second")


def test_a_balancer_that_was_frozen_waits_for_the_peers_whose_streams_it_has_lost(cluster):
    a, b, c = cluster
    a.pause(4)
    cluster.run(4.001)
    issue(a, "key")
    wait(a, "confirm")
    assert (has(b, "key"), has(c, "key")) == (True, True)


def test_a_peer_that_was_killed_is_not_waited_for(cluster):
    a, _, c = cluster
    c.kill()
    cluster.run(0.01)
    issue(a, "key")
    took, by_all = wait(a, "confirm")
    assert (took < 0.012, by_all) == (True, False)


@pytest.mark.parametrize("cut", [False, True])
def test_catching_up_finds_a_hold_that_no_peer_had_yet_sent_us(cluster, cut):
    a, b, _ = cluster
    if cut:
        cluster.partition([a], [b])
        cluster.run(5)
    for number in range(20):
        issue(a, str(number))
        if cut:
            wait(a, "confirm")  # by the third balancer alone
        wait(b, "catch_up")
        assert has(b, str(number))


def test_peers_that_are_too_slow_to_confirm_are_still_caught_up_with(cluster):
    a, b, _ = cluster
    cluster.network.delay = 0.15, 0.2
    for number in range(10):
        issue(a, str(number))
        assert not wait(a, "confirm")[1]
        assert wait(b, "catch_up")[1]
        assert has(b, str(number))


def test_a_peer_that_missed_more_than_the_journal_keeps_gets_the_whole_table(cluster, monkeypatch):
    monkeypatch.setattr(journal, "JOURNAL_BYTES", 1000)
    a, b, c = cluster
    cluster.partition([a])
    cluster.run(3)
    for number in range(50):
        issue(a, str(number))
    cluster.heal()
    cluster.until(lambda: len(b.holds()) == len(c.holds()) == 50, within=10)


def lone():
    hold_store = HoldStore(lambda pool, size: mmap(-1, size), Random(0))
    hold_store.configure({"p": View(Placement(), Sticky(hold=60.0, capacity=9), {})}, {})
    return hold_store, Replication(hold_store, boot=1)


def test_a_peer_that_advertises_another_address_is_followed_there():
    _, replication = lone()
    (first,) = replication.advance([Peer(7, "127.0.0.1:1", 0)], 0.0)
    closed, opened = replication.advance([Peer(7, "127.0.0.2:1", 0)], 0.1)
    assert (closed, opened.address) == (Close(first.link), "127.0.0.2:1")


def test_a_peer_of_version_1_is_sent_only_what_it_can_read():
    hold_store, replication = lone()
    peers, packed = (
        [Peer(7, "127.0.0.1:1", 0)],
        bytes.fromhex("00000001" * 3 + "42480000" + "0" * 16),
    )
    (opened,) = replication.advance(peers, 0.0)
    assert isinstance(opened, Open)
    replication.received(opened.link, Holds("p", packed, cursor=1), 0.0)
    learned = b"\xff" + from_version_1(packed)[1:]
    hold_store.merge(journal.Batch("p", learned), 0.0, 0.0, [])
    link = replication.accepted(Follow(None, table=True))
    replication.catch_up(1, 0.0)
    assert replication.advance(peers, 0.0) == [Done(1, True), Send(link, [Holds("p", packed)])]
    assert len(hold_store.tables["p"]) == 2


@pytest.mark.parametrize(("maker", "other"), list(permutations(range(4), 2)))
def test_a_hold_goes_round_a_cut_link_before_the_cut_is_noticed(maker, other):
    cluster = Cluster(4, pool("ABC", hold=600))
    cluster.run(1)
    maker, other = cluster.balancers[maker], cluster.balancers[other]
    cluster.partition([maker], [other])
    maker.request("client")
    cluster.until(other.holds, within=0.5)

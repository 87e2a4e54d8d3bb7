from functools import reduce
from operator import xor

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from stickylb.cluster import records
from stickylb.cluster.derived import DerivedState
from stickylb.cluster.records import Listing, Member, Override, Vote
from stickylb.cluster.store import LAPSED_KEPT, Store
from stickylb.routing.view import routing_digest
from stickylb.settings import Health
from tests.simulator import pool

# So few values that records are often rivals, and often of one version.
nodes, backends, small = st.sampled_from("xy"), st.sampled_from("AB"), st.integers(1, 2)
states = st.sampled_from(["alive", "alive", "suspect", "dead", "left"])
default, flags = st.just("default"), st.booleans()
any_record = st.one_of(
    st.builds(Member, nodes, st.just("127.0.0.1:1"), small, small, state=states),
    st.builds(Vote, nodes, small, small, small, default, backends, flags, withdrawn=flags),
    st.builds(Listing, nodes, small, small, small, st.sampled_from(["A", "AB", "BA"]).map(pool)),
    st.builds(Override, default, backends, st.just("draining"), small, nodes, st.none() | flags),
)
entries = st.lists(any_record.map(records.encode), max_size=12)


def merged(*groups):
    store = Store()
    for group in groups:
        for entry in group:
            store.merge(entry)
    return store


def state(store):
    return (
        store.entries,
        store.members,
        store.listings,
        store.votes,
        store.overrides,
        store.digest(),
    )


@given(entries, entries)
def test_merging_commutes(a, b):
    assert state(merged(a, b)) == state(merged(b, a))


@given(entries, entries, entries)
def test_merging_associates(a, b, c):
    left, right = merged(merged(a, b).entries.values(), c), merged(a, merged(b, c).entries.values())
    assert state(left) == state(right)


@given(entries)
def test_merging_is_idempotent(a):
    store = merged(a)
    assert not any(store.merge(entry) for entry in a)
    assert state(store) == state(merged(a))


@given(entries)
def test_the_digest_covers_what_counts_and_tidying_keeps_that(a):
    store = merged(a)
    counting = {entry.fingerprint for entry in store.entries.values() if store.counts(entry.record)}
    for now in (0, LAPSED_KEPT):
        store.tidy(now)
        assert {entry.fingerprint for entry in store.counting()} == counting
        assert store.digest() == reduce(xor, counting, 0)
    assert all(store.counts(r) or isinstance(r, Member) for r, _, _ in store.entries.values())


@given(entries, entries)
def test_views_depend_on_the_records_and_not_on_their_history(a, b):
    stepwise = DerivedState(store := Store())
    for entry in a + b:
        store.merge(entry)
        stepwise.update(store.take_changes(), 0)
    at_once = DerivedState(store := merged(b, a))
    at_once.update(store.take_changes(), 0)
    assert (stepwise.views, stepwise.drift) == (at_once.views, at_once.drift)
    assert routing_digest(stepwise.views) == routing_digest(at_once.views)


def test_a_new_number_of_observers_has_every_backend_judged_again():
    derived = DerivedState(
        store := merged(records.encode(Member(n, "127.0.0.1:1", 1, 1)) for n in "xy")
    )
    for serial, observers in enumerate([2, 1], 1):
        listed = replace(pool("AB")["default"], health=Health(observers=observers))
        store.merge(records.encode(Listing("x", 1, 1, serial, {"default": listed})))
        derived.update(store.take_changes(), 0)
        assert [verdict.seats for verdict in derived.verdicts.values()] == [observers] * 2


def test_a_vote_counts_only_at_its_authors_incarnation_and_while_it_lives():
    vote = Vote("x", 1, 2, 1, "default", "A", True)
    for incarnation, member_state, counts in [
        (1, "alive", False),
        (2, "alive", True),
        (2, "suspect", True),
        (2, "dead", False),
        (3, "alive", False),
    ]:
        member = Member("x", "127.0.0.1:1", 1, incarnation, state=member_state)
        assert merged([records.encode(member)]).counts(vote) == counts


def test_the_last_vote_stands_however_long_its_successor_takes():
    me, listing = Member("x", "127.0.0.1:1", 1, 1), Listing("x", 1, 1, 1, pool("A"))
    last = Vote("gone", 1, 1, 1, "default", "A", True)
    derived = DerivedState(store := merged(map(records.encode, (me, listing, last))))
    for now in (0, LAPSED_KEPT, 2 * LAPSED_KEPT):
        derived.update(store.take_changes(), now)
        store.tidy(now, derived.unattended)
        assert derived.verdicts["default", "A"].state == "up"

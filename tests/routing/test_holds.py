from collections import Counter
from mmap import mmap
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stickylb.routing.holds import HoldReader, HoldTable, Merge, table_size

# Their bytes repeat, so that a search also meets matches that straddle two neighbours.
SESSIONS = [0, 1, 0x100, 0x10000, 0x1000000, 0x01010101, 2**32 - 1]
small = st.integers(0, 2)
hold = st.tuples(st.sampled_from([0, 1, 2**64 - 1]), st.sampled_from([5.0, 9.0]), small, small)
holds = st.lists(st.tuples(st.sampled_from(SESSIONS), hold), max_size=10)


def table(capacity=20):
    return HoldTable(mmap(-1, table_size(capacity)), capacity)


def merged(*groups):
    result = table()
    for group in groups:
        for session, each in group:
            result.merge(session, each, 0.0)
    return sorted(result)


@given(holds, holds)
def test_merging_commutes(a, b):
    assert merged(a, b) == merged(b, a)


@given(holds, holds, holds)
def test_merging_associates(a, b, c):
    assert merged(merged(a, b), c) == merged(a, merged(b, c))


@given(holds)
def test_merging_is_idempotent(a):
    assert merged(a, a) == merged(a)


@pytest.mark.parametrize(
    ("rival", "result", "kept"),
    [
        ((1, 10.5, 100, 1), Merge.KNOWN, (1, 10.0, 100, 1)),
        ((1, 12.0, 100, 1), Merge.REFRESHED, (1, 12.0, 100, 1)),
        ((2, 5.0, 200, 2), Merge.WON, (2, 10.0, 200, 2)),
        ((0, 5.0, 99, 1), Merge.WON, (0, 10.0, 99, 1)),
        ((2, 12.0, 101, 1), Merge.LOST, (1, 12.0, 100, 1)),
        ((2, 5.0, 0, 0), Merge.LOST, (1, 10.0, 100, 1)),
    ],
)
def test_more_failovers_win_and_then_the_older_hold(rival, result, kept):
    ours = table()
    ours.merge(7, (1, 10.0, 100, 1), 0.0)
    assert (ours.merge(7, rival, 0.0, slack=1.0), ours.get(7, 0.0)) == (result, kept)


@pytest.mark.parametrize("seed", range(5))
def test_a_table_and_its_reader_behave_as_a_dict(seed):
    rng, memory = Random(seed), mmap(-1, table_size(40))
    ours, reader, model, now = HoldTable(memory, 40), HoldReader(memory), {}, 0.0
    sessions = SESSIONS + [rng.getrandbits(32) for _ in range(60)]
    for _ in range(600):
        now += rng.random() / 10
        session = rng.choice(sessions)
        new = rng.randrange(3), now + rng.uniform(1, 9), rng.randrange(3), rng.randrange(2)
        old = model.get(session)
        full = old is None and len(model) == 40
        assert (ours.merge(session, new, now) is Merge.FULL) == full
        if old is not None and old[1] > now:
            token, _, born, failovers = max(old, new, key=lambda h: (h[3], -h[2], h[0]))
            model[session] = token, max(old[1], new[1]), born, failovers
        elif not full:
            model[session] = new
        if rng.random() < 0.05:
            ours.sweep(now)
            model = {session: each for session, each in model.items() if each[1] > now}
        assert (dict(ours), len(ours)) == (model, len(model))
        assert ours.held == Counter(each[0] for each in model.values())
        found = model.get(session := rng.choice(sessions))
        assert reader.get(session, now) == (found if found and found[1] > now else None)


def test_a_table_fills_to_its_capacity_and_then_evicts_nobody():
    ours, sessions = table(20_000), Random(0).sample(range(2**32), 20_100)
    results = [ours.merge(session, (1, 10.0, 0, 0), 0.0) for session in sessions]
    assert results == [Merge.ADDED] * 20_000 + [Merge.FULL] * 100
    assert all(ours.get(session, 0.0) for session in sessions[:20_000])
    assert ours.merge(sessions[0], (1, 20.0, 0, 0), 0.0) is Merge.REFRESHED
    ours.sweep(10.0)
    assert (ours.merge(sessions[-1], (1, 20.0, 0, 0), 10.0), len(ours)) == (Merge.ADDED, 2)


def test_a_million_holds_fit_in_64_megabytes():
    assert table_size(1_000_000) < 64e6


def test_a_full_table_loses_nothing_when_it_is_handed_from_balancer_to_balancer():
    capacity = 30_000
    entries = [(n, (1, 9.0, 0, 0)) for n in Random(1).sample(range(2**32), capacity)]
    for _ in range(6):
        copy = HoldTable(mmap(-1, table_size(capacity)), capacity)
        assert {copy.merge(session, hold, 0.0) for session, hold in entries} == {Merge.ADDED}
        entries = list(copy)

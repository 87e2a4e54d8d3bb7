from collections import Counter
from mmap import mmap
from random import Random

import pytest

from stickylb.ipc import counters
from stickylb.ipc.client_tables import Connections, Rates


@pytest.fixture
def memory():
    return mmap(-1, 4 * counters.SIZE)


def workers(memory):
    each = [counters.Rows(memory, seat) for seat in (1, 2, 3)]
    for rows in each:
        rows.take(counters.BALANCER)
    return each


@pytest.mark.parametrize("seed", range(5))
def test_connections_are_counted_exactly_over_the_workers(memory, seed):
    rng, tables, held = Random(seed), list(map(Connections, workers(memory))), []
    for _ in range(3000):
        if held and rng.random() < 0.4:
            table, client = held.pop(rng.randrange(len(held)))
            table.remove(client)
            continue
        table, client = rng.choice(tables), bytes([rng.randrange(40)])
        has_room = Counter(each for _, each in held)[client] < 5
        assert table.add(client, 5) == has_room
        held += [(table, client)] * has_room


def test_a_burst_is_allowed_and_then_the_rate(memory):
    one, two, _ = map(Rates, workers(memory))
    assert [each.charge(b"c", (4, 1.0), 100.0) for each in (one, two) * 3] == [0] * 4 + [0.25] * 2
    assert one.charge(b"c", (4, 1.0), 100.125) == 0.125
    assert [two.charge(b"c", (4, 1.0), 100.25) for _ in range(2)] == [0, 0.25]
    assert [one.charge(b"c", (4, 1.0), 900.0) for _ in range(5)] == [0] * 4 + [0.25]


def test_a_debt_from_a_slower_rate_lasts_no_longer_than_the_new_period(memory):
    rates = Rates(workers(memory)[0])
    assert [bool(rates.charge(b"c", (1, 3600.0), 100.0)) for _ in range(2)] == [False, True]
    assert rates.charge(b"c", (2, 1.0), 100.0) == 0.5
    assert rates.charge(b"c", (2, 1.0), 100.5) == 0


def test_more_clients_than_the_table_holds_do_not_make_it_forget_a_heavy_one(memory):
    rates = Rates(workers(memory)[0])
    while not rates.charge(b"heavy", (10, 60.0), 100.0):
        pass
    assert not any(rates.charge(n.to_bytes(4), (10, 60.0), 100.0) for n in range(500_000))
    assert rates.charge(b"heavy", (10, 60.0), 100.0) == 6

from collections import Counter
from itertools import product

import pytest

from stickylb.health.verdict import decide, rank


def votes(text):
    return [each == "+" for each in text]


@pytest.mark.parametrize(
    ("seats", "current", "lapsed", "expected"),
    [
        (1, "+", "", "up"),
        (1, "-", "+", "down"),
        (2, "+-", "", "up"),
        (3, "+-+", "", "up"),
        (3, "+--", "", "down"),
        (3, "--", "+", "down"),
        (4, "++--", "", "up"),
        (3, "-", "", "down"),
        (3, "-", "++", "up"),
        (3, "+", "--", "up"),
        (3, "", "--", "down"),
        (3, "", "", "unknown"),
    ],
)
def test_the_verdict(seats, current, lapsed, expected):
    assert decide(seats, votes(current), votes(lapsed)) == expected


@pytest.mark.parametrize("seats", range(1, 6))
def test_votes_that_lapse_never_take_a_backend_down_nor_revive_a_plainly_dead_one(seats):
    for cast, kept in product(product([True, False], repeat=seats), range(seats)):
        after = decide(seats, cast[:kept], cast[kept:])
        if decide(seats, cast, []) == "up":
            assert after == "up"
        elif not any(cast):
            assert after == "down"


def test_rank_is_as_recorded():
    assert rank("web-1", "lb0") == (650466690, "lb0")


def test_observing_is_shared_evenly():
    nodes = [f"lb{n}" for n in range(10)]
    seats = Counter(
        node for n in range(1000) for _, node in sorted(rank(f"web-{n}", x) for x in nodes)[:3]
    )
    assert all(seats[node] == pytest.approx(300, abs=60) for node in nodes)

from mmap import mmap

import pytest

from stickylb import Ring
from stickylb.cluster import sessions
from stickylb.cluster.messages import Holds
from stickylb.cluster.sessions import BATCH, Journal, Sessions, Visit
from stickylb.routing.router import Router, token
from stickylb.routing.view import Standing, View
from stickylb.settings import Backend, Placement, Sticky

A, B = token("p", "A"), token("p", "B")
# Session 1, A's token, 50 seconds left, begun at second 7, rebound twice.
RECORDED = bytes.fromhex("00000001 0c2888eb767655d4 42480000 00000007 00000002")


def router(released=""):
    standings = {n: Standing(Backend(n, "a:80"), released=n in released) for n in "AB"}
    return Router("p", View(Placement(), Sticky(hold=40.0), standings), Ring([]))


def fresh(capacity=10_000):
    made = Sessions(lambda pool, size: mmap(-1, size))
    made.configure({"p": router().view}, {"p": capacity})
    return made


def test_holds_are_packed_as_recorded():
    here = fresh()
    here.merge(Holds("p", RECORDED), 100.0)
    assert here.tables["p"].get(1, 100.0) == (A, 150.0, 7, 2)
    assert [holds.packed for holds in here.dump(lambda: 100.0)] == [RECORDED]


@pytest.mark.parametrize(
    ("released", "tunnel", "expected"),
    [("", False, (A, 0)), ("", True, (B, 1)), ("A", False, (B, 1)), ("AB", True, (A, 0))],
)
def test_a_hold_is_rebound_only_by_a_release_or_a_tunnel(released, tunnel, expected):
    here = fresh()
    here.visited(router(), [Visit(1, A)], 0.0, 7000)
    here.visited(router(released), [Visit(1, B, tunnel)], 20.0, 27_000)
    assert here.tables["p"].get(1, 20.0) == (expected[0], 70.0, 7, expected[1])
    assert here.moved.total() == expected[1]


def test_no_hold_is_made_on_a_released_backend():
    here = fresh()
    here.visited(router("A"), [Visit(1, A)], 0.0, 0)
    assert (len(here.tables["p"]), here.own.end) == (0, 0)


def test_time_in_the_journal_is_taken_off_and_clocks_are_never_compared():
    here, there = fresh(), fresh()
    here.visited(router(), [Visit(1, A)], 5.0, 0)
    (holds,) = here.own.since(0, 15.0)
    there.merge(holds, 9000.0)
    assert there.tables["p"].get(1, 9000.0)[1] == 9040.0


def test_a_hold_that_comes_back_is_not_news():
    here = fresh()
    here.visited(router(), [Visit(1, A)], 0.0, 0)
    here.merge(here.own.since(0, 0.0)[0], 0.9)
    assert (here.own.end, here.all.end) == (1, 1)


def test_whoever_sends_a_losing_hold_is_told_the_winner():
    older, younger = fresh(), fresh()
    older.visited(router(), [Visit(1, A)], 0.0, 1000)
    younger.visited(router(), [Visit(1, B)], 5.0, 6000)
    older.merge(younger.own.since(0, 5.0)[0], 5.0)
    younger.merge(older.own.since(1, 5.0)[0], 5.0)
    assert younger.tables["p"].get(1, 5.0) == older.tables["p"].get(1, 5.0) == (A, 55.0, 1, 0)


@pytest.mark.parametrize(
    "holds",
    [
        Holds("unknown", RECORDED),
        Holds("p", RECORDED[:-1]),
        Holds("p", RECORDED, age=50.0),
        Holds("p", RECORDED[:12] + b"\x7f\xc0\0\0" + RECORDED[16:]),  # not a number
    ],
)
def test_holds_that_make_no_sense_are_passed_over(holds):
    here = fresh()
    here.merge(holds, 0.0)
    assert len(here.tables["p"]) == 0


def test_a_full_table_counts_whom_it_refuses():
    here = fresh(capacity=3)
    here.visited(router(), [Visit(n, A) for n in range(5)], 0.0, 0)
    assert (len(here.tables["p"]), here.refused) == (3, {"p": 2})


def test_a_dump_of_several_batches_restores_the_table():
    here, there = fresh(), fresh()
    here.visited(router(), [Visit(n * 7919, A) for n in range(BATCH + 5)], 0.0, 0)
    for holds in here.dump(lambda: 0.0):
        there.merge(holds, 0.0)
    assert dict(there.tables["p"]) == dict(here.tables["p"]) != {}


def test_a_journal_is_bounded_and_says_when_a_cursor_has_fallen_off(monkeypatch):
    monkeypatch.setattr(sessions, "JOURNAL_BYTES", 500)
    journal = Journal()
    for number in range(5):
        journal.append("p", [bytes([number])], 0.0)
    assert journal.since(3, 1.0) == [Holds("p", b"\3", 1.0, 4), Holds("p", b"\4", 1.0, 5)]
    assert [journal.since(cursor, 1.0) for cursor in (2, 5, 6)] == [None, [], None]

from mmap import mmap
from random import Random

import pytest

from stickylb import Ring
from stickylb.holds import journal as journals
from stickylb.holds.hold import (
    ENDED,
    NEW,
    REPLACED,
    RETURNED,
    Hold,
    from_version_1,
    pack,
    to_version_1,
)
from stickylb.holds.journal import Batch, Journal
from stickylb.holds.store import MOST_TABLES, HoldStore
from stickylb.holds.visits import Seen, Visit
from stickylb.routing.layout import learned_key
from stickylb.routing.router import Router, token
from stickylb.routing.view import BackendView, View
from stickylb.settings import Backend, Placement, Sticky

A, B = token("p", "A"), token("p", "B")
LEARNED = learned_key("abc")
# Key 1, A's token, 50 seconds left, begun at second 7, rebound twice.
VERSION_1 = bytes.fromhex("00000001 0c2888eb767655d4 42480000 00000007 00000002")
# The key "abc", A's token, an expiry of 150, begun at second 7, generation 2, and it came back.
VERSION_2 = bytes.fromhex("ba7816bf8f01cfea 0c2888eb767655d4 4062c00000000000 00000007 00000002 01")


def router(released="", hold=40.0):
    backend_views = {n: BackendView(Backend(n, "a:80"), released=n in released) for n in "AB"}
    return Router("p", View(Placement(), Sticky(hold=hold), backend_views), Ring([]))


def fresh(capacity=10_000):
    made = HoldStore(lambda pool, size: mmap(-1, size), Random(0))
    made.configure({"p": router().view}, {"p": capacity})
    return made


def visit(hold_store, *visits, now=0.0, released=""):
    hold_store.visited(router(released), [Visit(*each) for each in visits], now, int(now * 1000))


def carry(source, target, cursor=0, clock=0.0, now=0.0):
    for batch in source.own.since(cursor):
        target.merge(batch, clock, now, [target.all])


def test_holds_are_packed_as_recorded():
    here = fresh()
    here.merge(Batch("p", from_version_1(VERSION_1)), 0.0, 100.0, [])
    here.merge(Batch("p", VERSION_2), 100.0, 100.0, [])
    table = here.tables["p"]
    assert table.get(1, 100.0) == Hold(1, A, 150.0, 7, 2, RETURNED)
    assert pack([table.get(LEARNED, 100.0)]) == VERSION_2
    assert [to_version_1(batch.records, 100.0) for batch in here.dump()] == [VERSION_1]


@pytest.mark.parametrize(
    ("released", "seen", "backend", "generation"),
    [
        ("", Seen.REQUEST, A, 0),
        ("", Seen.TUNNEL, B, 1),
        ("A", Seen.REQUEST, B, 1),
        ("AB", Seen.TUNNEL, A, 0),
    ],
)
def test_a_hold_is_rebound_only_by_a_release_or_a_tunnel(released, seen, backend, generation):
    here = fresh()
    visit(here, (1, A), now=7.0)
    visit(here, (1, B, seen), now=20.0, released=released)
    assert here.tables["p"].get(1, 20.0) == Hold(1, backend, 70.0, 7, generation, RETURNED)
    assert here.moved.total() == generation


@pytest.mark.parametrize(
    ("key", "released", "seen"),
    [(1, "A", Seen.REQUEST), (LEARNED, "", Seen.REQUEST), (1, "", Seen.ENDED)],
)
def test_no_hold_is_made_on_a_released_backend_or_for_a_key_never_issued(key, released, seen):
    here = fresh()
    visit(here, (key, A, seen), released=released)
    assert (here.tables["p"].size, here.own.end) == (0, 0)


def test_a_long_first_request_does_not_pass_for_a_client_that_came_back():
    here = fresh()
    visit(here, (1, A), (1, A, Seen.ACTIVE), (2, A), (2, A), (3, A, Seen.REQUESTS))
    assert {h.key: h.state for h in here.tables["p"]} == {1: NEW, 2: RETURNED, 3: RETURNED}


def test_an_ended_session_stays_ended_until_its_key_is_issued_again():
    here, there = fresh(), fresh()
    visit(here, (LEARNED, A, Seen.ISSUED))
    carry(here, there)
    visit(here, (LEARNED, B, Seen.ENDED))
    assert len(here.tables["p"]) == 1  # only its own backend can end it
    visit(here, (LEARNED, A, Seen.ENDED), (LEARNED, A))
    visit(there, (LEARNED, A), now=20.0)
    carry(there, here)
    carry(here, there)
    assert [(len(each.tables["p"]), each.tables["p"].size) for each in (here, there)] == [
        (0, 1)
    ] * 2
    visit(there, (LEARNED, B, Seen.ISSUED))
    carry(there, here)
    assert here.tables["p"].get(LEARNED, 0.0).token == B
    assert (here.learned, there.learned) == ({"p": 1}, {"p": 1})


def test_clocks_are_never_compared():
    here, there = fresh(), fresh()
    visit(here, (1, A), now=5.0)
    carry(here, there, clock=15.0, now=9000.0)
    assert there.tables["p"].get(1, 9000.0).expiry == 9040.0


def test_a_hold_that_comes_back_is_not_news():
    here = fresh()
    visit(here, (1, A))
    carry(here, here, now=0.9)
    assert (here.own.end, here.all.end) == (1, 1)


def test_whoever_sends_a_losing_hold_is_told_the_winner():
    older, younger = fresh(), fresh()
    visit(older, (1, A), now=1.0)
    visit(younger, (1, B), now=5.0)
    carry(younger, older)
    carry(older, younger, cursor=1)
    assert list(younger.tables["p"]) == list(older.tables["p"]) == [Hold(1, A, 55.0, 1)]


@pytest.mark.parametrize(
    "records",
    [
        VERSION_2[:-1],
        from_version_1(VERSION_1[:-1]),
        pack([Hold(1, A, 0.0, 0)]),
        pack([Hold(1, A, float("nan"), 0)]),
        pack([Hold(0, A, 9.0, 0)]),
        pack([Hold(1, A, 9.0, 0, 0, ENDED + 1)]),
    ],
)
def test_holds_that_make_no_sense_are_passed_over(records):
    here = fresh()
    here.merge(Batch("p", records), 0.0, 0.0, [here.all])
    assert (here.tables["p"].size, here.all.end) == (0, 0)


def test_a_table_outlives_its_hold_key_and_its_pool_until_its_holds_expire():
    here = fresh()
    visit(here, (1, A))
    for views in {"p": router(hold=None).view}, {}:
        here.configure(views, {})
        here.sweep(49.0)
        assert (here.tables["p"].get(1, 49.0).token, here.holding()) == (A, {"p": None})
    here.sweep(50.0)
    assert (here.tables, here.holding()) == ({}, {})


def test_a_peer_cannot_make_tables_without_end():
    here = fresh()
    here.configure({}, {str(number): 1 for number in range(MOST_TABLES + 5)})
    for number in range(MOST_TABLES + 5):
        here.merge(Batch(str(number), VERSION_2), 0.0, 0.0, [])
    assert len(here.tables) == MOST_TABLES


def test_in_a_full_table_a_session_that_comes_back_takes_the_place_of_one_that_never_did():
    here = fresh(capacity=3)
    visit(here, (1, A, Seen.REQUESTS), *((key, A) for key in range(2, 7)))
    assert ({hold.key for hold in here.tables["p"]}, here.refused) == ({1, 2, 3}, {"p": 3})
    visit(here, (4, A), (5, A), (6, A))
    assert {hold.key for hold in here.tables["p"]} == {1, 4, 5}
    assert (here.refused, here.evicted) == ({"p": 4}, {"p": 2})


def test_a_new_learned_key_takes_the_place_of_an_ended_one_and_then_of_one_never_used():
    here, (used, ended, unused, first, second) = fresh(capacity=3), range(2**40, 2**40 + 5)
    visit(here, *((key, A, Seen.ISSUED) for key in (used, ended, unused)))
    visit(here, (used, A), (ended, A, Seen.ENDED), (first, A, Seen.ISSUED), (first, A))
    assert {hold.key for hold in here.tables["p"]} == {used, unused, first}
    visit(here, (second, A, Seen.ISSUED))
    assert {hold.key for hold in here.tables["p"]} == {used, first, second}


def test_a_key_that_was_replaced_still_routes_but_counts_only_if_it_is_used_again():
    here = fresh()
    visit(here, (LEARNED, A, Seen.ISSUED), (LEARNED, A), (LEARNED, A, Seen.REPLACED))
    table = here.tables["p"]
    assert (table.get(LEARNED, 0.0), len(table)) == (Hold(LEARNED, A, 50.0, 0, 0, REPLACED), 0)
    visit(here, (LEARNED, A))
    assert (table.get(LEARNED, 0.0), len(table)) == (Hold(LEARNED, A, 50.0, 0, 1, RETURNED), 1)


def test_a_dump_of_several_batches_restores_the_table():
    here, there = fresh(), fresh()
    visit(here, *((n * 7919, A) for n in range(1, 5000)))
    batches = list(here.dump())
    assert len(batches) > 1
    for batch in batches:
        there.merge(batch, 0.0, 0.0, [])
    assert sorted(there.tables["p"]) == sorted(here.tables["p"]) != []


def test_a_journal_is_bounded_and_says_when_a_cursor_has_fallen_off(monkeypatch):
    monkeypatch.setattr(journals, "JOURNAL_BYTES", 700)
    journal = Journal()
    for number, pool in enumerate("pppqp"):
        journal.append(pool, bytes([number]))
    assert journal.since(2) == [Batch("p", b"\2\4"), Batch("q", b"\3")]
    assert [journal.since(cursor) for cursor in (1, 5, 6)] == [None, [], None]

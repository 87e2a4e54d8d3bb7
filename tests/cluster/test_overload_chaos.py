"""The schedules of tests/simulator/overload.py, and proof that their checks can fail."""

import math

import pytest

from stickylb.cluster import avoidance, reviews
from stickylb.cluster.messages import TrafficReport
from stickylb.cluster.reports import Reports
from stickylb.health import conditions, opinion
from stickylb.routing.view import Avoidance
from tests.simulator.overload import POOLS, STEADY_FOR, Overload

HELD, BOUNDED, _, SLOW, _ = POOLS


@pytest.mark.parametrize("seed", range(15))
def test_once_harms_stop_all_reach_the_right_views_and_nothing_oscillates(seed):
    assert Overload(seed).run().took.keys() == {"harms", "recovery"}


def steady(sticky=HELD, **states):
    """Three balancers that suffer no harm, and backends that never change their behaviour."""
    run = Overload(5, size=3, sticky=sticky)
    for name, state in states.items():
        run.crowd.behave(name, state, ["lb0"])
    run.cluster.run(5)
    return run


def without_hold_down(monkeypatch):
    monkeypatch.setattr(opinion, "_FIRST_HOLD_DOWN", 0)


def without_doubling(monkeypatch):
    monkeypatch.setattr(conditions, "_LONGEST_QUIET", conditions._FIRST_QUIET)


def without_margin(monkeypatch):
    def review(self, held, total, share, max_load, now):
        self.holds = held >= max_load * (total + 1) * share

    monkeypatch.setattr(conditions.Full, "review", review)


@pytest.mark.parametrize(
    ("condition", "sticky", "state", "remove_hysteresis"),
    [
        ("busy", HELD, "overloaded", without_hold_down),
        ("failing", HELD, "choking", without_doubling),
        ("full", BOUNDED, "up", without_margin),
    ],
)
def test_a_condition_oscillates_without_its_hysteresis(
    monkeypatch, condition, sticky, state, remove_hysteresis
):
    run = steady(sticky, A=state)
    run.stay_steady()
    assert run.most[condition] > 0
    remove_hysteresis(monkeypatch)
    with pytest.raises(AssertionError, match=rf"oscillates: \d+ changes of {condition}"):
        steady(sticky, A=state).stay_steady()


def test_the_watch_catches_more_than_half_being_closed(monkeypatch):
    def close_all(view, unwell, is_overdue):
        return {name: Avoidance("busy") for name in unwell}

    monkeypatch.setattr(avoidance, "in_force", close_all)
    with pytest.raises(AssertionError, match="closes more than half"):
        steady(A="busy", B="busy", C="busy").stay_steady()


def test_the_watch_catches_the_release_of_a_busy_backend(monkeypatch):
    monkeypatch.setattr(conditions.Busy, "review", lambda *arguments: None)
    with pytest.raises(AssertionError, match="releases the sessions of busy A"):
        steady(A="busy").stay_steady()


def test_the_watch_catches_the_least_loaded_being_full(monkeypatch):
    monkeypatch.setattr(reviews, "_takes_newcomers", lambda view: view.usable)
    with pytest.raises(AssertionError, match="is the least loaded, and is full"):
        steady(BOUNDED, A="resetting").stay_steady()


def test_the_watch_catches_warming_that_starts_again(monkeypatch):
    begin = conditions.Warming.begin
    run = steady(SLOW)
    run.do_grow()
    run.cluster.run(10)
    monkeypatch.setattr(conditions.Warming, "begin", lambda self, now, _=0: begin(self, now))
    for each in run.cluster:
        each.restart_in_place()
    with pytest.raises(AssertionError, match=r"warms from \d+% back to"):
        run.cluster.run(STEADY_FOR)


def test_the_watch_catches_one_client_making_a_backend_failing(monkeypatch):
    monkeypatch.setattr(conditions, "_SEVERAL", 1)
    run = steady(A="picky")
    monkeypatch.setattr(run.crowd, "_come_and_go", lambda fronts: None)
    with pytest.raises(AssertionError, match="A is called failing"):
        run.stay_steady()


def test_a_wrong_view_is_not_taken_for_convergence(monkeypatch):
    monkeypatch.setattr(conditions, "_SEVERAL", math.inf)
    with pytest.raises(AssertionError, match="calls resetting A well"):
        steady(A="resetting").converge("harms")


def test_reports_that_never_end_are_caught(monkeypatch):
    def tell_for_ever(self, now):
        for backend in self._untold:
            for peer in self._store.live():
                self._outbox.send(peer, TrafficReport(*backend))

    monkeypatch.setattr(Reports, "tick", tell_for_ever)
    run = steady(A="picky")
    run.crowd.behave("A", "up")
    with pytest.raises(AssertionError, match="is not silent"):
        run.fall_silent()

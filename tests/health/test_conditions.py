"""Each transition of one observer's conditions."""

import math

import pytest

from stickylb.health.conditions import Busy, Failing, Full, Warming
from stickylb.health.opinion import Result
from stickylb.health.traffic import Failure, Traffic
from stickylb.settings import Health

PASS, SILENCE = Result(True, "status 200"), Result(False, "no answer", silent=True)
REFUSAL = Result(False, "connection refused", connected=False)
NEVER, GRACE = -math.inf, 10.0


def timing_out(heard, **health):
    """Its probes have timed out from second 0 to second 3."""
    busy = Busy(Health(**health))
    for started in range(3):
        busy.probed(SILENCE, started, started + 1)
    busy.review(False, heard, GRACE, 3)
    return busy


def test_silent_to_busy_when_it_is_heard_while_probes_time_out():
    assert timing_out(heard=2).excused


@pytest.mark.parametrize("heard", [NEVER, -1, 0.4])
def test_silent_stays_down_if_its_last_words_came_as_it_froze(heard):
    assert not timing_out(heard).excused


def test_down_to_busy_when_it_is_heard_later():
    busy = timing_out(NEVER)
    busy.review(False, 30, GRACE, 30)
    assert busy.excused


def test_busy_to_well_only_when_the_opinion_passes():
    busy = timing_out(heard=2)
    for now in range(4, 60):
        busy.probed(PASS, now, now)
        busy.review(False, 2, GRACE, now)
    assert busy.excused
    busy.review(True, 2, GRACE, 60)
    assert not busy.excused


def test_busy_to_down_after_fall_refusals():
    busy, excused = timing_out(heard=2), []
    for now in 4, 5:
        busy.probed(REFUSAL, now, now)
        busy.review(False, now, GRACE, now)
        excused.append(busy.excused)
    assert excused == [True, False]


@pytest.mark.parametrize(("grace", "patience"), [(10, 10), (0, 4), (3600, 60)])
def test_busy_to_down_after_a_silence_as_long_as_grace(grace, patience):
    busy = timing_out(heard=2)
    busy.review(False, 2, grace, 2 + patience)
    assert busy.excused
    busy.review(False, 2, grace, 2.1 + patience)
    assert not busy.excused


def test_adopted_busy_to_down_if_nothing_is_ever_heard():
    busy = Busy(Health())
    busy.adopt(100)
    busy.review(False, NEVER, GRACE, 110)
    assert busy.excused
    busy.review(False, NEVER, GRACE, 111)
    assert not busy.excused


def test_watching_for_busy_begins_with_a_timeout_and_ends_ten_seconds_later():
    busy = Busy(Health())
    assert not busy.is_watching(0)
    busy.probed(SILENCE, 0, 1)
    assert [busy.is_watching(now) for now in (1, 10.9, 11)] == [True, True, False]


def fail(failing, now, clients=(1, 2, 3), proven=True):
    failing.traffic.add(NEVER, NEVER, [Failure(each, now, now, proven) for each in clients])
    failing.review(True, now)


def answer(failing, at, now=None):
    failing.traffic.add(at, at, [])
    failing.review(True, now or at)


def failed(proven=True):
    """It is suspected at second 10, and failing at second 11."""
    failing = Failing()
    fail(failing, 10, proven=proven)
    fail(failing, 11, proven=proven)
    assert failing.holds
    return failing


def time_to_fail(failing, start):
    for waited in range(100):
        fail(failing, start + waited)
        if failing.holds:
            return waited
    return None


def test_well_to_suspected_at_the_third_client():
    failing = Failing()
    for now in range(20):
        fail(failing, now, clients=(1, 2))
    assert not failing.is_watching
    fail(failing, 20, clients=[3])
    assert (failing.is_watching, failing.holds) == (True, False)


def test_suspected_to_failing_after_a_second_with_no_answer():
    assert time_to_fail(Failing(), 10) == 1


def test_suspected_to_well_on_an_answer():
    failing = Failing()
    fail(failing, 10)
    answer(failing, 10.5)
    failing.review(True, 20)
    assert not failing.is_watching


def test_suspected_to_well_when_too_few_failures_are_left():
    failing = Failing()
    fail(failing, 9, clients=[1])
    fail(failing, 10, clients=[2, 3])
    failing.traffic.excuse(9.5)
    failing.review(True, 10.5)
    assert not failing.is_watching


def test_a_backend_that_answers_some_of_many_is_never_failing():
    failing = Failing()
    for now in range(30):
        failing.traffic.add(now, now, [])
        fail(failing, now + 0.5)
        assert not failing.holds


def test_failing_to_proven_once_failures_span_a_second():
    failing = Failing()
    fail(failing, 10)
    failing.review(True, 15)
    assert (failing.holds, failing.proven) == (True, False)
    fail(failing, 16, clients=[4])
    assert failing.proven


def test_timeouts_that_end_together_are_not_proven_however_long_they_took():
    failing = Failing()
    failing.traffic.add(NEVER, NEVER, [Failure(each, each, 60, True) for each in range(3)])
    for now in 60, 70:
        failing.review(True, now)
    assert (failing.holds, failing.proven) == (True, False)


def test_many_sessions_at_one_address_make_it_failing_and_never_proven():
    failing = Failing()
    for now in range(10):
        fail(failing, now, clients=[key << 32 | 7 for key in range(20)])
    assert (failing.holds, failing.proven) == (True, False)
    for address in 8, 9:
        fail(failing, 10, clients=[address, *(key << 32 | 7 for key in range(20))])
    assert failing.proven


def test_it_is_not_proven_while_its_streams_carry_data():
    failing = Failing()
    for now in range(10):
        failing.traffic.add(now + 0.1, NEVER, [])
        fail(failing, now)
    assert (failing.holds, failing.proven) == (True, False)


def test_hang_ups_make_it_failing_and_never_proven():
    assert not failed(proven=False).proven


def test_failing_to_well_on_one_answer():
    failing = failed()
    answer(failing, 12)
    assert (failing.holds, failing.proven, failing.is_watching) == (False, False, False)


def test_failing_outlasts_late_news_of_an_answer_from_before_the_failures():
    failing = failed()
    for at in 9, 9.003:
        answer(failing, at, now=12)
        assert failing.holds


def test_failing_to_down_forgets_the_failures():
    failing = failed()
    failing.review(False, 12)
    failing.review(True, 20)
    assert (failing.holds, failing.traffic.failures) == (False, {})


def test_failing_to_well_after_five_minutes_with_nothing_sent():
    failing = failed()
    failing.review(True, 310)
    assert failing.holds
    failing.review(True, 311)
    assert not failing.holds


def test_refused_requests_do_not_count_once_probes_pass_again():
    failing = Failing()
    failing.probed(REFUSAL, 9)
    fail(failing, 10)
    fail(failing, 12)
    assert not failing.holds
    failing.probed(PASS, 13)
    failing.review(True, 20)
    assert not failing.is_watching


def test_each_relapse_takes_twice_as_long_until_relapses_are_forgotten():
    failing, waits = Failing(), []
    for start in [*range(0, 350, 50), 1000]:
        waits.append(time_to_fail(failing, start))
        answer(failing, start + 40)
    assert waits == [1, 2, 4, 8, 16, 32, 32, 1]


def test_the_trickle_moves_on_every_ten_seconds_and_round_the_ring():
    failing, trials = failed(), []
    for now in range(11, 221, 5):
        fail(failing, now)
        trials.append(failing.trial)
    assert trials[::2] == trials[1::2] == [*range(0, 100, 5), 0]


def test_adopted_failing_to_well_only_on_a_later_answer():
    failing = Failing()
    failing.adopt(True, 15, 100)
    answer(failing, 99, now=101)
    assert (failing.holds, failing.proven, failing.trial) == (True, True, 15)
    answer(failing, 102)
    assert not failing.holds


def test_traffic_keeps_eight_clients_and_the_proven_first():
    traffic = Traffic()
    traffic.add(NEVER, NEVER, [Failure(each, each, each, each < 3) for each in range(20)])
    assert sorted(traffic.failures) == [0, 1, 2, 15, 16, 17, 18, 19]


def holds_at(full, held, now):
    """Its share is 100 sessions."""
    full.review(held, 399, 0.25, 1.25, now)
    return full.holds


def test_open_to_full_just_short_of_max_load():
    full = Full()
    assert [holds_at(full, held, 0) for held in (122, 123)] == [False, True]


def test_full_to_open_at_half_the_margin():
    full = Full()
    steps = (125, 0), (113, 10), (112, 11), (122, 12)
    assert [holds_at(full, *step) for step in steps] == [True, True, False, False]


def test_full_to_open_no_sooner_than_two_seconds():
    full = Full()
    steps = (125, 0), (100, 1.9), (100, 2)
    assert [holds_at(full, *step) for step in steps] == [True, True, False]


def test_full_to_open_at_once_when_it_is_under_its_share():
    full = Full()
    assert [holds_at(full, *step) for step in ((125, 0), (99, 0.1))] == [True, False]


def percent_at(warming, now, slow_start=19.0, is_held_back=False):
    warming.review(slow_start, is_held_back, now)
    return warming.percent


def test_warming_to_warm_in_even_steps():
    warming = Warming()
    warming.begin(0)
    percents = [percent_at(warming, now + 0.5) for now in range(21)]
    assert percents == [*range(5, 101, 5), 100]


def test_warming_waits_while_it_is_held_back():
    warming = Warming()
    warming.begin(0)
    assert percent_at(warming, 100, is_held_back=True) == 5
    assert percent_at(warming, 101.5) == 10


@pytest.mark.parametrize("percent", range(5, 100, 5))
def test_adopted_warming_goes_on_from_its_percent(percent):
    warming = Warming()
    warming.begin(50, percent)
    assert [percent_at(warming, now) for now in (50, 51.5)] == [percent, percent + 5]


def test_warming_to_warm_at_once_without_slow_start():
    warming = Warming()
    warming.begin(0)
    assert percent_at(warming, 0, slow_start=None) == 100


def test_a_longer_slow_start_takes_nothing_away():
    warming = Warming()
    warming.begin(0)
    assert percent_at(warming, 9.5) == percent_at(warming, 10, slow_start=3600) == 50

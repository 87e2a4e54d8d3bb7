import math
from statistics import NormalDist

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stickylb.health.phi import PhiAccrual


def after(gaps):
    accrual, now = PhiAccrual(1.0, 0.2, 0.0), 0.0
    for gap in gaps:
        accrual.heard(now := now + gap)
    return lambda silence: accrual.phi(now + silence)


@pytest.mark.parametrize("silence", [1.1, 1.5, 2.0])
def test_phi_is_the_tail_of_a_normal_distribution(silence):
    tail = 1 - NormalDist(1.0, 0.2).cdf(silence)
    assert after([1.0] * 10)(silence) == pytest.approx(-math.log10(tail))


def test_an_uneven_path_is_forgiven_more_until_it_has_long_been_even():
    assert after([1, 2, 1, 3] * 5)(3) < 2 < 8 < after([1] * 20)(3)
    assert after([1, 2, 1, 3] * 5 + [1] * 64)(3) == after([1] * 64)(3)


def test_a_burst_of_replies_does_not_make_it_impatient():
    assert after([0.001] * 100)(1.5) == after([1])(1.5)


@given(st.lists(st.floats(0, 1e8), max_size=8), st.floats(0, 1e9), st.floats(0, 1e9))
def test_phi_is_finite_and_never_falls_as_silence_lasts(gaps, silence, longer):
    phi = after(gaps)
    assert 0 <= phi(silence) <= phi(silence + longer) < math.inf


def test_a_restart_teaches_nothing():
    accrual = PhiAccrual(1.0, 0.2, 0.0)
    accrual.restart(100.0)
    assert accrual.phi(102.0) == after([])(2.0)

import pytest

from stickylb.health.opinion import Opinion, Result
from stickylb.settings import Health

RESULTS = {
    "+": Result(True, "status 200"),
    "-": Result(False, "status 503"),
    ".": Result(False, "timed out", silent=True),
}


def opinions(probes, prior=None, **health):
    """U (up) or D (down) after each probe, a second apart, or ? while it is not worth a vote."""
    opinion, seen = Opinion(Health(**health), prior, 0.0), ""
    for second, probe in enumerate(probes):
        opinion.observe(RESULTS[probe], second + (probe == "."))
        seen += "?" if not opinion.confirmed else "U" if opinion.passing else "D"
    return seen


@pytest.mark.parametrize(
    ("probes", "expected"),
    [
        pytest.param("-", "D", id="the first probe decides"),
        pytest.param("+--+++", "UUDDDU", id="two to fall, three to rise"),
        pytest.param("+-+-+-+-", "UUUUUUUU", id="alternating stays up"),
        pytest.param("-++-++-++", "DDDDDDDDD", id="and stays down"),
        pytest.param("+++..+", "UUUUUU", id="two silences are borne"),
        pytest.param("+++...", "UUUUUD", id="three are not"),
        pytest.param("+++.-", "UUUUD", id="a refusal ends the doubt"),
    ],
)
def test_rise_and_fall(probes, expected):
    assert opinions(probes) == expected


def test_rise_and_fall_follow_the_settings():
    assert opinions("+---+", fall=3, rise=1) == "UUUDU"


def test_a_lossy_path_earns_more_silences_but_only_three_times_fall():
    assert opinions("+..+" * 6 + "......").endswith("U" * 29 + "D")


def test_one_lost_probe_in_ten_earns_them_all_and_one_in_sixty_none():
    assert opinions(("+" * 9 + ".") * 6 + "+......").endswith("UUUUUD")
    assert opinions("+" * 30 + "." + "+" * 30 + "...").endswith("UUD")


def test_a_new_observer_starts_from_the_verdict_and_votes_only_on_its_own_evidence():
    assert opinions("-+", prior=True) == "?U"
    assert opinions("--", prior=True) == "?D"
    assert opinions("+++", prior=False) == "??U"


def test_the_hold_down_doubles_with_each_flap_up_to_a_minute_and_is_then_forgotten():
    probes, waits = "+", []
    for steady in [0] * 7 + [61]:
        probes += "+" * steady + "--"
        waits.append(opinions(probes + "+" * 70)[len(probes) :].index("U") + 1)
        probes += "+" * waits[-1]
    assert waits == [3, 5, 10, 20, 40, 60, 60, 3]


def test_an_unconfirmed_failure_is_not_held_down():
    opinion = Opinion(Health(), None, 0.0)
    for second, probe in enumerate("+--+++--"):
        opinion.observe(RESULTS[probe], second)
    opinion.confirmed = False
    for second in (8, 9, 10):
        opinion.observe(RESULTS["+"], second)
    assert (opinion.passing, opinion.confirmed, opinion.reason) == (True, True, "status 200")

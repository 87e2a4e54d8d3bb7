import os
import subprocess
import sys
from pathlib import Path

import pytest

from stickylb.proxy.sticky.keys import CookieIssues
from tests.simulator import Cluster
from tests.simulator.chaos import Chaos
from tests.simulator.streams import Streams
from tests.simulator.users import User


@pytest.mark.parametrize("seed", range(25))
def test_no_session_is_lost_and_once_faults_stop_all_agree(seed):
    chaos = Chaos(seed)
    assert chaos.run() <= 10
    assert chaos.audit is None or chaos.audit.counts["owed"] > 0


def test_the_audit_catches_balancers_that_do_not_wait_for_holds(monkeypatch):
    monkeypatch.setattr(Streams, "wait", lambda self, how, then: then(True))
    with pytest.raises(AssertionError, match="a session that began on"):
        Chaos(3).run()


def test_the_audit_catches_sessions_whose_cookie_goes_astray(monkeypatch):
    monkeypatch.setattr(User, "headers", lambda self: {})
    with pytest.raises(AssertionError, match="a session that began on"):
        Chaos(4).run()


def test_the_audit_catches_a_hold_that_outlives_its_session(monkeypatch):
    monkeypatch.setattr(CookieIssues, "read", _never_ending(CookieIssues.read))
    with pytest.raises(AssertionError, match="ended, and is held"):
        Chaos(3).run()


def _never_ending(read):
    return lambda *arguments: read(*arguments)._replace(ended=False)


def test_nobody_healthy_is_called_down_at_ten_percent_loss():
    cluster = Cluster(3)
    cluster.network.loss = 0.1
    cluster.run(300)
    assert cluster.lapses == []
    # A few lost probes in a row make one balancer relay for a moment, which moves nobody.
    notices = [n for each in cluster for n in each.notices if "backend" not in n.fields]
    assert {notice.message for notice in notices} == {"member is alive"}


def test_a_failure_names_its_seed():
    cluster = Cluster(2, seed=77)
    cluster.healthy.add("A")
    cluster.servers["A"].state = "refusing"
    with pytest.raises(AssertionError, match=r"seed 77, .* calls healthy A down"):
        cluster.run(3)


def test_a_seed_repeats_exactly_whatever_the_hash_seed():
    script = (
        "from tests.simulator.chaos import Chaos; chaos = Chaos(9); chaos.run();"
        "print([(each.sent, each.digest, each.node.store.digest()) for each in chaos.cluster])"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
        )
        for hash_seed in "12"
    )
    assert first == second

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulator import Cluster
from tests.simulator.chaos import Chaos


@pytest.mark.parametrize("seed", range(25))
def test_once_faults_stop_all_agree(seed):
    assert Chaos(seed).run() <= 10


def test_nobody_healthy_is_called_down_at_ten_percent_loss():
    cluster = Cluster(3)
    cluster.network.loss = 0.1
    cluster.run(300)
    assert cluster.lapses == []
    assert {notice.message for each in cluster for notice in each.notices} == {"member is alive"}


def test_a_failure_names_its_seed():
    cluster = Cluster(2, seed=77)
    cluster.healthy.add("A")
    cluster.servers["A"].state = "refusing"
    with pytest.raises(AssertionError, match=r"seed 77, .* calls healthy A down"):
        cluster.run(3)


def test_a_seed_repeats_exactly_whatever_the_hash_seed():
    script = (
        "from tests.simulator.chaos import Chaos; chaos = Chaos(5); chaos.run();"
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

"""One short run of `make chaos`."""

from tests.chaos.checks import breaches
from tests.chaos.client import KINDS
from tests.chaos.history import POOLS
from tests.chaos.run import failure, run
from tests.harness.namespaces import own_network

# It kills and freezes a backend and a balancer, and has a partition and a restart in place.
SEED, SECONDS = 2219, 11


async def test_the_guarantees_hold_through_a_short_run_of_faults(tmp_path):
    with own_network() as network:
        history = await run(SEED, SECONDS, tmp_path, network)
    found = breaches(history)
    assert not found, failure(SEED, SECONDS, history.faults, found)
    assert {request.kind for request in history.requests if not request.error} == {*KINDS, "end"}
    afterwards = [each for each in history.last_round if each.began > history.blackout.end]
    assert {request.pool for request in afterwards} == set(POOLS)
    assert any(request.error for request in history.requests), "the faults touched nobody"

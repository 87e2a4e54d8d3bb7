"""One short run of `make chaos`."""

from tests.chaos.checks import breaches
from tests.chaos.client import KINDS
from tests.chaos.history import MAX_REQUESTS, POOLS
from tests.chaos.run import failure, run
from tests.chaos.slots import peaks
from tests.harness.engines import mixed
from tests.harness.namespaces import own_network

# It kills and freezes a backend and a balancer, and has a partition and a restart in place. It is
# capped, and its backends are slow, hang and reset.
# Its burst comes first, as one whose first request fails sends no more.
SEED, SECONDS = 99409, 11


@mixed
async def test_the_guarantees_hold_through_a_short_run_of_faults(tmp_path, rig_engine):
    with own_network() as network:
        history = await run(SEED, SECONDS, tmp_path, network, rig_engine)
    found = breaches(history)
    assert not found, failure(SEED, SECONDS, rig_engine, history.faults, found)
    answered = {request.kind for request in history.requests if not request.error}
    assert answered == {*KINDS, "work", "end"}
    afterwards = [each for each in history.last_round if each.began > history.blackout.end]
    assert {request.pool for request in afterwards} == set(POOLS)
    assert any(request.error for request in history.requests), "the faults touched nobody"
    assert any(request.retry_after for request in history.requests), "nobody was refused"
    assert max(peaks(history).values())[0] == MAX_REQUESTS, "no backend was at its cap"
    for kind in "hang backend", "reset backend":
        assert any(history.met(kind, each) for each in history.deliveries), f"none met {kind}"

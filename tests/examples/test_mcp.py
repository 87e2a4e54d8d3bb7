"""examples/mcp: the official SDK's server and client, whose session id the server issues."""

import pytest

from tests.examples.running import Example
from tests.harness.engines import mixed
from tests.harness.waiting import until

pytestmark = pytest.mark.timeout(480)  # So many processes are slow to start on a busy machine.


@pytest.fixture(scope="module")
def example():
    with Example("mcp").apps("mcp") as example:
        yield example


@mixed
async def test_every_session_keeps_its_state_through_a_join_and_a_drain(rig, example):
    cluster = await example.balancers(rig, 3)
    assert [len(balancer.workers()) for balancer in cluster] == [2, 2, 2]

    outcome = await example.check(cluster)

    assert (outcome.status, outcome.lost, outcome.sessions) == (0, 0, 45)
    assert set(outcome.early) == {"mcp-1", "mcp-2", "mcp-3"}
    assert "mcp-4" in outcome.late
    assert "mcp-1" not in outcome.late
    # Only the `initialize` handshake issues an id, so this shows that every session used it.
    assert [await each.metric("sessions_learned_total") for each in cluster] == [15] * 3
    assert [await each.metric("sessions_unknown_total") for each in cluster] == [0] * 3

    async def every_hold_has_ended():
        return [await each.metric("sessions_held") for each in cluster] == [0] * 3

    # The holds would last half an hour, but for the DELETE that each client sends as it closes.
    await until(every_hold_has_ended)
    assert [(await each.status())["warnings"] for each in cluster] == [[]] * 3


async def test_without_learn_sessions_fail_and_one_warning_names_it(rig, example):
    sticky = {"by": "header:Mcp-Session-Id", "hold": "30m"}
    (balancer,) = await example.balancers(rig, 1, sticky=sticky)

    outcome = await example.check([balancer])

    assert outcome.status == 1
    assert outcome.lost > 0
    (warning,) = (await balancer.status())["warnings"]
    assert "`sticky.learn: true`" in warning["message"]
    (logged,) = await balancer.until_logged("learn")
    assert (logged["level"], logged["message"]) == ("warning", warning["message"])

"""examples/session-cookie: an app's own cookie, and clients that share and change addresses."""

import pytest

from tests.examples.running import Example
from tests.harness.clients import addresses
from tests.harness.engines import each_mix

pytestmark = pytest.mark.timeout(480)  # So many processes are slow to start on a busy machine.


@pytest.fixture(scope="module")
def example():
    addresses(1)  # This skips the test where loopback has only one address.
    with Example("session-cookie").apps("app") as example:
        yield example


@each_mix
async def test_nobody_is_logged_out_by_a_new_address_a_join_or_a_drain(rig, example):
    cluster = await example.balancers(rig, 3)

    outcome = await example.check(cluster)

    assert (outcome.status, outcome.lost, outcome.sessions) == (0, 0, 90)
    assert set(outcome.early) == {"app-1", "app-2", "app-3"}
    assert set(outcome.late) == {"app-2", "app-3", "app-4"}
    # Each user gets an id at the first visit, and another at the login.
    assert [await each.metric("sessions_learned_total") for each in cluster] == [60] * 3
    assert [await each.metric("sessions_unknown_total") for each in cluster] == [0] * 3
    assert [(await each.status())["warnings"] for each in cluster] == [[]] * 3


async def test_by_address_the_same_users_crowd_one_backend_and_are_logged_out(rig, example):
    balancers = await example.balancers(rig, 1, sticky={"by": "ip", "hold": "30m"})

    outcome = await example.check(balancers)

    assert (outcome.status, len(outcome.early)) == (1, 1)
    assert outcome.lost > outcome.sessions / 2

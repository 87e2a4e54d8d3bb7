"""A session stays with the backend that first served it, whatever held up a balancer."""

from stickylb import Ring
from tests.harness.clients import addresses, fetch

HOLD = {"hold": "10m"}


def a_client_of_a():
    return next(each for each in addresses(100) if Ring(list("AB")).owner(each) == "A")


async def test_a_backend_that_is_only_being_dialled_gets_no_hold(network, rig):
    a, b = await rig.apps("AB")
    balancer = rig.prepare([a, b], sticky=HOLD, health={"path": "/healthz", "fall": 100})
    await network.start(balancer)
    network.block(balancer, a.port)
    assert (await fetch(balancer.url, a_client_of_a())).backend == "B"
    await balancer.until_backend("B", sessions=1)
    network.heal()
    assert (await fetch(balancer.url, a_client_of_a())).backend == "B"

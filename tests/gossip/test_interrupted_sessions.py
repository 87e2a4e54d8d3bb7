"""A session stays with the backend that first served it, whatever held up a balancer."""

import asyncio
import os
import signal

from stickylb import Ring
from tests.harness.balancers import QUICK_HEALTH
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


async def test_a_balancer_that_thaws_hears_of_new_holds_before_it_routes(rig):
    a, b = await rig.apps("AB")
    awake, frozen = await rig.cluster(2, [a, b], sticky=HOLD, health=QUICK_HEALTH)
    frozen.signal_all(signal.SIGSTOP)
    await awake.reload(backends=[a.entry(draining=True), b.entry()])
    assert (await fetch(awake.url, a_client_of_a())).backend == "B"
    waiting = asyncio.create_task(fetch(frozen.url, a_client_of_a()))
    await asyncio.sleep(1.2)  # the length of the freeze

    for worker in frozen.workers():  # the worst order
        os.kill(worker, signal.SIGCONT)
    await asyncio.wait([waiting], timeout=0.05)
    frozen.signal_all(signal.SIGCONT)
    assert (await waiting).backend == "B"

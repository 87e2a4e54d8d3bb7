"""max_requests and the queue, over several real workers."""

import asyncio
import os
import signal

import pytest

from tests.harness.clients import addresses, echoed_by, fetch, placement, websocket
from tests.harness.engines import each_engine
from tests.harness.waiting import until

pytestmark = each_engine


def start(url, sources):
    return [asyncio.create_task(fetch(url, source)) for source in sources]


async def until_queued(lb, count):
    async def is_so():
        return await lb.metric("queue_length") == count

    await until(is_so)


async def statuses(requests):
    return [each.status for each in await asyncio.gather(*requests)]


@pytest.mark.parametrize("clients", [50, 1])
async def test_a_burst_at_backends_with_few_slots_is_all_served(rig, clients):
    apps = await rig.strained("ABC", slots=4)
    lb = await rig.balancer([app.entry(max_requests=4) for app in apps], workers=2)
    burst = start(f"{lb.url}/work?seconds=0.1", addresses(clients) * (50 // clients))
    assert await statuses(burst) == [200] * 50
    assert await lb.metric("queue_seconds_count", pool="default") > 0
    assert await lb.metric("queue_length") == await lb.metric("requests_refused_total") == 0


async def test_the_cap_is_exact_when_workers_race_for_slots(rig):
    (app,) = await rig.strained("A")
    lb = await rig.balancer([app.entry(max_requests=3)], workers=4)

    async def client(source):
        return [(await fetch(f"{lb.url}/work?seconds=0.002", source)).status for _ in range(25)]

    assert await asyncio.gather(*map(client, addresses(24))) == [[200] * 25] * 24
    assert app.most_at_once == 3


async def test_a_request_that_nothing_binds_takes_the_first_free_slot(rig):
    a, b = await rig.strained("AB")
    lb = await rig.balancer(
        [app.entry(max_requests=1) for app in (a, b)], workers=2, sticky={"by": "cookie"}
    )
    requests = start(f"{lb.url}/wait", addresses(12))
    await until_queued(lb, 10)
    assert await lb.metric("queue_length", backend="") == 10
    b.release.set()
    await until(lambda: sum(each.done() for each in requests) == 11)
    a.release.set()
    assert sorted(each.backend for each in await asyncio.gather(*requests)) == ["A", *"B" * 11]


async def test_a_session_waits_for_its_own_backend_though_another_is_free(rig):
    apps = await rig.strained("AB")
    lb = await rig.balancer(
        [app.entry(max_requests=1) for app in apps], workers=2, sticky={"hold": "1m"}
    )
    (client,) = addresses(1)
    own = (await fetch(lb.url, client)).backend
    requests = start(f"{lb.url}/wait", [client] * 4)
    await until_queued(lb, 3)
    assert (await lb.backends())[own]["queued"] == 3
    for app in apps:
        app.release.set()
    assert {each.backend for each in await asyncio.gather(*requests)} == {own}


async def test_the_slots_of_a_worker_that_dies_are_free_again(rig):
    (app,) = await rig.strained("A")
    lb = await rig.balancer([app.entry(max_requests=2)], workers=2)
    requests = start(f"{lb.url}/wait", addresses(20))
    await until_queued(lb, 18)
    for pid in lb.workers():
        os.kill(pid, signal.SIGKILL)
    await asyncio.gather(*requests, return_exceptions=True)
    await until(lambda: app.waiting == 0)
    requests = start(f"{lb.url}/wait", addresses(6))
    await until_queued(lb, 4)
    await until(lambda: app.waiting == 2)
    app.release.set()
    assert await statuses(requests) == [200] * 6
    assert app.most_at_once == 2


async def test_the_cap_holds_through_a_restart(rig):
    (app,) = await rig.strained("A")
    lb = await rig.balancer([app.entry(max_requests=2)])
    requests = start(f"{lb.url}/wait", addresses(4))
    await until_queued(lb, 2)
    await lb.restart()
    await until(lb.former_workers)
    requests += start(f"{lb.url}/wait", addresses(3, block=2))
    await until_queued(lb, 5)
    app.release.set()
    assert await statuses(requests) == [200] * 7
    assert app.most_at_once == 2


async def test_tunnels_and_event_streams_take_no_slot(rig):
    app = await rig.app("A")
    lb = await rig.balancer([app.entry(max_requests=1)], workers=2)
    async with websocket(f"{lb.url}/ws") as one, websocket(f"{lb.url}/ws") as two:
        streams = start(f"{lb.url}/events", addresses(3))
        await until(lambda: app.requests == 5)
        assert (await fetch(lb.url)).status == 200
        assert [await echoed_by(one), await echoed_by(two)] == ["A", "A"]
        app.release.set()
        assert await statuses(streams) == [200] * 3


async def test_the_size_of_the_queue_is_over_all_workers_and_a_burst_gives_way(rig):
    (app,) = await rig.strained("A")
    lb = await rig.balancer([app.entry(max_requests=1)], workers=2, queue={"size": 40})
    greedy, *others = addresses(6)
    burst = start(f"{lb.url}/wait", [greedy] * 81)
    await until(lambda: sum(each.done() for each in burst) == 40)
    bystanders = start(f"{lb.url}/wait", others)
    await until(lambda: sum(each.done() for each in burst) == 45)
    await until_queued(lb, 40)
    app.release.set()
    assert await statuses(bystanders) == [200] * 5
    refused = [each for each in await asyncio.gather(*burst) if each.status != 200]
    told = {(each.status, each.headers["Retry-After"], each.body) for each in refused}
    assert told == {(503, "1", b"the queue for the backend is full\n")}
    assert len(refused) == 45
    await lb.until_metric("requests_refused_total", 45, reason="queue_full")


async def test_a_reload_that_lifts_the_cap_lets_the_queue_go(rig):
    app = await rig.app("A")
    lb = await rig.balancer([app.entry(max_requests=1)], workers=2)
    requests = start(f"{lb.url}/wait", addresses(6))
    await until_queued(lb, 5)
    await lb.reload(backends=[app.entry(max_requests=3)])
    await until_queued(lb, 3)
    await lb.reload(backends=[app.entry()])
    await until(lambda: app.waiting == 6)
    app.release.set()
    assert await statuses(requests) == [200] * 6


async def test_a_backend_that_an_operator_adds_has_the_cap_of_the_rest(rig):
    a, b = await rig.apps("AB")
    lb = await rig.balancer([a.entry(max_requests=2)])
    await lb.change("PUT", "B", {"address": b.address})
    await lb.until_backend("B", state="up", max_requests=2)


async def test_balancers_with_different_caps_route_alike_and_do_not_drift(rig):
    apps = await rig.apps("AB")
    one, two = await rig.cluster(2, [app.entry(max_requests=2) for app in apps])
    await two.reload(backends=[app.entry(max_requests=7) for app in apps])
    await two.until_backend("A", max_requests=7)
    await one.until_backend("A", max_requests=2)
    clients = addresses(20)
    assert await placement(one.url, clients) == await placement(two.url, clients)
    first, second = await one.status(), await two.status()
    assert first["routing_digest"] == second["routing_digest"]
    assert first["drift"] == second["drift"] == []

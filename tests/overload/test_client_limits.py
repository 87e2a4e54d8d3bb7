"""limits.client_connections and limits.client_rate, over several real workers."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager

from tests.harness.clients import addresses, fetch
from tests.harness.engines import each_engine

pytestmark = each_engine


@asynccontextmanager
async def idle_connections(lb, source, count):
    opened = [
        await asyncio.open_connection("127.0.0.1", lb.port, local_addr=(source, 0))
        for _ in range(count)
    ]
    try:
        yield [reader for reader, _ in opened]
    finally:
        for _, writer in opened:
            writer.close()


async def test_one_address_cannot_take_every_connection_and_the_log_names_it(rig):
    limits = {"connections": 60, "client_connections": 10}
    lb = await rig.balancer(await rig.apps("A"), workers=2, limits=limits)
    greedy, other = addresses(2)
    async with idle_connections(lb, greedy, 80):
        await lb.until_metric("requests_refused_total", 70, reason="client_connections")
        assert (await fetch(lb.url, other)).status == 200
        refusal = await fetch(lb.url, greedy)
        assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
        assert refusal.body == b"this client has too many connections\n"
    lines = await lb.until_logged("past limits.client_connections")
    assert {(each["client"], each["limit"]) for each in lines} == {(greedy, 10)}
    assert len(lines) <= 2 * 3  # once a period from each worker
    await lb.until_metric("connections_open", 0)
    assert (await fetch(lb.url, greedy)).status == 200


async def test_without_that_limit_the_log_still_names_the_busiest_client(rig):
    lb = await rig.balancer(await rig.apps("A"), limits={"connections": 20})
    greedy, other = addresses(2)
    async with idle_connections(lb, greedy, 20):
        refusal = await fetch(lb.url, other)
    assert (refusal.status, refusal.headers["Retry-After"]) == (503, "1")
    await lb.until_logged("limits.connections", busiest_client=greedy, its_connections=20)
    await lb.until_metric("requests_refused_total", 1, reason="connections")


async def test_the_connections_of_a_worker_that_died_count_no_longer(rig):
    lb = await rig.balancer(await rig.apps("A"), workers=2, limits={"client_connections": 8})
    (client,) = addresses(1)
    async with idle_connections(lb, client, 8):
        await lb.until_metric("connections_open", 8)
        for pid in lb.workers():
            os.kill(pid, signal.SIGKILL)
        await lb.until_metric("worker_deaths_total", 2)
    async with idle_connections(lb, client, 9):
        await lb.until_metric("requests_refused_total", 1, reason="client_connections")
        await lb.until_metric("connections_open", 8)


async def test_the_rate_is_over_all_workers_and_outlasts_a_restart(rig):
    lb = await rig.balancer(await rig.apps("A"), workers=3, limits={"client_rate": "20/h"})
    greedy, other = addresses(2)
    replies = [await fetch(lb.url, greedy) for _ in range(30)]
    assert [each.status for each in replies] == [200] * 20 + [429] * 10
    assert 60 < int(replies[-1].headers["Retry-After"]) <= 180
    assert (await fetch(lb.url, other)).status == 200
    await lb.until_metric("requests_refused_total", 10, reason="client_rate")
    assert {each["client"] for each in await lb.until_logged("past limits.client_rate")} == {greedy}
    await lb.restart()
    assert (await fetch(lb.url, greedy)).status == 429


async def test_a_flood_of_refused_clients_cannot_flood_the_log(rig):
    lb = await rig.balancer(await rig.apps("A"), limits={"client_rate": "1/h"})
    for client in addresses(100):
        assert [(await fetch(lb.url, client)).status for _ in range(2)] == [200, 429]
    assert await lb.stop() == 0  # so that the log is whole
    assert 10 <= len(lb.logged("past limits.client_rate")) <= 40

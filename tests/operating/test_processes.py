"""Starting, stopping, and the life of workers."""

import asyncio
import os
import re
import signal
import socket
import subprocess
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import pytest

from stickylb import Ring
from tests.harness.balancers import command
from tests.harness.clients import addresses, fetch, placement, session, websocket
from tests.harness.tools import tool
from tests.harness.waiting import until


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def refuses(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) != 0


async def test_a_stop_finishes_what_is_in_flight(rig):
    (app,) = await rig.apps("A")
    balancer = await rig.balancer([app], timeouts={"shutdown_delay": "2s", "shutdown": "60s"})
    more = asyncio.Event()

    async def upload():
        yield b"x" * 1000
        await more.wait()
        yield b"x" * 500_000

    idle, keeping = await asyncio.open_connection("127.0.0.1", balancer.port)
    async with websocket(f"{balancer.url}/ws") as tunnel:
        waiting = asyncio.create_task(fetch(f"{balancer.url}/wait"))
        uploading = asyncio.create_task(fetch(balancer.url, method="POST", data=upload()))
        await until(lambda: app.requests == 3)

        balancer.signal_all(signal.SIGTERM)  # as a service manager does
        await balancer.until_logged("stopping")
        assert (await fetch(f"{balancer.admin}/readyz")).status == 503
        assert (await fetch(balancer.url)).status == 200
        await until(lambda: refuses(balancer.port))
        assert await idle.read() == b""
        await balancer.until_logged("waiting for requests and WebSockets", open=3)

        more.set()
        app.release.set()
        assert b'"size": 501000' in (await uploading).body
        assert (await waiting).headers["Connection"] == "close"
        await tunnel.send_str("still here")
        assert await tunnel.receive_str() == "A still here"
    keeping.close()
    assert await balancer.exited() == 0


async def test_at_the_deadline_a_stop_cuts_what_is_left(rig):
    (app,) = await rig.apps("A")
    balancer = await rig.balancer([app], timeouts={"shutdown": "200ms"})
    waiting = asyncio.create_task(fetch(f"{balancer.url}/wait"))
    await until(lambda: app.waiting)

    balancer.process.send_signal(signal.SIGINT)

    assert await balancer.exited() == 0
    with pytest.raises(aiohttp.ClientError):
        await waiting
    await balancer.until_logged("closing connections at timeouts.shutdown", open=1)


async def test_workers_share_the_load_route_alike_and_lose_no_count_in_death(rig):
    # The backends are in this process, and answer no probe while it opens connections.
    balancer = await rig.balancer(await rig.apps("ABCD"), workers=3, health={"timeout": "1m"})
    clients = addresses(90)
    expected = {client: Ring(list("ABCD")).owner(client) for client in clients}
    workers = balancer.workers()
    assert len(workers) == 3

    if Path("/proc/self/fd").exists():
        before = {pid: len(os.listdir(f"/proc/{pid}/fd")) for pid in workers}
        async with AsyncExitStack() as stack:
            for _ in range(300):
                stack.enter_context(socket.create_connection(("127.0.0.1", balancer.port)))
            await balancer.until_metric("connections_open", 300)
            taken = [len(os.listdir(f"/proc/{pid}/fd")) - before[pid] for pid in workers]
        assert min(taken) > 50  # of 100 each, six deviations down

    assert await placement(balancer.url, clients) == expected
    await balancer.until_metric("request_duration_seconds_count", 90)
    await balancer.until_metric("requests_total", 90, code="200")
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
    await until(lambda: len(balancer.logged("a worker died", reason="killed by signal 9")) == 3)
    assert await placement(balancer.url, clients) == expected
    await balancer.until_metric("requests_total", 180, code="200")
    await balancer.until_metric("request_duration_seconds_count", 180)
    assert await balancer.metric("worker_deaths_total") == 3

    await until(lambda: len(balancer.workers()) == 3)
    workers = balancer.workers()
    async with session() as http:
        await http.get(balancer.url)
        balancer.process.kill()
        await until(lambda: not any(map(is_running, workers)))
    assert refuses(balancer.port)


async def test_a_busy_port_is_refused_even_when_it_is_another_stickylbs(rig):
    apps = await rig.apps("A")
    first = await rig.balancer(apps, workers=2)
    second = rig.prepare(apps, workers=2, listen=first.config["listen"], log={"format": "text"})
    second.write()

    finished = await command("run", "-c", second.file)

    assert finished.status == 1
    assert f"cannot listen on 127.0.0.1:{first.port}: address already in use" in finished.err
    assert "Traceback" not in finished.err


async def test_a_bad_file_is_exit_2_with_its_line(tmp_path):
    (tmp_path / "lb.yaml").write_text("backends: [127.0.0.1:1]\nhealth:\n  intervall: 2s\n")
    finished = await command("run", cwd=tmp_path)
    assert finished.status == 2
    assert finished.err == "lb.yaml:3: health.intervall: unknown key; did you mean interval?\n"


async def test_a_text_log_has_one_line_for_each_event_whatever_a_name_holds(rig):
    (app,) = await rig.apps("A")
    name = 'web "1" level=error'
    balancer = rig.prepare([app.entry(name=name)], log={"format": "text", "access": True})
    balancer.launch()
    await until(lambda: " ready " in balancer.log_text())
    await fetch(f"{balancer.url}/a%0Ab?token=hunter2")
    await until(lambda: " request " in balancer.log_text())
    assert await balancer.stop() == 0

    lines = balancer.log_text().splitlines()
    assert all(re.match(r"\d{4}-\d\d-\d\dT[\d:.]+Z (INFO|WARNING) ", line) for line in lines)
    assert any('backend is up pool=default backend="web \\"1\\" level=error"' in x for x in lines)
    assert "path=/a%0Ab status=" in balancer.log_text()
    assert "hunter2" not in balancer.log_text()


async def test_too_few_descriptors_are_a_warning_that_gives_the_mend(rig):
    balancer = rig.prepare(await rig.apps("A"), limits={"connections": 1000})
    await balancer.start((tool("prlimit"), "--nofile=512"))
    await balancer.until_logged(
        "raise the hard limit", descriptors=512, connections_per_worker=1000
    )

"""The balancer's own troubles: it serves on if it can, and says so if it cannot."""

import asyncio
import os
import resource
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from stickylb import Ring
from stickylb.admin.connections import MOST_CONNECTIONS
from tests.harness import releases
from tests.harness.balancers import QUICK_HEALTH, all_hold, command
from tests.harness.clients import addresses, fetch, placement
from tests.harness.load import Load
from tests.harness.ports import free_port
from tests.harness.tools import tool, unavailable
from tests.harness.waiting import until

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit and /proc")
HOLD = {"hold": "10m"}


async def add_c_behind_holds(balancer, c, count):
    """Clients with holds, of whom some would move to C without them."""
    homes = await placement(balancer.url, addresses(count))
    await all_hold([balancer], count)
    await balancer.change("PUT", "C", {"address": c.address})
    await balancer.until_backend("C", usable=True)
    assert homes != {client: Ring(list("ABC")).owner(client) for client in homes}
    return homes


@contextmanager
def limited(pid, what, soft):
    before = resource.prlimit(pid, what)
    resource.prlimit(pid, what, (soft, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, what, before)


async def test_a_second_process_on_the_same_state_moves_nobody(rig):
    a, b, c = await rig.apps("ABC")
    first = await rig.balancer([a, b], sticky=HOLD, timeouts={"shutdown": "10m"})
    homes = await add_c_behind_holds(first, c, 60)
    slow = asyncio.create_task(fetch(f"{first.url}/wait", next(iter(homes))))
    await until(lambda: a.waiting + b.waiting)
    first.process.terminate()
    await first.until_logged("waiting for requests")

    same = {key: first.config[key] for key in ("listen", "state_dir", "sticky")}
    second = await rig.balancer([a, b], **same)
    await second.until_logged("use `stickylb restart`", level="warning")
    assert (await second.backends())["C"]["usable"]
    assert await placement(first.url, list(homes)) == homes

    a.release.set()
    b.release.set()
    assert ((await slow).status, await first.exited()) == (200, 0)
    await second.change("PATCH", "A", {"weight": 2})
    assert await second.stop() == 0
    await second.start()
    assert await placement(first.url, list(homes)) == homes


@linux
async def test_a_weight_that_changes_with_one_descriptor_to_spare_is_applied_later(rig):
    a, b = await rig.apps("AB")
    balancer, peer = await rig.cluster(2, [a, b], health={"interval": "1h"})
    clients, pid = addresses(40), balancer.process.pid
    before = await placement(balancer.url, clients)
    taken = set(map(int, os.listdir(f"/proc/{pid}/fd")))
    spare = min(set(range(len(taken) + 1)) - taken)

    with limited(pid, resource.RLIMIT_NOFILE, spare + 1):
        assert (await peer.change("PATCH", "A", {"weight": 5}))["silent"] == ["lb-1"]
        await balancer.until_logged("the publisher task failed")
        assert await placement(balancer.url, clients) == before

    async def is_applied():
        return await placement(balancer.url, clients) != before

    await until(is_applied)
    await balancer.until_logged("the publisher task failed", reason="too many open files")
    assert await balancer.metric("shortages_total", resource="descriptors") > 0


@linux
async def test_a_table_that_does_not_fit_in_memory_is_made_once_it_does(rig):
    balancer = await rig.balancer(await rig.apps("AB"))
    clients, pid = addresses(10), balancer.process.pid
    before = await placement(balancer.url, clients)
    size = int(Path(f"/proc/{pid}/status").read_text().split("VmSize:")[1].split()[0]) << 10
    balancer.write(sticky=HOLD | {"capacity": 50_000_000})

    with limited(pid, resource.RLIMIT_AS, size + (400 << 20)):
        finished = await command("reload", "--admin", balancer.admin)
        assert finished.status == 1
        assert "no snapshot can be made: cannot allocate memory" in " ".join(finished.err.split())
        assert await placement(balancer.url, clients) == before
        assert await balancer.readyz() == (200, "ready")
        assert await balancer.metric("shortages_total", resource="memory") > 0

    async def holds():
        await placement(balancer.url, clients)
        return (await balancer.status())["pools"]["default"]["sessions"] == 10

    await until(holds)


@pytest.mark.parametrize("harm", ["contract", "half installed"])
async def test_a_worker_that_dies_after_an_upgrade_on_disk_leaves_it_unready_until_a_restart(
    rig, installed, harm
):
    balancer = rig.prepare(await rig.apps("A"))
    balancer.release, balancer.may_log_tracebacks = installed, True
    await balancer.start()
    source = installed / "stickylb/ipc/messages.py"
    sound = source.read_text()
    releases.edit(source, "CONTRACT = 1", "CONTRACT = 20" if harm == "contract" else "import no")
    os.kill(balancer.workers()[0], signal.SIGKILL)

    reason = await balancer.until_readyz(503, "`stickylb restart`")
    assert reason.startswith("no worker is serving: ")
    assert await balancer.metric("ready") == 0
    await balancer.until_logged("cannot serve requests")

    waiting = asyncio.create_task(fetch(balancer.url))
    source.write_text(sound)
    await balancer.restart()
    assert (await waiting).status == 200
    assert await balancer.readyz() == (200, "ready")


async def test_it_is_unready_while_its_only_worker_is_frozen(rig):
    balancer = await rig.balancer(await rig.apps("A"))
    (worker,) = balancer.workers()
    os.kill(worker, signal.SIGSTOP)
    await balancer.until_readyz(503, f"worker {worker} has stopped running")
    os.kill(worker, signal.SIGCONT)
    await balancer.until_readyz(200)


async def test_another_worker_takes_the_new_connections_of_one_that_is_frozen(rig):
    balancer = await rig.balancer(await rig.apps("A"), workers=2)
    os.kill(balancer.workers()[0], signal.SIGSTOP)
    assert set((await placement(balancer.url, addresses(40))).values()) == {"A"}
    assert await balancer.readyz() == (200, "ready")
    assert await balancer.metric("worker_deaths_total") == 0


async def test_users_stay_while_control_alone_is_frozen(rig):
    a, b, c = await rig.apps("ABC")
    balancer = await rig.balancer([a, b], sticky={"hold": "3s"}, health=QUICK_HEALTH)
    async with Load([balancer.url], addresses(30), pause=0.2) as load:
        await all_hold([balancer], 30)
        await balancer.change("PUT", "C", {"address": c.address})
        await balancer.until_backend("C", usable=True)
        balancer.process.send_signal(signal.SIGSTOP)
        await load.rounds(30)  # which takes twice as long as a hold lasts
        balancer.process.send_signal(signal.SIGCONT)
        await load.rounds(10)
    assert "C" in {Ring(list("ABC")).owner(client) for client in load.answers}
    assert (load.failures, load.moved()) == ([], {})
    await all_hold([balancer], 0)


async def test_idle_connections_to_the_admin_port_keep_no_probe_out(rig):
    balancer = await rig.balancer(await rig.apps("A"))
    with ExitStack() as stack:
        for _ in range(MOST_CONNECTIONS + 50):
            stack.enter_context(socket.create_connection(("127.0.0.1", balancer.admin_port)))
        assert (await fetch(f"{balancer.admin}/healthz")).status == 200
        assert await balancer.readyz() == (200, "ready")


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run([tool("mount"), "-t", "tmpfs", "-o", "size=64k", "none", disk]).returncode:
        unavailable("mounting a small disk needs root")
    yield disk
    subprocess.run([tool("umount"), "--lazy", disk], check=True)


async def test_a_stop_that_cannot_save_the_holds_is_exit_1(small_disk, rig):
    with pytest.raises(OSError, match="No space"):
        (small_disk / "ballast").write_bytes(bytes(1 << 20))
    balancer = await rig.balancer(await rig.apps("AB"), sticky=HOLD, state_dir=str(small_disk))
    await placement(balancer.url, addresses(10))
    assert await balancer.stop() == 1
    (line,) = await balancer.until_logged("state is not saved", level="error")
    assert "no space left on device" in line["reason"]


async def test_the_status_says_so_while_holds_are_not_saved(small_disk, rig):
    with pytest.raises(OSError, match="No space"):
        (small_disk / "ballast").write_bytes(bytes(1 << 20))
    balancer = await rig.balancer(await rig.apps("AB"), sticky=HOLD, state_dir=str(small_disk))
    await balancer.until_logged("holds are not saved")
    (failing,) = (await balancer.status())["failing"]
    assert failing["task"] == "saver"
    assert "no space left on device" in failing["reason"]

    async def is_saved():
        return not (await balancer.status())["failing"]

    (small_disk / "ballast").unlink()
    await until(is_saved)


async def test_a_down_verdict_does_not_wait_for_a_ring(rig, installed, tmp_path):
    gate, reached = releases.gate_rings(installed, tmp_path)
    a, b = await rig.apps("AB")
    balancer = rig.prepare([a, b], health=QUICK_HEALTH)
    balancer.release = installed
    await balancer.start()

    reached.unlink()
    gate.touch()
    balancer.write(backends=[a.entry(), b.entry(), {"address": f"127.0.0.1:{free_port()}"}])
    reloading = asyncio.create_task(balancer.api("POST", "/reload"))
    await until(reached.exists)
    b.healthy = False

    async def avoids_b():
        return set((await placement(balancer.url, addresses(20))).values()) == {"A"}

    await until(avoids_b)
    assert not balancer.logged("backend added")
    gate.unlink()
    await reloading
    await balancer.until_logged("backend added")

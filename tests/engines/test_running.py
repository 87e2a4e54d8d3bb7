"""A balancer on the native engine: how it shows, and changing engines and installs under it."""

import os
import shutil
import signal
import ssl
from pathlib import Path

import pytest

from stickylb import __version__
from tests.harness import native
from tests.harness.balancers import QUICK_HEALTH, command
from tests.harness.clients import addresses, echoed_by, fetch, websocket
from tests.harness.load import Load
from tests.harness.ports import free_port
from tests.harness.waiting import until

ANOTHER = "echo stickylb-native 0.0.1"


def runs_native(pid):
    return os.path.samefile(f"/proc/{pid}/exe", native.program())


async def on_auto(rig, backends, **config):
    balancer = rig.prepare(backends, engine="auto", **config)
    balancer.install_native()
    return await balancer.start()


async def secure(rig, files):
    """A balancer with `engine: auto` that serves this pair, and how to ask it."""
    port = free_port()
    listen = {"address": f"127.0.0.1:{port}", "tls": files}
    balancer = await on_auto(rig, await rig.apps("A"), listen=listen)
    trusting = ssl.create_default_context(cafile=files["cert"])

    async def serves():
        url = f"https://127.0.0.1:{port}"
        return (await fetch(url, ssl=trusting, server_hostname="localhost")).backend == "A"

    return balancer, serves


async def test_auto_takes_it_and_the_log_the_status_and_the_metrics_name_it(rig):
    balancer = await on_auto(rig, await rig.apps("A"))
    assert (await fetch(balancer.url)).backend == "A"
    assert list(map(runs_native, balancer.workers())) == [True]
    await balancer.until_logged("starting", engine="native")
    assert (await balancer.status())["engine"] == "native"
    assert await balancer.metric("build_info", engine="native") == 1
    shown = (await command("status", "--admin", balancer.admin)).out
    assert f"stickylb {__version__}, native engine" in shown


@pytest.mark.parametrize(("was", "now"), [("aiohttp", "native"), ("native", "aiohttp")])
async def test_a_restart_changes_engines_and_drops_nothing(rig, was, now):
    config = {"sticky": {"hold": "10m"}, "health": QUICK_HEALTH, "workers": 2}
    balancer = await rig.balancer(await rig.apps("AB"), engine=was, **config)
    async with (
        websocket(f"{balancer.url}/ws") as tunnel,
        Load([balancer.url], addresses(10), ("GET", "POST")) as load,
    ):
        name = await echoed_by(tunnel)
        assert (await balancer.reload(engine=now))["needs_restart"] == ["engine"]
        assert (await balancer.status())["engine"] == was
        finished = await command("restart", "--admin", balancer.admin)
        assert finished.out == f"restarted: stickylb {__version__}, {now} engine\n"
        await load.rounds()
        assert await echoed_by(tunnel) == name
        status = await balancer.status()
        assert (status["engine"], status["needs_restart"]) == (now, [])
        assert {each["engine"] for each in status["former_workers"]} == {was}
        # Only a snapshot can tell the former worker to close its tunnel.
        assert not load.moved()
        await command("backend", "drain", name, "--force", "--admin", balancer.admin)
        await tunnel.receive()
        assert tunnel.closed
    assert not load.failures
    await balancer.until_no_former_workers()
    assert list(map(runs_native, balancer.workers())) == [now == "native"] * 2
    await balancer.until_logged("restarted", engine=now)
    assert not balancer.logged("", level="error")


async def test_a_reload_notices_that_it_has_been_installed(rig):
    balancer = await rig.balancer(await rig.apps("A"), engine="auto")
    assert (await balancer.reload())["needs_restart"] == []
    balancer.install_native()
    assert (await balancer.reload())["needs_restart"] == ["engine"]
    assert (await balancer.restart())["engine"] == "native"


@pytest.mark.parametrize("change", ["upgraded", "removed"])
async def test_a_worker_is_replaced_by_the_same_code_whatever_is_on_disk(
    rig, script, tmp_path, change
):
    balancer = rig.prepare(await rig.apps("A"), engine="native")
    balancer.install_native(copy := Path(shutil.copy(native.program(), tmp_path)))
    await balancer.start()
    copy.unlink()
    if change == "upgraded":
        balancer.install_native(script(ANOTHER))
    (worker,) = balancer.workers()
    os.kill(worker, signal.SIGKILL)
    await balancer.until_logged("the native engine has changed on disk", level="warning")
    assert (await fetch(balancer.url)).backend == "A"
    assert (await balancer.reload())["needs_restart"] == []
    assert await balancer.metric("worker_deaths_total") == 1


async def test_half_an_upgrade_does_not_restart_auto_onto_aiohttp(rig, script):
    balancer = await on_auto(rig, await rig.apps("A"))
    workers = balancer.workers()
    balancer.install_native(script(ANOTHER))
    finished = await command("restart", "--admin", balancer.admin)
    said = " ".join(finished.err.split())
    assert (finished.status, "stickylb-native is release 0.0.1" in said) == (1, True)
    assert "pip install --force-reinstall" in said
    assert balancer.workers() == workers
    assert (await balancer.restart(engine="aiohttp"))["engine"] == "aiohttp"


@pytest.mark.parametrize(
    "kind", ["rsa:2048", "ec/P-256", "ec/P-384", "ec/P-521", "ed25519", "rsa-pss"]
)
async def test_auto_serves_every_kind_of_key_and_natively_if_it_can(rig, pair, kind):
    balancer, serves = await secure(rig, pair(kind))
    assert await serves()
    assert (await balancer.status())["engine"] == ("aiohttp" if kind == "rsa-pss" else "native")


async def test_a_key_that_it_lacks_comes_in_by_a_restart_and_no_other_way(rig, pair):
    balancer, serves = await secure(rig, pair("ec/P-256"))
    pair("rsa-pss")
    (refusal,) = await until(
        lambda: [
            each for each in balancer.logged("the old ones serve") if "RSA-PSS" in each["reason"]
        ]
    )
    assert "the native engine takes only" in refusal["reason"]
    for engine in "aiohttp", "auto":
        balancer.write(engine=engine)
        finished = await command("reload", "--admin", balancer.admin)
        assert "use another key, or run `stickylb restart`" in " ".join(finished.err.split())
    assert await serves()
    assert (await balancer.restart())["engine"] == "aiohttp"

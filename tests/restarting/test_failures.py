"""A restart that cannot succeed changes nothing, and says why."""

import asyncio
import os
import resource
import shutil
import signal
import socket
import sys

import pytest

from tests.harness import releases
from tests.harness.balancers import agreed, command
from tests.harness.clients import addresses, echoed_by, fetch, websocket
from tests.harness.load import Load
from tests.harness.ports import free_port
from tests.harness.waiting import until


@pytest.fixture
async def balancer(rig, installed):
    balancer = rig.prepare(await rig.apps("AB"))
    balancer.release = installed
    return await balancer.start()


async def refused(balancer):
    """How the command fails, under load and with the same workers afterwards."""
    workers = balancer.workers()
    async with (
        websocket(f"{balancer.url}/ws") as tunnel,
        Load([balancer.url], addresses(5)) as load,
    ):
        finished = await command("restart", "--admin", balancer.admin)
        await load.rounds()
        assert await echoed_by(tunnel)
    assert (load.failures, balancer.workers()) == ([], workers)
    assert await balancer.readyz() == (200, "ready")
    assert await balancer.metric("restarts_total", result="failure") == 1
    return finished.status, " ".join(finished.err.split())


def prepend(file, code):
    file.write_text(f"{code}\n{file.read_text()}")


async def test_a_bad_file(balancer):
    balancer.file.write_text("backends: [127.0.0.1:1]\nworkres: 2\n")
    status, said = await refused(balancer)
    assert status == 2
    assert "lb.yaml:2: workres: unknown key; did you mean workers?" in said
    assert "The last restart failed" in (await command("status", "--admin", balancer.admin)).out
    await balancer.restart()
    assert (await balancer.status())["restart"] == {"state": "succeeded", "reason": None}


async def test_a_port_that_is_taken(balancer):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        balancer.write(listen=[balancer.config["listen"], address])
        status, said = await refused(balancer)
    assert status == 1
    assert f"cannot listen on {address}: address already in use" in said


async def test_a_port_that_the_balancer_has_for_another_purpose(balancer):
    admin = balancer.config["admin"]
    balancer.write(
        listen=[balancer.config["listen"], admin["listen"]],
        admin=admin | {"listen": f"127.0.0.1:{free_port()}"},
    )
    status, said = await refused(balancer)
    assert status == 1
    assert "is still this balancer's `admin.listen`; move that first" in said


async def test_a_state_directory_that_cannot_be_made(balancer):
    balancer.write(state_dir=str(balancer.file / "state"))
    status, said = await refused(balancer)
    assert status == 1
    assert "not a directory; change `state_dir`" in said


async def test_a_node_name_that_a_peer_has(rig):
    one, two = cluster = rig.prepare_cluster(2, await rig.apps("A"))
    await asyncio.gather(*(each.start() for each in cluster))
    await agreed(cluster)
    one.write(cluster=one.config["cluster"] | {"node": two.config["cluster"]["node"]})
    status, said = await refused(one)
    assert status == 1
    assert "already has the node name" in said


async def test_a_syntax_error_is_given_with_its_place(balancer, installed):
    prepend(installed / "stickylb/control/saver.py", "def (")
    status, said = await refused(balancer)
    assert status == 1
    assert "SyntaxError" in said
    assert "control/saver.py:1)" in said


async def test_an_install_that_changes_after_its_trial(balancer, installed):
    source = installed / "stickylb/control/saver.py"
    removing = f"import atexit, os\natexit.register(os.remove, {str(source)!r})"
    prepend(installed / "stickylb/runtime/trial.py", removing)
    status, said = await refused(balancer)
    assert status == 1
    assert "saver.py has changed since its trial" in said


@pytest.mark.parametrize("module", ["cli/main", "control/saver", "admin/metrics", "proxy/server"])
async def test_an_install_that_lacks_a_dependency(balancer, installed, module):
    prepend(installed / f"stickylb/{module}.py", "import a_new_dependency")
    status, said = await refused(balancer)
    assert status == 1
    assert "No module named 'a_new_dependency'" in said


async def test_an_install_that_is_gone(balancer, installed):
    shutil.rmtree(installed / "bin")
    status, said = await refused(balancer)
    assert status == 1
    assert "bin/stickylb: no such file or directory" in said


async def test_a_release_that_cannot_take_over(balancer, installed):
    releases.edit(installed / "stickylb/control/handover.py", "VERSION = 1", "VERSION = 1000")
    status, said = await refused(balancer)
    assert status == 1
    assert "cannot take over from this one; stop this balancer" in said


async def test_a_return_to_the_first_release(balancer, installed, first_release):
    shutil.rmtree(installed)
    shutil.copytree(first_release, installed)
    status, said = await refused(balancer)
    assert status == 1
    assert "the installed release cannot restart in place" in said


async def test_the_command_says_that_a_balancer_of_the_first_release_cannot(rig, first_release):
    balancer = rig.prepare(await rig.apps("A"))
    balancer.release = first_release
    await balancer.start()
    finished = await command("restart", "--admin", balancer.admin)
    assert finished.status == 1
    assert "cannot restart in place" in finished.err


async def test_if_the_new_workers_cannot_serve_the_former_ones_go_on(balancer, installed):
    source = installed / "stickylb/runtime/worker.py"
    sound, applying = source.read_text(), "self._channel.send(Applied("
    releases.edit(source, applying, f"raise SystemExit(__import__('os')._exit(7)); {applying}")
    releases.edit(installed / "stickylb/control/restarting.py", "WITHIN = 30.0", "WITHIN = 1.0")
    async with Load([balancer.url], addresses(5)) as load:
        message = (await balancer.restart(expect=500))["message"]
        assert message.startswith("the new workers do not serve, so the former ones go on")
        assert (await fetch(balancer.url)).status == 200
        assert await balancer.readyz() == (200, "ready")

        source.write_text(sound)
        await balancer.until_logged("a former worker has finished")
        await load.rounds()
    assert load.failures == []


@pytest.fixture
def gate(installed, tmp_path):
    """While this file exists, the new code's trial does not end."""
    gate = tmp_path / "gate"
    gate.touch()
    waiting = f"import os, time\nwhile os.path.exists({str(gate)!r}): time.sleep(0.01)"
    prepend(installed / "stickylb/runtime/trial.py", waiting)
    return gate


async def test_one_restart_at_a_time_and_signals_wait_their_turn(balancer, gate):
    first = asyncio.create_task(balancer.restart())
    await balancer.until_logged("restarting")
    assert (await balancer.restart(expect=409))["message"].endswith("a restart is under way")
    for number in signal.SIGHUP, signal.SIGUSR2, signal.SIGUSR2, signal.SIGUSR2:
        balancer.signal_all(number)
    gate.unlink()
    await first
    await until(lambda: len(balancer.logged("restarted")) == 2 and balancer.logged("reloaded"))
    assert (await balancer.status())["restart"]["state"] == "succeeded"
    assert len(balancer.logged("restarting")) == 2
    assert await balancer.metric("worker_deaths_total") == 0


async def test_a_stop_ends_a_restart_that_is_in_its_trial(balancer, gate):
    restarting = asyncio.create_task(command("restart", "--admin", balancer.admin))
    await balancer.until_logged("restarting")
    assert await balancer.stop() == 0
    assert (await restarting).status != 0
    assert not balancer.logged("restarted")


async def test_a_stop_that_comes_while_the_new_code_loads_is_an_orderly_one(
    balancer, installed, tmp_path
):
    marker = tmp_path / "loading"
    code = (
        "import os, time\n"
        "if 'STICKYLB_HANDOVER' in os.environ:\n"
        f"    open({str(marker)!r}, 'w').close()\n"
        f"    while os.path.exists({str(marker)!r}): time.sleep(0.01)"
    )
    prepend(installed / "stickylb/runtime/control.py", code)
    restarting = asyncio.create_task(command("restart", "--admin", balancer.admin))
    await until(marker.exists)
    assert (await fetch(balancer.url)).status == 200
    balancer.process.terminate()
    marker.unlink()
    assert await balancer.exited() == 0
    await balancer.until_logged("stopped")
    assert "the balancer is stopping" in (await restarting).err


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
async def test_a_table_that_does_not_fit_in_memory(balancer):
    resource.prlimit(balancer.process.pid, resource.RLIMIT_AS, (1800 << 20,) * 2)
    balancer.write(sticky={"hold": "10m", "capacity": 50_000_000})
    status, said = await refused(balancer)
    assert status == 2
    assert "sticky.capacity of pool default: cannot allocate memory" in said


async def test_a_hung_worker_does_not_hold_up_the_restart_that_replaces_it(balancer):
    (hung,) = balancer.workers()
    os.kill(hung, signal.SIGSTOP)
    await balancer.restart()
    assert (await fetch(balancer.url)).status == 200
    assert [each["pid"] for each in (await balancer.status())["former_workers"]] == [hung]
    os.kill(hung, signal.SIGKILL)


async def test_a_new_member_that_can_make_no_snapshot_still_answers(rig, installed):
    (balancer,) = rig.prepare_cluster(1, await rig.apps("A"))
    balancer.release, balancer.may_log_tracebacks = installed, True
    await balancer.start()
    source = installed / "stickylb/control/publisher.py"
    sound = source.read_text()
    releases.edit(source, "self.prepare()", "raise RuntimeError('broken')")
    releases.edit(installed / "stickylb/control/restarting.py", "WITHIN = 30.0", "WITHIN = 1.0")
    balancer.write(cluster=balancer.config["cluster"] | {"node": "another"})
    assert "publisher: " in (await balancer.restart(expect=500))["message"]
    assert (await fetch(balancer.url)).status == 200

    source.write_text(sound)
    releases.edit(installed / "stickylb/control/restarting.py", "WITHIN = 1.0", "WITHIN = 30.0")
    await balancer.restart()


async def test_a_reload_during_a_stop_opens_no_port_again(rig):
    balancer = await rig.balancer(await rig.apps("A"), timeouts={"shutdown": "10m"})
    async with websocket(f"{balancer.url}/ws"):
        balancer.process.terminate()
        await balancer.until_logged("waiting for requests")
        finished = await command("reload", "--admin", balancer.admin)
        assert (finished.status, "the balancer is stopping" in finished.err) == (1, True)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", balancer.port))
    assert await balancer.exited() == 0

"""examples/several-apps: Gradio and Flask, each under a prefix of one HTTPS address."""

import asyncio
import re
import subprocess
import sys
from collections import defaultdict
from contextlib import contextmanager, suppress

import aiohttp
import pytest
from ruamel.yaml import YAML

from tests.harness.balancers import ENVIRONMENT, ROOT
from tests.harness.clients import addresses, fetch
from tests.harness.engines import each_engine
from tests.harness.ports import free_port
from tests.harness.tools import tool
from tests.harness.waiting import until

# Gradio and Chromium are slow to start on a busy machine.
pytestmark = [each_engine, pytest.mark.timeout(480)]

EXAMPLE = ROOT / "examples" / "several-apps"
BALANCER, LAB, SHOP = 8443, 7860, 5000  # the example's ports, for which free ones stand in
OFFLINE = {
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
}


@contextmanager
def running(directory, script, *arguments, **options):
    command = [sys.executable, EXAMPLE / script, *map(str, arguments)]
    environment = ENVIRONMENT | OFFLINE | {"GRADIO_TEMP_DIR": str(directory / "gradio")}
    with subprocess.Popen(command, cwd=directory, env=environment, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
async def ports(tmp_path):
    """By the port that each stands in for. Both apps answer on theirs."""
    tool("chromium")
    addresses(1)  # which skips the test where loopback has one address
    ports = defaultdict(free_port)

    async def both_answer():
        assert (lab.poll(), shop.poll()) == (None, None)
        with suppress(aiohttp.ClientConnectionError):
            urls = [f"http://127.0.0.1:{ports[app]}/" for app in (LAB, SHOP)]
            return {(await fetch(url)).status for url in urls} == {200}

    with (
        running(tmp_path, "lab.py", ports[LAB]) as lab,
        running(tmp_path, "shop.py", ports[SHOP]) as shop,
    ):
        await until(both_answer, within=120, every=0.1)
        yield ports


async def test_both_apps_work_in_a_browser_each_with_its_own_settings(ports, rig, authority):
    text = (EXAMPLE / "lb.yaml").read_text()
    text = re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda port: str(ports[int(port[0])]), text)
    config, certificate = YAML(typ="safe").load(text), authority.issue("127.0.0.1")
    config["listen"]["tls"] = {"cert": certificate.cert, "key": certificate.key}
    config["error_page"] = str(EXAMPLE / config["error_page"])
    balancer = await rig.balancer(**config)
    for pool, app in ("lab", LAB), ("shop", SHOP):
        await balancer.until_backend(f"127.0.0.1:{ports[app]}", pool, usable=True)

    arguments = (
        *("--address", f"127.0.0.1:{ports[BALANCER]}"),
        *("--cert", authority.file),
        *("--log", balancer.directory / "log"),
    )
    with running(rig.directory, "check.py", *arguments, stdout=subprocess.PIPE, text=True) as check:
        out, _ = await asyncio.to_thread(check.communicate, timeout=300)

    assert (check.returncode, out.splitlines()[-1:]) == (0, ["both apps work"]), out
    assert await balancer.stop() == 0  # so that the log is whole
    requests = [line for line in balancer.logged("request") if "status" in line]
    assert len({line["request_id"] for line in requests}) == len(requests)
    assert [line["path"] for line in requests if line["status"] >= 500] == ["/shop/report"]
    # It was the lab's own timeout that let its slow request pass, as the shop's would not have.
    silences = [line.get("first_byte_seconds", 0) for line in requests if line["pool"] == "lab"]
    assert max(silences) > 5
    refused = {(line["client"], line["guard"]) for line in requests if line["status"] == 403}
    assert refused == {("127.0.0.1", "/shop/admin"), ("127.0.20.7", "/shop/admin")}

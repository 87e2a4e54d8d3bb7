"""The example files load, and what they count on stickylb to do, it does."""

import re
import signal
import socket
import subprocess
import sys
from asyncio import get_running_loop, wait_for

import pytest
from ruamel.yaml import YAML

from stickylb import Ring
from stickylb.config.loading import load
from tests.harness.balancers import ROOT
from tests.harness.clients import addresses, fetch
from tests.harness.ports import free_port

EXAMPLES = ROOT / "examples"
SECRET = "s" * 32
VARIABLES = {
    "STICKYLB_SECRET": SECRET,
    "STICKYLB_TOKEN": "token",
    "STICKYLB_BACKENDS": "app-1:9000,app-2:9000",
}


def yaml(text):
    return list(YAML(typ="safe").load_all(text))


def stopping_time(settings):
    return settings.timeouts.shutdown_delay + settings.timeouts.shutdown


@pytest.mark.parametrize("path", sorted(EXAMPLES.rglob("lb.yaml")), ids=lambda p: p.parent.name)
def test_each_configuration_loads(path):
    pool = load(path, VARIABLES).pools["default"]
    assert pool.backends or pool.discoveries


def test_compose_gives_its_balancers_the_names_ports_and_time_that_their_file_needs():
    services = yaml((EXAMPLES / "compose/compose.yaml").read_text())[0]["services"]
    app = services.pop("app")
    assert len(services) == 2

    for name, service in services.items():
        settings = load(EXAMPLES / "compose/lb.yaml", dict.fromkeys(service["environment"], SECRET))
        port = app["command"][-1].rpartition(":")[2]
        assert [each.dns for each in settings.pools["default"].discoveries] == [f"app:{port}"]
        assert f"{name}:7946" in settings.cluster.peers
        published = [int(each.rpartition(":")[2]) for each in service["ports"]]
        assert published == [settings.listeners[0].port, settings.admin.listen.port]
        assert int(service["stop_grace_period"].removesuffix("s")) > stopping_time(settings)


@pytest.mark.parametrize("pod_ip", ["10.1.2.3", "fd00::1:2"])
def test_the_manifests_fit_the_file_in_their_config_map(tmp_path, pod_ip):
    documents = yaml((EXAMPLES / "kubernetes/stickylb.yaml").read_text())
    objects = {(each["kind"], each["metadata"]["name"]): each for each in documents}
    pod = objects["Deployment", "stickylb"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    variables = {e["name"]: pod_ip if e["name"] == "POD_IP" else SECRET for e in container["env"]}
    (tmp_path / "lb.yaml").write_text(objects["ConfigMap", "stickylb"]["data"]["lb.yaml"])

    settings = load(tmp_path / "lb.yaml", variables)

    (peer,), (discovery,) = settings.cluster.peers, settings.pools["default"].discoveries
    peers, app = (objects["Service", n.partition(":")[0]]["spec"] for n in (peer, discovery.dns))
    assert peers["clusterIP"] == app["clusterIP"] == "None"
    assert peers["publishNotReadyAddresses"]
    assert {each["name"]: each["containerPort"] for each in container["ports"]} == {
        "http": settings.listeners[0].port,
        "admin": settings.admin.listen.port,
        "gossip-udp": settings.cluster.listen.port,
        "gossip-tcp": settings.cluster.listen.port,
    }
    assert pod["terminationGracePeriodSeconds"] > stopping_time(settings)


async def test_systemd_hears_of_readiness_reloads_and_the_stop(rig, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("systemd") / "notify")
    app = await rig.app("A")
    balancer = rig.prepare([app])

    async def heard():
        return (await wait_for(get_running_loop().sock_recv(systemd, 4096), 60)).decode()

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(path)
        systemd.setblocking(False)
        balancer.launch(NOTIFY_SOCKET=path)
        assert await heard() == "READY=1"
        assert (await fetch(f"{balancer.admin}/readyz")).status == 200

        for result, backends in ("success", [app.entry(weight=2)]), ("failure", []):
            balancer.write(backends=backends)
            balancer.process.send_signal(signal.SIGHUP)
            assert re.fullmatch(r"RELOADING=1\nMONOTONIC_USEC=\d+", await heard())
            assert await heard() == "READY=1"
            assert await balancer.metric("reloads_total", result=result) == 1

        assert await balancer.stop() == 0
        assert await heard() == "STOPPING=1"


async def test_the_top_level_file_works_with_the_example_app(rig):
    ports = {f"web-{i}": free_port() for i in (1, 2, 3)}
    text = (ROOT / "lb.yaml").read_text()
    for old, new in zip((9001, 9002, 9003), ports.values(), strict=True):
        text = text.replace(f":{old}", f":{new}")
    (config,) = yaml(text)
    assert config.pop("listen") == "127.0.0.1:8080"
    arguments = [f"{name}={port}" for name, port in ports.items()]

    with subprocess.Popen(
        [sys.executable, EXAMPLES / "app.py", *arguments], stdout=subprocess.PIPE
    ) as app:
        try:
            assert all(b" is on " in app.stdout.readline() for _ in ports)
            balancer = await rig.balancer(**config)
            for name in ports:
                await balancer.until_backend(name, usable=True)
            for visit in 1, 2:
                for client in addresses(10):
                    answer = f"{Ring(list(ports)).owner(client)}: visit {visit} from {client}\n"
                    assert (await fetch(balancer.url, client)).body.decode() == answer
        finally:
            app.kill()

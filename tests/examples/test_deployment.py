"""The example files load, and what they count on stickylb to do, it does."""

import re
import shutil
import signal
import socket
import subprocess
import sys
from asyncio import get_running_loop, wait_for

import pytest
from ruamel.yaml import YAML

from stickylb import Ring, __version__
from stickylb.config.loading import load
from tests.harness.balancers import ROOT, agreed
from tests.harness.clients import addresses, fetch
from tests.harness.dns import dns
from tests.harness.namespaces import network
from tests.harness.ports import free_port
from tests.harness.waiting import until

__all__ = ["dns", "network"]

EXAMPLES = ROOT / "examples"
SECRET = "s" * 32
VARIABLES = {
    "STICKYLB_SECRET": SECRET,
    "STICKYLB_TOKEN": "token",
    "STICKYLB_BACKENDS": "app-1.:9000,app-2.:9000",
}
SERVING = f"READY=1\nSTATUS=serving, version {__version__}"
RELOADING = r"RELOADING=1\nMONOTONIC_USEC=\d+\nSTATUS="
CLUSTER_DOMAIN = "shop.svc.cluster.local"
DNS_CACHE = 30  # seconds, as kubeadm configures CoreDNS


def yaml(text):
    return list(YAML(typ="safe").load_all(text))


def manifests():
    files = (EXAMPLES / "kubernetes").glob("*.yaml")
    documents = [each for file in files for each in yaml(file.read_text())]
    return {(each["kind"], each["metadata"]["name"]): each for each in documents}


def pod_of(deployment):
    """Its labels, its specification and its one container."""
    template = manifests()["Deployment", deployment]["spec"]["template"]
    (container,) = template["spec"]["containers"]
    return template["metadata"]["labels"], template["spec"], container


def pod_variables(pod_ip):
    """What the kubelet would give a balancer in the namespace `shop`."""
    fields = {"status.podIP": pod_ip, "metadata.namespace": "shop"}
    sources = {each["name"]: each["valueFrom"] for each in pod_of("stickylb")[2]["env"]}
    return {
        name: fields[source["fieldRef"]["fieldPath"]] if "fieldRef" in source else SECRET
        for name, source in sources.items()
    }


def config_map():
    return manifests()["ConfigMap", "stickylb"]["data"]["lb.yaml"]


def pod_settings(directory, pod_ip="10.1.2.3"):
    (directory / "lb.yaml").write_text(config_map())
    return load(directory / "lb.yaml", pod_variables(pod_ip))


def stopping_time(settings):
    return settings.timeouts.shutdown_delay + settings.timeouts.shutdown


@pytest.mark.parametrize("path", sorted(EXAMPLES.rglob("lb.yaml")), ids=lambda p: p.parent.name)
def test_each_configuration_loads(path, tmp_path, authority):
    copy = shutil.copytree(path.parent, tmp_path / "example")
    certificate = authority.issue("127.0.0.1")  # for those that ask the user to make one
    shutil.copy(certificate.cert, copy / "site.pem")
    shutil.copy(certificate.key, copy / "site.key")
    pools = load(copy / "lb.yaml", VARIABLES).pools
    assert pools
    assert all(pool.entries for pool in pools.values())


def test_compose_gives_its_balancers_the_names_ports_and_time_that_their_file_needs():
    services = yaml((EXAMPLES / "compose/compose.yaml").read_text())[0]["services"]
    app = services.pop("app")
    assert len(services) == 2

    for name, service in services.items():
        settings = load(EXAMPLES / "compose/lb.yaml", dict.fromkeys(service["environment"], SECRET))
        port = app["command"][-1].rpartition(":")[2]
        assert [each.dns for each in settings.pools["default"].discoveries] == [f"app.:{port}"]
        assert f"{name}.:7946" in settings.cluster.peers
        published = [int(each.rpartition(":")[2]) for each in service["ports"]]
        assert published == [settings.listeners[0].port, settings.admin.listen.port]
        assert int(service["stop_grace_period"].removesuffix("s")) > stopping_time(settings)


@pytest.mark.parametrize("pod_ip", ["10.1.2.3", "fd00::1:2"])
def test_the_manifests_fit_the_file_in_their_config_map(tmp_path, pod_ip):
    labels, pod, container = pod_of("stickylb")
    app_labels, _, app_container = pod_of("app")

    settings = pod_settings(tmp_path, pod_ip)

    (discovery,) = settings.pools["default"].discoveries
    app_port = app_container["ports"][0]["containerPort"]
    assert discovery.dns == f"app-pods.{CLUSTER_DOMAIN}.:{app_port}"
    assert list(settings.cluster.peers) == [f"stickylb-peers.{CLUSTER_DOMAIN}.:7946"]
    peers, app = (manifests()["Service", name]["spec"] for name in ("stickylb-peers", "app-pods"))
    assert (peers["selector"], app["selector"]) == (labels, app_labels)
    assert peers["clusterIP"] == app["clusterIP"] == "None"
    assert peers["publishNotReadyAddresses"]
    assert {each["name"]: each["containerPort"] for each in container["ports"]} == {
        "http": settings.listeners[0].port,
        "admin": settings.admin.listen.port,
        "gossip-udp": settings.cluster.listen.port,
        "gossip-tcp": settings.cluster.listen.port,
    }
    assert pod["terminationGracePeriodSeconds"] > stopping_time(settings)


def test_a_terminating_pod_of_the_app_serves_until_no_balancer_has_it_in_an_answer(tmp_path):
    (discovery,) = pod_settings(tmp_path).pools["default"].discoveries
    _, pod, container = pod_of("app")

    pre_stop = container["lifecycle"]["preStop"]["sleep"]["seconds"]

    assert pod["terminationGracePeriodSeconds"] > pre_stop > DNS_CACHE + discovery.refresh


async def test_balancers_that_start_before_the_app_meet_and_wait_for_it(dns, network, rig):
    async def probe(balancer, kind):
        path = pod_of("stickylb")[2][f"{kind}Probe"]["httpGet"]["path"]
        return (await fetch(balancer.admin + path)).status

    ips, balancers = ["10.1.2.1", "10.1.2.2"], []
    dns.search(f"{CLUSTER_DOMAIN} svc.cluster.local cluster.local", ndots=5)
    dns.names = {f"stickylb-peers.{CLUSTER_DOMAIN}": ips}
    for number, ip in enumerate(ips):
        network.add_address(ip)
        # These pods share one network and one host name, so each needs its own ports and name.
        (config,) = yaml(config_map())
        del config["listen"]
        config["admin"] = {"token": SECRET}
        config["cluster"] |= {"listen": f"{ip}:7946", "node": f"lb-{number}"}
        balancers.append(await dns.start(rig.prepare(**config), **pod_variables(ip)))

    await agreed(balancers)
    for balancer in balancers:
        statuses = [await probe(balancer, kind) for kind in ("startup", "liveness", "readiness")]
        assert statuses == [200, 200, 503]

    await rig.app("A", "127.0.9.1", 9000)
    dns.names[f"app-pods.{CLUSTER_DOMAIN}"] = ["127.0.9.1"]
    await until(lambda: all(each.logged("ready", level="info") for each in balancers))
    for balancer in balancers:
        assert await probe(balancer, "readiness") == 200
        assert (await fetch(balancer.url)).backend == "A"
    assert set(dns.asked) == set(dns.names), "a search domain was tried"


def test_the_dockerfile_needs_no_buildkit():
    text = (ROOT / "Dockerfile").read_text()

    assert not re.findall(r"--chmod|--link|--mount|<<", text)


def test_the_unit_leaves_its_workers_to_the_balancer_and_gives_it_time_to_stop():
    text = (EXAMPLES / "systemd/stickylb.service").read_text()
    unit = dict(re.findall(r"^(\w+)=(.*)", text, re.MULTILINE))

    assert (unit["OOMPolicy"], unit["KillMode"]) == ("continue", "mixed")
    assert int(unit["TimeoutStopSec"].removesuffix("s")) > stopping_time(load(ROOT / "lb.yaml"))


async def test_systemd_hears_of_readiness_reloads_a_restart_and_the_stop(rig, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("systemd") / "notify")
    app = await rig.app("A")
    balancer = rig.prepare([app])

    async def heard():
        return (await wait_for(get_running_loop().sock_recv(systemd, 4096), 60)).decode()

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(path)
        systemd.setblocking(False)
        balancer.launch(NOTIFY_SOCKET=path)
        assert await heard() == SERVING
        assert (await fetch(f"{balancer.admin}/readyz")).status == 200

        for result, backends in ("success", [app.entry(weight=2)]), ("failure", []):
            balancer.write(backends=backends)
            balancer.process.send_signal(signal.SIGHUP)
            assert re.fullmatch(RELOADING + "reloading", await heard())
            assert await heard() == SERVING
            assert await balancer.metric("reloads_total", result=result) == 1

        balancer.write(backends=[app.entry()])
        balancer.process.send_signal(signal.SIGUSR2)
        assert re.fullmatch(RELOADING + "restarting", await heard())
        assert await heard() == SERVING
        await balancer.until_logged("restarted")

        assert await balancer.stop() == 0
        assert await heard() == "STOPPING=1\nSTATUS=stopping"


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

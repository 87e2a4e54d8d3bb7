"""The metrics' page, the alerts and the Grafana dashboard, against what a balancer exports."""

import asyncio
import json
import re
import subprocess
from contextlib import asynccontextmanager, contextmanager, suppress

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from ruamel.yaml import YAML

from tests.harness.balancers import ROOT, agreed
from tests.harness.clients import addresses, fetch, placement
from tests.harness.ports import free_port
from tests.harness.tools import tool
from tests.harness.waiting import until

PROMETHEUS = ROOT / "examples/prometheus"
DOCUMENT = (ROOT / "docs/reference/metrics.md").read_text()
GRAFANA = json.loads((ROOT / "examples/grafana/dashboard.json").read_text())
RULES = YAML(typ="safe").load(PROMETHEUS / "alerts.yml")["groups"][0]["rules"]
GRAFANA_VARIABLES = {"$job": "stickylb", "$pool": ".*", "$__rate_interval": "1m"}


def promtool(*arguments, stdin=b""):
    done = subprocess.run(
        [tool("promtool"), *arguments], input=stdin, cwd=PROMETHEUS, capture_output=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def table(heading):
    """The cells of each row under a heading whose first cell is code, by that code."""
    section = DOCUMENT.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \|(.*)\|$", section, re.MULTILINE)
    return {name: [cell.strip() for cell in cells.split("|")] for name, cells in rows}


def queries():
    """Grafana's as they stand, and each selector in them and in the alerts."""
    panels = [target["expr"] for panel in GRAFANA["panels"] for target in panel.get("targets", [])]
    found = set(panels)
    for variable in GRAFANA["templating"]["list"]:
        if variable["type"] == "query":
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            found.add(f"group by ({label}) ({series}) unless vector(1)")  # those with the label
    for expression in *panels, *(rule["expr"] for rule in RULES):
        found.update(re.findall(r"\b(?:stickylb_\w+|up\b)(?:\{.*?\})?", expression))
    return {re.sub(r"\$\w+", lambda name: GRAFANA_VARIABLES[name[0]], each) for each in found}


@contextmanager
def prometheus(directory, balancers):
    """With the example's configuration, but for the targets and the pace: a minute is a second."""
    config = YAML(typ="safe").load(PROMETHEUS / "prometheus.yml")
    config["global"] = dict.fromkeys(config["global"], "500ms")
    for name in config["rule_files"]:
        rules = (PROMETHEUS / name).read_text().replace("for: 30s", "for: 500ms")
        (directory / name).write_text(re.sub(r"\b(\d+)m\b", r"\1s", rules))
    targets = [balancer.admin.removeprefix("http://") for balancer in balancers]
    config["scrape_configs"][0]["static_configs"][0]["targets"] = targets
    (directory / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    command = [
        tool("prometheus"),
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
    ]
    with subprocess.Popen(command, cwd=directory) as process:
        try:
            yield f"http://{address}"
        finally:
            process.kill()


async def answer(url, query):
    try:
        reply = await fetch(f"{url}/api/v1/query", params={"query": query})
    except aiohttp.ClientConnectionError:
        return []
    assert reply.status in (200, 503), (query, reply.body)  # 503 while it starts
    return json.loads(reply.body)["data"]["result"] if reply.status == 200 else []


async def has_data(url, query):
    return any(result["value"][1] != "NaN" for result in await answer(url, query))


@asynccontextmanager
async def traffic(requests):
    """Sends each `(url, client)` again and again."""

    async def repeat(url, client):
        while True:
            with suppress(aiohttp.ClientError):
                await fetch(url, client, "POST")
            await asyncio.sleep(0.1)

    tasks = [asyncio.create_task(repeat(*each)) for each in requests]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def troubled(rig):
    """Settings with a pool for each kind of trouble, and the `(path, client)`s that cause it."""
    crowded, slow, limited, failing = await rig.strained("CSLF")
    (busy,) = await rig.strained("B", threads=1)
    (erring,) = await rig.strained("E", slots=0)  # whose 503s are its own
    failing.fault = "reset"
    impatient = {"path": "/healthz", "interval": "200ms", "timeout": "400ms"}
    pools = {
        "crowded": {"backends": [crowded.entry(max_requests=1)], "queue": {"size": 4}},
        "slow": {"backends": [slow.entry(max_requests=1)]},
        "limited": {"backends": [limited.entry()]},
        "failing": {"backends": [failing.entry()]},
        "busy": {"backends": [busy.entry()], "health": impatient},
        "erring": {"backends": [erring.entry()]},
        "dead": {"backends": [f"127.0.0.1:{free_port()}"]},
    }
    requests = [("/limited", addresses(1, block=2)[0])] * 5
    for block, (pool, count) in enumerate({"crowded": 7, "slow": 6, "busy": 6}.items(), 3):
        requests += [(f"/{pool}?seconds=0.4", client) for client in addresses(count, block)]
    requests += [("/failing", client) for client in addresses(3, block=6)]
    requests += zip(("/dead", "/erring"), addresses(2, block=7), strict=True)
    routes = [{"path": f"/{pool}", "pool": pool} for pool in pools]
    return {"pools": pools, "routes": routes, "limits": {"client_rate": "20/s"}}, requests


def with_tls(balancer, authority):
    pair = authority.issue("localhost")
    secure = {"address": f"127.0.0.1:{free_port()}", "tls": {"cert": pair.cert, "key": pair.key}}
    balancer.config["listen"] = [balancer.config["listen"], secure]
    return balancer


def test_every_alert_has_a_case_that_passes_and_a_row_in_the_docs():
    promtool("check", "config", "prometheus.yml")
    promtool("test", "rules", "alerts.test.yml")

    cases = YAML(typ="safe").load(PROMETHEUS / "alerts.test.yml")["tests"]
    fired = {t["alertname"] for case in cases for t in case["alert_rule_test"] if t["exp_alerts"]}
    assert {rule["alert"] for rule in RULES} == fired == table("Alerts").keys()


async def test_under_overload_every_query_has_data_and_the_right_alerts_fire(
    rig, tmp_path, authority
):
    apps, clients = await rig.apps("AB"), addresses(5)
    config, requests = await troubled(rig)
    balancers = rig.prepare_cluster(2, apps, sticky={"hold": "1m"}, **config)
    await asyncio.gather(*(with_tls(each, authority).start() for each in balancers))
    await agreed(balancers)
    waiting = {*queries(), 'sum(stickylb_cluster_members{state="alive"}) == 4'}
    waiting.add('stickylb_requests_refused_total{reason="client_rate"} > 0')
    firing = set()

    async def all_answered():
        for balancer in balancers:
            await placement(balancer.url, clients)
        if await has_data(url, "up"):
            waiting.difference_update([query for query in waiting if await has_data(url, query)])
        return not waiting

    async def the_right_ones_fire():
        alerts = await answer(url, 'ALERTS{alertstate="firing", pool!=""}')
        firing.clear()
        firing.update((each["metric"]["pool"], each["metric"]["alertname"]) for each in alerts)
        return firing == {
            ("crowded", "StickylbRequestsRefused"),
            ("slow", "StickylbQueueSlow"),
            ("busy", "StickylbBackendBusy"),
            ("failing", "StickylbBackendFailing"),
            ("failing", "StickylbNoUsableBackend"),
            ("dead", "StickylbBackendDown"),
            ("dead", "StickylbNoUsableBackend"),
            ("erring", "StickylbManyErrors"),
        }

    with prometheus(tmp_path, balancers) as url:
        try:
            async with traffic((balancers[0].url + path, client) for path, client in requests):
                await until(all_answered, within=50, every=0.5)
                await until(the_right_ones_fire, within=50, every=0.5)
        finally:
            print("with no data:", *waiting, "firing:", *sorted(firing), sep="\n")

    for balancer in balancers:
        promtool("check", "metrics", stdin=(await fetch(f"{balancer.admin}/metrics")).body)


async def test_the_docs_name_every_metric_and_every_field_of_the_access_log(rig, authority):
    (app,) = await rig.apps("A")
    sticky = {"hold": "1m", "slow_start": "1h"}
    routes = [{"path": "/admin", "pool": "default", "allow": "192.0.2.1"}]
    balancer = rig.prepare(
        [app], sticky=sticky, routes=routes, log={"access": True}, request_id=True
    )
    await with_tls(balancer, authority).start()
    await balancer.change("PUT", "B", {"address": app.address})
    await balancer.until_backend("B", conditions=["warming"])  # or that metric has no sample
    await fetch(balancer.url)
    (line,) = await balancer.until_logged("request", status=200)
    await fetch(f"{balancer.url}/admin")
    line |= (await balancer.until_logged("request", status=403))[0]
    text = (await fetch(f"{balancer.admin}/metrics")).body.decode()

    exported = {
        family.name + "_total" * (family.type == "counter"): (
            family.type,
            {label for sample in family.samples for label in sample.labels} - {"le"},
        )
        for family in text_string_to_metric_families(text)
    }
    assert exported == {
        f"stickylb_{name}": (kind, set(re.findall(r"`(\w+)`", labels)))
        for name, (kind, labels, _) in table("Metrics").items()
    }
    assert line.keys() - {"time", "level", "message"} == table("The access log").keys()

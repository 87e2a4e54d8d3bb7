"""docs/metrics.md, the alerts and the Grafana dashboard, against what a balancer exports."""

import json
import re
import subprocess
from contextlib import contextmanager

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from ruamel.yaml import YAML

from tests.harness.balancers import ROOT
from tests.harness.clients import addresses, fetch, placement
from tests.harness.ports import free_port
from tests.harness.tools import tool
from tests.harness.waiting import until

PROMETHEUS = ROOT / "examples/prometheus"
DOCUMENT = (ROOT / "docs/metrics.md").read_text()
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
    """With the example's configuration, but for the targets and the pace."""
    config = YAML(typ="safe").load(PROMETHEUS / "prometheus.yml")
    config["global"] = dict.fromkeys(config["global"], "500ms")
    config["rule_files"] = [str(PROMETHEUS / name) for name in config["rule_files"]]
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


async def has_data(url, query):
    try:
        reply = await fetch(f"{url}/api/v1/query", params={"query": query})
    except aiohttp.ClientConnectionError:
        return False
    assert reply.status in (200, 503), (query, reply.body)  # 503 while it starts
    results = json.loads(reply.body)["data"]["result"] if reply.status == 200 else []
    return any(result["value"][1] != "NaN" for result in results)


def test_every_alert_has_a_case_that_passes_and_a_row_in_the_docs():
    promtool("check", "config", "prometheus.yml")
    promtool("test", "rules", "alerts.test.yml")

    cases = YAML(typ="safe").load(PROMETHEUS / "alerts.test.yml")["tests"]
    fired = {t["alertname"] for case in cases for t in case["alert_rule_test"] if t["exp_alerts"]}
    assert {rule["alert"] for rule in RULES} == fired == table("Alerts").keys()


async def test_prometheus_scrapes_a_cluster_and_every_query_has_data(rig, tmp_path):
    apps, clients = await rig.apps("AB"), addresses(5)
    nowhere = {"backends": [f"127.0.0.1:{free_port()}"]}  # so that there are 5xx as well
    config = {"pools": {"dead": nowhere}, "routes": [{"path": "/dead", "pool": "dead"}]}
    balancers = await rig.cluster(2, apps, sticky={"hold": "1m"}, **config)
    waiting = {*queries(), 'sum(stickylb_cluster_members{state="alive"}) == 4'}

    async def all_answered():
        for balancer in balancers:
            await placement(balancer.url, clients)
            assert (await fetch(f"{balancer.url}/dead")).status >= 500
        if await has_data(url, "up"):
            waiting.difference_update([query for query in waiting if await has_data(url, query)])
        return not waiting

    with prometheus(tmp_path, balancers) as url:
        try:
            await until(all_answered, within=60, every=0.25)
        finally:
            print("with no data:", *waiting, sep="\n")

    for balancer in balancers:
        promtool("check", "metrics", stdin=(await fetch(f"{balancer.admin}/metrics")).body)


async def test_the_docs_name_every_metric_and_every_field_of_the_access_log(rig):
    balancer = await rig.balancer(await rig.apps("A"), sticky={"hold": "1m"}, log={"access": True})
    await fetch(balancer.url)
    (line,) = await until(lambda: balancer.logged("request", status=200))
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

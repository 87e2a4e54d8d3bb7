"""Reads a recipe's lb.yaml from its page in docs/recipes, and runs it on other addresses."""

import re

from ruamel.yaml import YAML

from tests.harness.balancers import ROOT
from tests.harness.ports import free_port

PAGES = {page.stem: page for page in sorted(ROOT.glob("docs/recipes/[a-z]*.md"))}


def file_of(recipe):
    (text,) = re.findall(r"^```yaml\n(.*?)^```", PAGES[recipe].read_text(), re.M | re.S)
    return text


def backend_names(recipe):
    return [backend["name"] for backend in YAML(typ="safe").load(file_of(recipe))["backends"]]


async def start(rig, recipe, backends):
    """`backends` has an address for each of the file's backends, in the same order."""
    port = free_port()
    ours = [f"127.0.0.1:{port}", *backends]  # Each file names its one listener first.
    text, replaced = re.subn(r"127\.0\.0\.1:\d+", lambda _: ours.pop(0), file_of(recipe))
    assert replaced == 1 + len(backends)
    balancer = rig.prepare(**YAML(typ="safe").load(text))
    balancer.port, balancer.url = port, f"http://127.0.0.1:{port}"
    await balancer.start()
    for name in backend_names(recipe):
        await balancer.until_backend(name, usable=True)
    return balancer

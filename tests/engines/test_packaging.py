"""The files that package the native engine agree with each other, and with stickylb."""

import re
import tomllib

from stickylb import __version__
from stickylb.config.native import NAME
from tests.harness.balancers import ROOT

CRATE = tomllib.loads((ROOT / "native/Cargo.toml").read_text())["package"]
PROJECT = tomllib.loads((ROOT / "native/pyproject.toml").read_text())["project"]


def test_the_distribution_has_the_name_and_the_version_that_stickylb_looks_for():
    assert (PROJECT["name"], CRATE["name"]) == (NAME, NAME)
    assert "version" in PROJECT["dynamic"]
    assert CRATE["version"] == __version__


def test_the_manual_asks_for_the_rust_that_the_crate_does():
    for page in "README.md", "Dockerfile", "native/README.md", "docs/guides/deployment.md":
        asked = re.findall(r"Rust\s+(\d+\.\d+)", (ROOT / page).read_text())
        assert set(asked) == {CRATE["rust-version"]}, page

"""The sample file, the schema for editors and the manual keep up with the code."""

import json
import re
from pathlib import Path
from textwrap import dedent

import pytest

from stickylb.config.models import json_schema

ROOT = Path(__file__).parents[2]
BLOCKS = [
    pytest.param(dedent(block[1]), id=f"{page.name}:{text.count(chr(10), 0, block.start()) + 1}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    for text in [page.read_text()]
    for block in re.finditer(r"^ *```ya?ml\n(.*?)^ *```", text, re.M | re.S)
    if not re.match(r"\s*# *(?!(\S*/)?lb\b)\S+\.ya?ml\b", block[1])  # another tool's file
]
SAMPLES = {  # for a variable, by what its name ends in
    "SECRET|TOKEN|OLD|NEW": "s" * 32,
    "PORT": "8000",
    "IP|HOST|PEERS|PROXIES|BACKENDS": "192.0.2.1",
    "": "sample",
}


def variables(text):
    return {
        name: next(value for end, value in SAMPLES.items() if re.search(f"({end})$", name))
        for name in re.findall(r"\$\{(\w+)\}", text)
    }


@pytest.mark.parametrize("block", BLOCKS)
def test_every_example_in_the_manual_loads(load, pems, block):
    files = {"cert": "a.pem", "key": "a.key", "ca": "ca.pem", "error_page": "ca.pem"}
    for key, file in files.items():
        block = re.sub(rf"\b{key}: +[^\s,}}]+", f"{key}: {file}", block)
    if not re.search(r"^(backends|pools):", block, re.M):
        block += "backends: [127.0.0.1:9001]\n"
    assert load(block.encode(), **variables(block)).pools


def test_the_sample_file_works_as_it_stands(load):
    pool = load((ROOT / "lb.yaml").read_bytes()).pools["default"]
    assert [(backend.name, backend.address) for backend in pool.backends] == [
        (f"web-{n}", f"127.0.0.1:900{n}") for n in (1, 2, 3)
    ]
    assert pool.health.path == "/healthz"


def test_the_sample_file_works_with_its_keys_uncommented(load):
    sample = (ROOT / "lb.yaml").read_text()
    text = re.sub(r"^( *)# (?= *(- )?[a-z_]+:( |$))", r"\1", sample, flags=re.M)
    settings = load(text, **variables(text))
    assert settings.cluster.peers
    assert settings.pools["default"].discoveries


def test_the_schema_for_editors_is_current():
    committed = json.loads((ROOT / "examples/lb.schema.json").read_text())
    assert committed == json_schema(), "run: python -m stickylb.config > examples/lb.schema.json"


SECTIONS = {  # the name in the schema of each section that has a table, by the table's heading
    "Top level": None,
    "listen": "Listener",
    "backends": "Backend",
    "pools and routes": "Route",
}
# The keys of these have their rows under listen, the top level, timeouts and limits.
NARROWER = "AdminListener", "Pool", "PoolTimeouts", "RouteTimeouts", "RequestLimits"
INNER = {"tls": "Certificate", "cookie": "Cookie"}  # whose rows are in the outer section's table


def documented_defaults():
    """Each row's Default, by the schema's name for its section and by its key."""
    page, found = (ROOT / "docs/reference/configuration.md").read_text(), {}
    for heading, text in re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", page, re.M | re.S):
        rows = re.findall(r"^\| \[?`(?:(\w+)\.)?(\w+)`[^|]*\|([^|]*)\|", text, re.M)
        for inner, key, default in rows:
            section = INNER[inner] if inner else SECTIONS.get(heading, heading.title())
            found[section, key] = default.strip()
    return found


def declared_defaults():
    schema = json_schema()
    return {
        (name, key): entry.get("default", "required")
        for name, section in ({None: schema} | schema["$defs"]).items()
        for key, entry in section["properties"].items()
        if name not in NARROWER
    }


def test_the_reference_has_a_row_for_every_key_and_no_other():
    assert documented_defaults().keys() == declared_defaults().keys()


def test_the_reference_gives_the_declared_defaults():
    documented = documented_defaults()
    for row, default in declared_defaults().items():
        if default in (None, [], {}):  # words say what applies, so the cell must not be a value
            assert not re.fullmatch(r"`[^`]*`|required", documented[row]), row
        elif default == "required":
            assert documented[row] == default, row
        else:
            written = default if isinstance(default, str) else json.dumps(default)
            assert documented[row] == f"`{written}`", row

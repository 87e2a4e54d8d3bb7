"""The commands that need no balancer, and what every command does with a user's mistakes."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys

import click
import pytest
from ruamel.yaml import YAML

from stickylb.cli.main import main
from stickylb.settings import values
from tests.cli.running import cli, rows
from tests.harness.balancers import COMMAND, ENVIRONMENT, ROOT
from tests.harness.tools import tool

FILE = """
backends:
  - {name: web-1, address: 127.0.0.1:9001}
  - {name: web-2, address: 127.0.0.1:9002}
  - {name: web-3, address: 127.0.0.1:9003}
  - {name: web-4, address: 127.0.0.1:9004}
pools:
  chat:
    sticky: {by: "header:X-User"}
    backends:
      - {name: "[bold]:smile:", address: 127.0.0.1:9005}
      - {name: old, address: 127.0.0.1:9006, draining: true}
      - {dns: "localhost:9007"}
routes: [{path: /chat, pool: chat}]
"""


@pytest.fixture(autouse=True)
def _directory(tmp_path, monkeypatch):
    (tmp_path / "lb.yaml").write_text(FILE)
    (tmp_path / "bad.yaml").write_text("backends: [127.0.0.1:9001]\nhelth: {}\nworkers: many\n")
    monkeypatch.chdir(tmp_path)


def commands(group=main, path=()):
    yield path
    for name, command in getattr(group, "commands", {}).items():
        yield from commands(command, (*path, name))


@pytest.mark.parametrize("path", list(commands()), ids=" ".join)
def test_every_command_has_an_example_that_parses_and_is_in_the_manual(path):
    name = " ".join(("stickylb", *path))
    examples = re.findall(rf"({name}\b[^<&)\n]*)", cli(*path, "--help").out.split("Example")[1])
    assert examples
    for example in examples:
        command, words = main, shlex.split(example)[1:]
        while isinstance(command, click.Group) and words:
            command = command.commands[words.pop(0)]
        if not isinstance(command, click.Group):
            command.make_context(name, words)
    assert name in (ROOT / "docs/reference/commands.md").read_text()


def test_check_prints_every_pools_shares_and_opens_no_socket(monkeypatch):
    cli("check")  # for its imports
    monkeypatch.delattr(socket, "socket")
    monkeypatch.delattr(socket, "getaddrinfo")
    checked = cli("check")
    assert (checked.status, checked.err) == (0, "")
    assert ["web-1", "127.0.0.1:9001", "1", "24.9%"] in rows(checked.out)
    assert ["[bold]:smile:", "127.0.0.1:9005", "1", "100.0%"] in rows(checked.out)
    assert ["old", "127.0.0.1:9006", "1", "0.0%", "draining"] in rows(checked.out)
    assert "dns localhost:9007 is not looked up" in checked.out


@pytest.mark.parametrize(
    ("first", "second", "hidden"),
    [
        ("path: /", "path: /chat", True),
        ("path: /chat", "path: /chat/1, host: a.test", True),
        ("host: '*.a.test'", "host: '*.b.a.test'", True),
        ("path: /chat", "path: /chatter", False),
        ("path: /chat", "path: /", False),
        ("host: '*.a.test'", "host: a.test", False),
        ("host: a.test", "path: /chat", False),
    ],
)
def test_check_warns_of_a_route_that_an_earlier_one_hides(tmp_path, first, second, hidden):
    routes = f"routes: [{{{first}, pool: default}}, {{{second}, pool: chat}}]"
    (tmp_path / "lb.yaml").write_text(re.sub("routes:.*", routes, FILE))
    checked = cli("check")
    assert (checked.status, "routes[1] never serves" in checked.err) == (0, hidden)


def test_route_answers_the_good_keys_among_the_bad():
    stdin = b"\xef\xbb\xbf203.0.113.7\r\n\r\nnonsense\n\xff\n" + b"1" * 3000 + b"\n 2001:db8:0:1::9"
    routed = cli("route", "198.51.100.23", "-", "--json", stdin=stdin)
    first, *rest = map(json.loads, routed.out.splitlines())
    assert first == {
        "key": "198.51.100.23",
        "position": 1569209343,
        "backend": "web-1",
        "preference": ["web-1", "web-3", "web-4", "web-2"],
        "reason": "web-1 owns this address",
    }
    assert [each["backend"] for each in rest] == ["web-2", "web-4"]
    assert (routed.status, len(routed.err.splitlines())) == (2, 3)


def test_route_honours_draining_and_prints_no_escape():
    routed = cli("route", "--pool", "chat", *(f"\x1b]0;user-{i}" for i in range(20)))
    assert {row[2] for row in rows(routed.out)} == {"[bold]:smile::"}
    assert "old owns this key but is draining" in routed.out
    assert routed.out.startswith("\\x1b]0;user-0 -> ")
    assert "not looked up" in routed.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check -c bad.yaml", "bad.yaml:2: helth: unknown key; did you mean health?\nbad.yaml:3"),
        ("check -c missing.yaml", "missing.yaml"),
        ("plan . ", "directory"),
        ("plan", "give a NEW file"),
        ("plan --without web-9", "no backend 'web-9'"),
        ("plan lb.yaml --max-moved 25", "such as 25%"),
        ("plan lb.yaml --max-moved 1", "such as 25%"),
        ("plan lb.yaml -c lb.yaml --admin 127.0.0.1:1", "not both"),
        ("route ::1 -c lb.yaml --admin 127.0.0.1:1", "not both"),
        ("route ::1 --pool chta", "did you mean chat?"),
        ("status --admin ftp://localhost", "not http or https"),
        ("status --admin http://localhost/api/status", "takes no path"),
        ("status --admin http://me:secret@localhost", "STICKYLB_TOKEN"),
        ("status --admin 9180", "127.0.0.1:9180"),
        ("backend weight web-1 0", "drain it"),
        ("backend weight web-1 nan", "must be a number"),
        ("backend drain web-1 --deadline soon", "not a duration"),
        ("backend drain ''", "a name is"),
    ],
)
def test_a_mistake_is_named_and_exits_2(line, message):
    finished = cli(*shlex.split(line))
    assert (finished.status, finished.out) == (2, "")
    assert message in finished.err


def test_keygen_makes_secrets_that_need_no_quotes():
    secret = cli("keygen").out.strip()
    assert secret != cli("keygen").out.strip()
    assert values.secret(secret) == values.token(secret) == shlex.quote(secret) == secret
    assert YAML().load(f"[{secret}]") == [secret]


def test_help_loads_nothing_heavy():
    traced = [sys.executable, "-X", "importtime", "-m", "stickylb", "--help"]
    imports = subprocess.run(traced, env=ENVIRONMENT, capture_output=True, text=True).stderr
    assert "click" in imports
    assert not re.findall("aiohttp|pydantic|rich|ruamel|msgspec", imports)


def test_a_closed_pipe_is_no_error_to_report():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        ended = subprocess.run(
            [*COMMAND, "check"], stdout=pipe, stderr=subprocess.PIPE, env=ENVIRONMENT
        )
    assert (ended.returncode, ended.stderr) == (1, b"")


def test_bash_completes_a_backend_from_the_file(tmp_path):
    script = tmp_path / "stickylb"
    script.write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    script.chmod(0o755)
    source = cli(_STICKYLB_COMPLETE="bash_source").out
    typed = "COMP_WORDS=(stickylb plan --pool chat --without ''); COMP_CWORD=5"
    program = f'{source}\n{typed}; _stickylb_completion ./stickylb; echo "${{COMPREPLY[@]}}"'
    assert subprocess.check_output([tool("bash"), "-c", program], env=ENVIRONMENT) == b"old\n"


@pytest.mark.parametrize(("shell", "word"), [("zsh", "3"), ("fish", "ch")])
def test_other_shells_complete_and_a_failure_is_silent(shell, word):
    def complete(words):
        return cli(_STICKYLB_COMPLETE=f"{shell}_complete", COMP_WORDS=words, COMP_CWORD=word)

    assert "_STICKYLB_COMPLETE" in cli(_STICKYLB_COMPLETE=f"{shell}_source").out
    assert "chat" in complete("stickylb route --pool ch").out
    os.replace("bad.yaml", "lb.yaml")
    failed = complete("stickylb route --pool ch")
    assert (failed.out.strip(), failed.err) == ("", "")

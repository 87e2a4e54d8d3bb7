"""Which engine a file gets, and what `check` and `run` say when it cannot have the native one."""

import asyncio
import json
import os
import sys

import pytest

from stickylb import __version__
from tests.harness import native
from tests.harness.balancers import ROOT, command
from tests.harness.clients import fetch
from tests.harness.ports import free_port
from tests.harness.wire import Wire

OURS, ANOTHER = f"echo stickylb-native {__version__}", "echo stickylb-native 0.0.1"
INSTALL = f"{sys.executable} -m pip install"
SPOKE_HTTP2 = "a client spoke HTTP/2, which needs the native engine and http2 on its listener"
BACKEND = "backends: [127.0.0.1:9001]\n"


@pytest.fixture
def packages(tmp_path):
    return tmp_path / "packages"


@pytest.fixture
def cli(tmp_path, packages):
    """Gives a command's status, and its complaints on one line."""

    async def run(text, name="check"):
        (tmp_path / "lb.yaml").write_text(text)
        path = f"{packages}{os.pathsep}{ROOT}"
        finished = await command(name, "-c", "lb.yaml", cwd=tmp_path, PYTHONPATH=path)
        return finished.status, " ".join(finished.err.split())

    return run


@pytest.mark.parametrize("name", ["check", "run"])
async def test_native_without_its_install_gets_the_command_to_run(cli, name):
    status, said = await cli(f"{BACKEND}engine: native", name)
    assert status == 2
    assert "lb.yaml:2: engine: the native engine is not installed" in said
    assert f"run `{INSTALL} {ROOT}/native`" in said


async def test_an_install_from_git_is_told_to_take_the_engine_from_the_same_commit(cli, packages):
    (info := packages / f"stickylb-{__version__}.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: stickylb\nVersion: {__version__}\n")
    origin = {"url": "https://example.test/lb.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    (info / "direct_url.json").write_text(json.dumps(origin))
    _, said = await cli(f"{BACKEND}engine: native")
    assert f"{INSTALL} 'git+https://example.test/lb.git@abc#subdirectory=native'" in said


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (ANOTHER, f"stickylb-native is release 0.0.1, and stickylb is {__version__}"),
        ("echo no such libc >&2; exit 1", "does not run (no such libc)"),
        (None, "its program is missing"),
    ],
)
async def test_a_broken_install_is_a_fault_for_native_and_a_warning_for_auto(
    cli, packages, script, line, cause
):
    native.install(packages, script(line) if line else packages / "absent")
    for engine, expected in ("native", 2), ("auto", 0):
        status, said = await cli(f"{BACKEND}engine: {engine}")
        assert status == expected
        assert f"{cause}; run `{INSTALL} --force-reinstall {ROOT}/native`" in said
        assert ("using the aiohttp engine" in said) == (engine == "auto")
    assert await cli(f"{BACKEND}engine: aiohttp") == (0, "")


async def test_the_program_is_found_by_its_record_as_in_a_venv_or_with_user(cli, tmp_path, script):
    real = native.install(tmp_path / "prefix/lib/python/site-packages", script(OURS))
    (real / "bin").rename(tmp_path / "prefix/bin")
    next(real.glob("*/RECORD")).write_text("../../../bin/stickylb-native,,\n")
    (tmp_path / "packages").symlink_to(real)
    assert await cli(f"{BACKEND}engine: native") == (0, "")


@pytest.mark.parametrize(
    ("text", "place"),
    [
        (BACKEND + "listen: [8001, {address: 8002, http2: true}]", "2: listen[1].http2"),
        ("backends:\n- dns: a:1\n- b:1\n- {address: c:1, http2: true}", "4: backends[2].http2"),
        (
            "pools:\n p:\n  backends: {dns: a:1, http2: on}\nroutes: {pool: p}",
            "3: pools.p.backends",
        ),
    ],
)
async def test_http2_needs_the_native_engine(cli, packages, script, text, place):
    status, said = await cli(text)
    assert (status, f"lb.yaml:{place}" in said) == (2, True)
    assert "the aiohttp engine has no HTTP/2, and the native engine is not installed; run" in said
    native.install(packages, script(OURS))
    assert await cli(text) == (0, "")
    _, said = await cli(f"{text}\nengine: aiohttp")
    assert "the aiohttp engine has no HTTP/2; write `engine: native`" in said


async def test_a_tcp_listener_takes_no_http2(cli):
    _, said = await cli(BACKEND + "listen: {address: 8001, tcp: default, http2: true}")
    assert "listen.http2: a tcp listener reads no HTTP" in said


async def test_a_plan_needs_no_engine(tmp_path):
    (file := tmp_path / "lb.yaml").write_text("engine: native\nbackends: [a:1, b:1]")
    assert (await command("plan", "--without", "a:1", "-c", file)).status == 0


@pytest.mark.parametrize(
    ("kind", "words"),
    [("ed448", "Ed448"), ("rsa-pss", "RSA-PSS"), ("ec/secp256k1", "on the curve secp256k1")],
)
async def test_a_key_that_native_lacks_is_named(cli, packages, script, pair, kind, words):
    native.install(packages, script(OURS))
    files = pair(kind)
    for use in (
        {"listen": {"address": 8443, "tls": files}, "backends": "a:1"},
        {"backends": {"address": "https://a:1", **files}},
    ):
        for engine, expected in ("native", 2), ("auto", 0):
            status, said = await cli(json.dumps(use | {"engine": engine}))
            assert status == expected
            assert f"site.pem cannot be served: its key is {words}, and the native engine" in said


async def test_the_admin_listener_may_have_any_key(cli, packages, script, pair):
    native.install(packages, script(OURS))
    admin = {"listen": {"address": "127.0.0.1:9180", "tls": pair("ed448")}}
    status, _ = await cli(json.dumps({"backends": "a:1", "admin": admin, "engine": "native"}))
    assert status == 0


async def test_auto_serves_beside_another_release_and_says_so(rig, script):
    balancer = rig.prepare(await rig.apps("A"), engine="auto")
    balancer.install_native(script(ANOTHER))
    await balancer.start()
    assert (await fetch(balancer.url)).backend == "A"
    await balancer.until_logged("using the aiohttp engine, as stickylb-native is", level="warning")
    shown = " ".join((await command("status", "--admin", balancer.admin)).out.split())
    assert f"stickylb {__version__}, aiohttp engine" in shown
    assert "Engine: using the aiohttp engine, as stickylb-native is release 0.0.1" in shown


async def test_a_client_that_speaks_http2_to_aiohttp_is_told_why_and_so_is_the_log(rig):
    balancer = await rig.balancer(await rig.apps("A"), engine="aiohttp")
    for _ in range(3):
        client = Wire.to(balancer.port).send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        assert client.head().startswith(b"HTTP/1.1 400 ")
        client.through(b"it needs `engine: native` and `http2` on the listener")
        client.close()
    await balancer.stop()
    assert len(await balancer.until_logged(SPOKE_HTTP2, level="warning")) == 1


@pytest.mark.parametrize(("offers", "lines"), [(["grpc-exp", "h2"], 1), (["h2", "http/1.1"], 0)])
async def test_the_log_tells_of_one_that_offers_only_http2_by_alpn(rig, authority, offers, lines):
    files, port, context = authority.issue("127.0.0.1"), free_port(), authority.client()
    listen = {"address": f"127.0.0.1:{port}", "tls": {"cert": files.cert, "key": files.key}}
    balancer = await rig.balancer(await rig.apps("A"), engine="aiohttp", listen=listen)
    context.set_alpn_protocols(offers)
    _, writer = await asyncio.open_connection("127.0.0.1", port, ssl=context)
    writer.transport.abort()
    await balancer.stop()
    assert len(balancer.logged(SPOKE_HTTP2, level="warning")) == lines

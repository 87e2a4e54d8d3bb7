"""The file on each page of docs/recipes loads, and does what the page says.

test_socketio.py runs the file for Socket.IO.
"""

import asyncio
import json
from contextlib import closing

import pytest

from stickylb import Ring
from stickylb.config import loading, warnings
from tests.examples import recipes
from tests.harness.balancers import ROOT, all_hold
from tests.harness.clients import addresses, fetch, placement
from tests.harness.http2_grpc import GrpcClient, GrpcServer
from tests.harness.waiting import until


@pytest.fixture
def load(tmp_path):
    def load(recipe):
        (tmp_path / "lb.yaml").write_text(recipes.file_of(recipe))
        return loading.load(tmp_path / "lb.yaml", {"HOME": str(tmp_path)})

    return load


async def start_with_apps(rig, recipe):
    apps = await rig.apps(recipes.backend_names(recipe))
    return await recipes.start(rig, recipe, [app.address for app in apps]), apps


@pytest.mark.parametrize("recipe", recipes.PAGES)
def test_a_recipe_loads_with_no_warning(load, recipe):
    assert list(warnings.about(load(recipe))) == []


@pytest.mark.parametrize(
    ("recipe", "example"),
    [("mcp", "mcp"), ("session-cookie", "session-cookie"), ("streamlit-gradio", "streamlit")],
)
def test_a_recipe_has_the_settings_of_its_example(load, tmp_path, recipe, example):
    """The example differs only in what it takes to run three balancers on one machine."""
    ours = load(recipe)
    theirs = loading.load(ROOT / "examples" / example / "lb.yaml", {"HOME": str(tmp_path)})
    assert (ours.pools, ours.timeouts, ours.limits) == (
        theirs.pools,
        theirs.timeouts,
        theirs.limits,
    )


async def test_of_ten_requests_to_model_servers_four_run_four_wait_and_two_are_refused(rig):
    balancer, apps = await start_with_apps(rig, "model-server")

    def send(count):
        url = f"{balancer.url}/wait"
        return [asyncio.create_task(fetch(url, method="POST", data="prompt")) for _ in range(count)]

    requests = send(4)
    await until(lambda: [app.waiting for app in apps] == [2, 2])
    requests += send(6)
    await until(lambda: sum(request.done() for request in requests) >= 2)
    assert [app.requests for app in apps] == [2, 2]

    for app in apps:
        app.release.set()
    replies = await asyncio.gather(*requests)
    assert sorted(reply.status for reply in replies) == [200] * 8 + [503] * 2
    assert all("Retry-After" in reply.headers for reply in replies if reply.status == 503)


@pytest.fixture
def grpc_servers():
    servers = [GrpcServer(name) for name in recipes.backend_names("grpc")]
    yield servers
    for server in servers:
        server.stop().wait()


async def test_grpc_calls_on_one_connection_go_by_their_session_id(rig, grpc_servers):
    balancer = await recipes.start(rig, "grpc", [server.address for server in grpc_servers])

    with closing(GrpcClient(balancer.port)) as client:
        call = client.method("Name").with_call
        for session, backend in [("ada", "rpc-1"), ("bob", "rpc-2")] * 2:
            metadata = [("session-id", session)]
            name, ended = await asyncio.to_thread(call, b"", timeout=30, metadata=metadata)
            assert name.decode() == dict(ended.initial_metadata())["x-backend"] == backend


async def test_tcp_connections_cross_unchanged_and_keep_their_backend_through_a_join(rig):
    balancer, apps = await start_with_apps(rig, "tcp")
    clients, names = addresses(20), [app.name for app in apps]

    # The apps speak HTTP, so a balancer that read these bytes would add forwarded headers.
    seen = json.loads((await fetch(balancer.url, clients[0])).body)
    assert "X-Forwarded-For" not in dict(seen["headers"])
    before = await placement(balancer.url, clients)
    assert before == {client: Ring(names).owner(client) for client in clients}
    await all_hold([balancer], len(clients))

    joining = await rig.app("cache-3")
    assert joining.name in map(Ring([*names, joining.name]).owner, clients)
    await balancer.reload(backends=[*balancer.config["backends"], joining.entry()])
    await balancer.until_backend(joining.name, usable=True)
    assert await placement(balancer.url, clients) == before


async def test_a_canary_grows_by_new_clients_alone_and_is_rolled_back_at_once(rig):
    balancer, _ = await start_with_apps(rig, "canary")
    early, late = addresses(60), addresses(60, block=2)

    def on_canary(placed):
        return sum(backend == "canary" for backend in placed.values())

    before = await placement(balancer.url, early)
    assert 0 < on_canary(before) <= len(early) / 10
    await all_hold([balancer], len(early))

    await balancer.change("PATCH", "canary", {"weight": 1})
    assert await placement(balancer.url, early) == before
    assert len(late) / 5 < on_canary(await placement(balancer.url, late)) < len(late) / 2

    await balancer.change("PATCH", "canary", {"draining": True, "force": True})
    after = await placement(balancer.url, early)
    moved = {client for client in early if after[client] != before[client]}
    assert moved == {client for client in early if before[client] == "canary"}

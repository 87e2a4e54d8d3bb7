"""Overrides: made through the API at one balancer, obeyed by all, and kept on disk."""

import asyncio
import json
from pathlib import Path
from urllib.parse import quote

from stickylb import Ring
from tests.harness.balancers import agreed
from tests.harness.clients import addresses, fetch, placement, websocket
from tests.harness.waiting import until


async def expect_ring(balancers, weights):
    clients, ring = addresses(30), Ring(weights)
    for balancer in balancers:
        assert await placement(balancer.url, clients) == {c: ring.owner(c) for c in clients}


async def test_a_change_at_any_balancer_reaches_all_and_outlives_them(rig):
    a, b, c, d = await rig.apps("ABCD")
    one, two, three = cluster = await rig.cluster(3, [a, b, c])

    added = await one.change("PUT", "D", {"address": d.address, "weight": 2})
    assert (added["applied"], added["members"], added["silent"]) == (3, 3, [])
    for balancer in cluster:
        await balancer.until_backend("D", usable=True)
    await two.change("PATCH", "A", {"weight": 3})
    await three.change("DELETE", "B")
    await expect_ring(cluster, {"A": 3, "C": 1, "D": 2})
    pool = (await one.status())["pools"]["default"]
    assert (pool["backends"][0]["overrides"], pool["backends"][0]["file"]["weight"]) == (
        {"weight": 3},
        1,
    )
    assert [(x["name"], x["overrides"]) for x in pool["absent"]] == [("B", {"removed": True})]

    await one.change("PATCH", "C", {"draining": True})
    for balancer in cluster:
        balancer.kill()
    await three.start()  # alone, and not the one that was asked
    await expect_ring([three], {"A": 3, "D": 2})

    for name in "ABCD":
        await three.change("DELETE", f"{name}/overrides")
    await one.start()  # with the old overrides on its disk
    await agreed([one, three])
    for balancer in one, three:
        await balancer.until_backend("B", usable=True)
    await expect_ring([one, three], dict.fromkeys("ABC", 1))


async def test_without_holds_a_drain_moves_new_requests_and_lets_open_ones_finish(rig):
    a, b = await rig.apps("AB")
    balancer = await rig.balancer([a, b.entry(draining=True)])
    async with websocket(f"{balancer.url}/ws") as tunnel:
        waiting = asyncio.create_task(fetch(f"{balancer.url}/wait"))
        await until(lambda: a.waiting)

        enabled = await balancer.change("PATCH", "B", {"draining": False})
        assert enabled["backend"]["overrides"] == {"draining": False}
        drained = await balancer.change("PATCH", "A", {"draining": True})
        assert (drained["requests"], drained["tunnels"], drained["sessions"]) == (1, 1, 0)
        assert drained["backend"]["share"] == 0
        await expect_ring([balancer], ["B"])
        a.release.set()
        assert (await waiting).backend == "A"
        await tunnel.send_str("on")
        assert await tunnel.receive_str() == "A on"

        await balancer.change("PATCH", "A", {"draining": True, "force": True})
        await tunnel.receive()
        assert tunnel.closed
    await balancer.until_backend("A", in_flight=0, tunnels=0)
    left = await balancer.change("GET", "A")
    assert (left["requests"], left["tunnels"]) == (0, 0)
    assert (await balancer.change("PATCH", "A", {"draining": False}))["backend"]["overrides"] == {}


async def test_a_bad_request_says_why_and_changes_nothing(rig):
    (a,) = await rig.apps("A")
    balancer = await rig.balancer([a])
    for method, name, body, status, words in [
        ("PATCH", "Z", {"weight": 2}, 404, "no backend 'Z'"),
        ("DELETE", "Z", None, 404, "no backend 'Z'"),
        ("DELETE", "Z/overrides", None, 404, "no backend 'Z'"),
        ("PATCH", "A", {"weight": 0}, 400, "weight"),
        ("PATCH", "A", {"wieght": 2}, 400, "wieght"),
        ("PATCH", "A", {}, 400, "`weight` or `draining`"),
        ("PATCH", "A", [], 400, "not valid"),
        ("PATCH", "A", {"force": True}, 400, "draining"),
        ("PUT", "B", {"address": "127.0.0.1:port"}, 400, "not a number"),
        ("PUT", "B", {"address": "unix:app.sock"}, 400, "absolute"),
        ("PUT", "B", {"address": f"127.0.0.1:{balancer.port}"}, 400, "own listener"),
        ("PUT", "B", {"address": f"localhost:{balancer.port}"}, 400, "own listener"),
        ("PUT", "B%0A", {"address": "127.0.0.1:1"}, 400, "name"),
        ("PUT", "A", {"address": "127.0.0.1:1"}, 409, "already at"),
        ("POST", "A", None, 405, "not allowed"),
    ]:
        assert words in (await balancer.change(method, name, body, status))["message"]
    assert "no pool" in (await balancer.change("DELETE", "A", None, 404, pool="x"))["message"]
    assert not (balancer.directory / "state").exists()

    odd = "unix:/run/{a b}%2F.sock"
    added = await balancer.change("PUT", quote(odd, safe=""), {"address": "127.0.0.1:1"})
    assert added["backend"]["name"] == odd


async def test_state_is_set_aside_when_damaged_never_shared_and_never_taken_on_trust(rig):
    apps = await rig.apps("AB")
    balancer = await rig.balancer(apps)
    await balancer.change("PATCH", "A", {"draining": True})
    neighbour = await rig.balancer(apps, state_dir=balancer.config["state_dir"])
    assert not (await neighbour.backends())["A"]["draining"]

    balancer.kill()
    (file,) = Path(balancer.config["state_dir"]).glob("*/overrides.json")
    assert json.loads(file.read_text())["version"] == 1
    file.write_bytes(damaged := file.read_bytes()[:-20])
    await balancer.start()
    (line,) = await balancer.until_logged("set aside")
    await balancer.change("PATCH", "B", {"weight": 2})
    assert Path(line["file"]).read_bytes() == damaged

    (file.parent.parent / f"lone-127.0.0.1-{neighbour.port}").write_text("in the way")
    refusal = await neighbour.change("PATCH", "A", {"draining": True}, expect=500)
    assert "nothing has changed: cannot keep state" in refusal["message"]
    assert not (await neighbour.backends())["A"]["draining"]

import signal

from stickylb import Ring
from tests.harness.balancers import QUICK_HEALTH
from tests.harness.clients import addresses, fetch, placement, websocket
from tests.harness.load import Load
from tests.harness.waiting import until


async def test_reloads_fail_no_request_close_nothing_and_carry_everything_over(rig):
    a, b, c, d, e = await rig.apps("ABCDE")
    c.healthy = False
    balancer = await rig.balancer([a, b, c, d], health=QUICK_HEALTH, workers=2)
    await balancer.change("PATCH", "D", {"draining": True})
    clients, workers = addresses(30), sorted(balancer.workers())

    async with (
        websocket(f"{balancer.url}/ws") as tunnel,
        Load([balancer.url], clients, ("GET", "POST")) as load,
    ):
        for turn in range(10):
            await balancer.reload(headers={"response": {"X-Turn": turn}})
            assert (await fetch(balancer.url)).headers["X-Turn"] == str(turn)
        assert load.moved() == {}

        balancer.write(backends=[app.entry() for app in (e, d, c, b, a)])
        balancer.process.send_signal(signal.SIGHUP)
        await until(lambda: len(balancer.logged("reloaded")) == 11)
        await balancer.until_backend("E", usable=True)
        await load.rounds()
        await tunnel.send_str("hello")
        assert (await tunnel.receive_str()).endswith(" hello")

    assert load.failures == []
    assert {journey[1:] for journey in load.moved().values()} == {"E"}
    backends = await balancer.backends()
    assert (backends["C"]["state"], backends["D"]["draining"]) == ("down", True)
    assert c.requests == d.requests == 0
    answered = sum(map(len, load.answers.values()))
    await balancer.until_metric("requests_total", answered + 10, code="200")
    assert await balancer.metric("reloads_total", result="success") == 11
    assert sorted(balancer.workers()) == workers


async def test_a_bad_file_changes_nothing_and_a_key_that_needs_a_restart_is_named(rig):
    a, b = await rig.apps("AB")
    balancer, clients = await rig.balancer([a, b]), addresses(20)
    expected = {client: Ring(["A", "B"]).owner(client) for client in clients}

    balancer.file.write_text("backends: [127.0.0.1:1]\nworkres: 2\n")
    refusal = await balancer.api("POST", "/reload", expect=400)
    assert refusal["message"].endswith("lb.yaml:2: workres: unknown key; did you mean workers?")
    balancer.file.unlink()
    balancer.process.send_signal(signal.SIGHUP)
    await until(lambda: len(balancer.logged("reload failed")) == 2)
    assert await balancer.metric("reloads_total", result="failure") == 2
    assert await placement(balancer.url, clients) == expected

    result = await balancer.reload(state_dir="elsewhere", backends=[a.entry()])
    assert result["needs_restart"] == ["state_dir"]
    await balancer.until_logged("until a restart", keys="state_dir")
    assert set((await placement(balancer.url, clients)).values()) == {"A"}
    assert await balancer.metric("requests_total", backend="B") is None
    assert await balancer.metric("backend_up", backend="B") is None


async def test_pools_come_and_go_and_a_backend_can_move(rig):
    a, b, other = await rig.apps("ABX")
    balancer = await rig.balancer([a])

    pools, routes = {"chat": {"backends": [b.entry()]}}, [{"path": "/chat", "pool": "chat"}]
    await balancer.reload(pools=pools, routes=routes)
    assert (await fetch(f"{balancer.url}/chat/1")).backend == "B"
    assert (await fetch(balancer.url)).backend == "A"

    await balancer.reload(pools={}, routes=[], backends=[other.entry(name="A")])
    assert (await fetch(f"{balancer.url}/chat/1")).backend == "X"
    assert await balancer.metric("requests_total", pool="chat") is None

"""Keys that a backend issues, through real workers and balancers."""

import asyncio
import os
import signal
from collections import Counter
from itertools import count

import pytest

from stickylb import Ring
from tests.harness.balancers import QUICK_HEALTH, agreed, all_hold
from tests.harness.clients import addresses, fetch, session
from tests.harness.engines import each_engine, each_mix, mixed
from tests.harness.waiting import until

OF_THREE = Ring(list("ABC"))
MCP = {"by": "header:Mcp-Session-Id", "learn": True, "hold": "10m"}
SID = {"by": "cookie:SID", "learn": True, "hold": "10m"}


async def begin(url):
    reply = await fetch(f"{url}/mcp")
    return reply.headers["Mcp-Session-Id"], reply.backend


async def resume(url, key, method="GET"):
    return await fetch(f"{url}/mcp", method=method, headers={"Mcp-Session-Id": key})


async def log_in(url, **options):
    reply = await fetch(f"{url}/login", **options)
    return reply.headers["Set-Cookie"].partition(";")[0], reply.backend


async def held(balancer):
    return (await balancer.status())["pools"]["default"]["sessions"]


class Users:
    """Each begins a session and uses it at once, every request at the next balancer."""

    def __init__(self, urls):
        self.urls, self.keys, self.lost = urls, {}, []
        self._turns = count()

    async def _ask(self, http, key=None):
        url = self.urls[next(self._turns) % len(self.urls)]
        async with http.get(f"{url}/mcp", headers={"Mcp-Session-Id": key} if key else {}) as reply:
            if reply.status != 200:
                self.lost.append((url, reply.status))
            return reply.headers["Mcp-Session-Id"], reply.headers["X-Backend"]

    async def _each(self, work, items):
        async def user():
            async with session() as http:
                for item in items:
                    await work(http, item)

        await asyncio.gather(*(user() for _ in range(10)))

    async def arrive(self, number):
        async def work(http, _):
            key, self.keys[key] = await self._ask(http)
            await self._ask(http, key)
            await self._ask(http, key)

        await self._each(work, iter(range(number)))

    async def come_back(self):
        await self._each(self._ask, iter(list(self.keys)))


@mixed
async def test_no_session_is_lost_through_a_join_a_drain_and_a_balancer_killed(rig):
    a, b, c, d = await rig.apps("ABCD")
    sticky = MCP | {"place": "least_sessions"}
    one, two, three = cluster = await rig.cluster(
        3, [a, b, c], sticky=sticky, workers=2, health=QUICK_HEALTH
    )
    users = Users([each.url for each in cluster])
    await users.arrive(600)
    spread = Counter(users.keys.values())
    assert all(190 <= spread[name] <= 210 for name in "ABC")

    await asyncio.gather(users.arrive(100), one.change("PUT", "D", {"address": d.address}))
    await asyncio.gather(users.arrive(100), two.change("PATCH", "A", {"draining": True}))
    users.urls, on_a = users.urls[:2], len(a.sessions)
    three.kill()
    await users.arrive(100)
    await asyncio.gather(users.arrive(100), three.start())
    users.urls = [each.url for each in cluster]
    await users.arrive(100)
    await users.come_back()

    assert (users.lost, len(a.sessions), len(d.sessions) > 200) == ([], on_a, True)
    assert [await held(each) for each in cluster] == [1100] * 3
    assert [await each.metric("sessions_unknown_total") for each in cluster] == [0] * 3
    assert [(await each.status())["warnings"] for each in cluster] == [[]] * 3


@each_engine
async def test_a_session_on_a_backend_that_a_peer_heard_of_first_is_not_moved(rig):
    """Each balancer has a large ring to build, so its workers get the backend at another time."""
    a, b = await rig.apps("AB")
    one, two = await rig.cluster(
        2, [a], sticky=MCP | {"place": "least_sessions"}, ring={"vnodes": 30_000}
    )
    users = Users([one.url, two.url])
    await users.arrive(50)
    joining = asyncio.create_task(one.change("PUT", "B", {"address": b.address}))
    while not joining.done():
        await users.arrive(10)
    await users.arrive(10)
    await users.come_back()
    assert (users.lost, bool(b.sessions)) == ([], True)


async def test_a_key_reaches_no_file_log_or_reply(rig):
    balancer = await rig.balancer(
        await rig.apps("AB"), sticky=MCP, log={"access": True, "level": "debug"}
    )
    key, backend = await begin(balancer.url)
    route = await balancer.api("GET", f"/route?key={key}")
    assert route["backend"] == backend
    seen = [route, await balancer.status(), (await fetch(f"{balancer.admin}/metrics")).body]
    await balancer.until_metric("sessions_learned_total", 1)
    assert await balancer.stop() == 0
    (saved,) = (balancer.directory / "state").glob("*/holds.bin")
    assert key not in str([seen, balancer.log_text(), saved.read_bytes()])
    assert bytes.fromhex(key)[:8] not in saved.read_bytes()


async def test_without_learn_one_warning_names_it_and_goes_when_it_is_set(rig):
    apps = await rig.apps("ABC")
    balancer = await rig.balancer(apps, sticky={"by": MCP["by"], "hold": "10m"}, workers=2)
    users = Users([balancer.url])
    await users.arrive(30)
    assert users.lost
    (warning,) = await until(lambda: warnings(balancer))
    assert "`sticky.learn: true`" in warning["message"]
    assert len(await balancer.until_logged("sticky.learn", level="warning", pool="default")) == 1

    lucky = {key: b for key, b in users.keys.items() if OF_THREE.owner(key) == b}
    await balancer.reload(
        sticky=MCP, backends=[app.entry(weight=i) for i, app in enumerate(apps, 1)]
    )
    users.keys, users.lost = lucky, []
    await users.arrive(30)
    await users.come_back()
    assert (users.lost, await warnings(balancer)) == ([], [])


async def warnings(balancer):
    return (await balancer.status())["warnings"]


@each_engine
async def test_a_key_that_nobody_issued_follows_the_ring_and_makes_no_hold(rig):
    one, _ = await rig.cluster(2, await rig.apps("ABC"), sticky=MCP)
    for number in range(12):
        reply = await resume(one.url, f"made-up-{number}")
        assert (reply.status, reply.backend) == (404, OF_THREE.owner(f"made-up-{number}"))
    assert (await one.metric("sessions_unknown_total"), await held(one)) == (12, 0)
    (warning,) = await until(lambda: warnings(one))
    assert (warning["kind"], len(await one.until_logged("unknown key"))) == ("unknown", 1)


@each_mix
async def test_a_successful_delete_ends_an_mcp_session_everywhere(rig):
    one, two = await rig.cluster(2, await rig.apps("AB"), sticky=MCP)
    key, _ = await begin(one.url)
    other, _ = await begin(one.url)
    failed = await fetch(
        f"{two.url}/reply?status=405", method="DELETE", headers={"Mcp-Session-Id": other}
    )
    assert (failed.status, (await resume(two.url, key, "DELETE")).status) == (405, 200)
    await all_hold([one, two], 1)
    assert (await resume(one.url, other)).status == 200
    assert "unknown" in (await one.api("GET", f"/route?key={key}"))["reason"]


@each_engine
async def test_an_apps_cookie_is_learned_again_at_each_login_and_ends_at_logout(rig):
    one, two = await rig.cluster(2, await rig.apps("ABC"), sticky=SID)
    firsts = [await log_in(one.url) for _ in range(12)]
    renewed = None
    for cookie, backend in firsts:
        kept = renewed
        name, value = cookie.split("=")
        jar = f'theme=dark; X{name}=1; {name}=stale; {name}="{value}"'
        assert (await fetch(f"{two.url}/me", headers={"Cookie": jar})).backend == backend
        renewed, again = await log_in(two.url, headers={"Cookie": cookie})
        assert again == backend
        assert (await fetch(f"{one.url}/me", headers={"Cookie": renewed})).status == 200

    for scope in "Path=/other", "Path=/app", "Domain=old.test; Path=/", "":
        another = {"Set-Cookie": f"SID=; {scope}; Max-Age=0"}
        await fetch(f"{one.url}/app/reply", params=another, headers={"Cookie": kept})
    await fetch(f"{one.url}/logout", headers={"Cookie": renewed})
    await all_hold([two], 11)  # and the keys that were replaced do not count
    assert "hold" in (await two.api("GET", f"/route?key={kept}"))["reason"]
    assert "unknown" in (await two.api("GET", f"/route?key={renewed}"))["reason"]


async def test_a_frozen_peer_or_control_delays_no_more_than_a_few_responses(rig):
    one, two, three = cluster = await rig.cluster(3, await rig.apps("ABC"), sticky=MCP)
    users = Users([one.url, two.url])
    three.signal_all(signal.SIGSTOP)
    await users.arrive(50)
    assert await one.metric("sessions_unconfirmed_total") > 0
    three.signal_all(signal.SIGCONT)
    await agreed(cluster)
    users.urls = [three.url]
    await users.come_back()

    async def confirms_again():
        before = await one.metric("sessions_unconfirmed_total")
        await begin(one.url)
        return await one.metric("sessions_unconfirmed_total") == before

    await until(confirms_again)
    before = await one.metric("sessions_unconfirmed_total")
    os.kill(one.process.pid, signal.SIGSTOP)
    users.keys |= [await begin(one.url) for _ in range(20)]
    os.kill(one.process.pid, signal.SIGCONT)
    await one.until_metric("sessions_unconfirmed_total", before + 20)

    async def has_all():
        return await held(two) == await held(one) >= len(users.keys)

    await until(has_all)
    users.urls = [two.url]
    await users.come_back()
    assert users.lost == []


async def test_learned_sessions_outlast_a_file_that_was_reloaded_half_written(rig):
    a, b, c = await rig.apps("ABC")
    balancer = await rig.balancer([a, b, c], sticky=MCP)
    users = Users([balancer.url])
    await users.arrive(60)
    await balancer.reload(backends=[a.entry()], sticky=None)
    key, backend = next(iter(users.keys.items()))
    assert (await balancer.api("GET", f"/route?key={key}"))["backend"] == backend
    assert "secret" not in str(await balancer.api("GET", "/route?key=secret", expect=400))
    await users.come_back()
    assert await balancer.stop() == 0
    await balancer.start()
    await users.come_back()
    await balancer.reload(backends=[each.entry() for each in (a, b, c)], sticky=MCP)
    await users.come_back()
    assert users.lost == []


@pytest.mark.parametrize("before", [{"hold": "10m"}, {"by": "cookie"}], ids=["address", "cookie"])
@each_engine
async def test_sessions_are_kept_as_a_pool_takes_up_learning_and_then_our_cookie(rig, before):
    balancer, jars = await rig.balancer(await rig.apps("ABC"), sticky=before), []
    sources = addresses(20)

    async def browse(path, sources):
        for source, jar in zip(sources, jars, strict=True):
            reply = await fetch(balancer.url + path, source, cookies=jar)
            assert reply.status == 200
            jar |= (c.partition(";")[0].split("=") for c in reply.headers.getall("Set-Cookie", ()))

    jars += [{} for _ in sources]
    await browse("/login", sources)
    if "hold" in before:
        await all_hold([balancer], 20)
    await balancer.reload(sticky=SID)
    await browse("/me", sources)
    for jar in jars:
        jar.pop("stickylb_default", None)
    await browse("/me", addresses(20, block=2))
    assert await balancer.metric("sessions_unknown_total") == 0

    await balancer.reload(sticky={"by": "cookie"})
    await browse("/me", sources)
    assert all("stickylb_default" in jar for jar in jars)


async def test_a_file_cut_off_within_its_sticky_section_does_not_stop_the_learning(rig):
    one, two = cluster = await rig.cluster(2, await rig.apps("ABC"), sticky=MCP)
    await one.reload(sticky={"hold": "30m"})
    await agreed(cluster)
    users = Users([one.url, two.url])
    await users.arrive(30)
    assert users.lost == []


async def test_keys_that_never_come_back_give_way_in_a_full_table(rig):
    balancer = await rig.balancer(await rig.apps("ABC"), sticky=MCP | {"capacity": 50})
    users = Users([balancer.url])
    await users.arrive(20)
    for _ in range(100):
        await begin(balancer.url)
    for _ in range(20):  # one by one, or a key could give way before its first use
        await users.arrive(1)
    await users.come_back()
    assert (users.lost, await balancer.metric("sessions_evicted_total")) == ([], 90)
    (warning,) = await until(lambda: warnings(balancer))
    assert (warning["kind"], len(await balancer.until_logged("sticky.capacity"))) == ("full", 1)

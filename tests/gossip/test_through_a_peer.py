"""One balancer cannot reach a backend that the others can."""

import asyncio
import json
import ssl

import trustme

from stickylb import Ring
from tests.harness.balancers import QUICK_HEALTH, agreed, all_hold
from tests.harness.clients import addresses, fetch, placement, websocket
from tests.harness.members import until_everywhere
from tests.harness.namespaces import port_of
from tests.harness.waiting import until

# A path that drops packets is noticed only when probes have timed out.
HEALTH = QUICK_HEALTH | {"timeout": "3s"}


async def over_tls(app, directory):
    """Serve HTTPS, and give the entry for it."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("app.test").configure_cert(context)
    authority.cert_pem.write_to_path(directory / "ca.pem")
    await app.stop()
    await app.start(context)
    tls = {"ca": str(directory / "ca.pem"), "server_name": "app.test"}
    return app.entry(address=f"https://{app.address}", **tls)


async def assert_all_traffic_arrives(balancer, homes):
    assert await placement(balancer.url, list(homes)) == homes
    for name, client in {name: client for client, name in homes.items()}.items():
        reply = await fetch(balancer.url, client, "POST", data=bytes(500_000))
        assert (reply.backend, json.loads(reply.body)["size"]) == (name, 500_000)
        async with websocket(f"{balancer.url}/ws", client) as socket:
            await socket.send_str("hello")
            assert await socket.receive_str() == f"{name} hello"


async def test_a_balancer_dials_through_a_peer_until_its_own_path_works(network, rig):
    a, b, c = await rig.apps("ABC")
    backends = [a, await over_tls(b, rig.directory), c]
    balancers = rig.prepare_cluster(3, backends, health=HEALTH)
    cut_off, second, third = await asyncio.gather(*map(network.start, balancers))
    await agreed(balancers)
    ring = Ring(list("ABC"))
    homes = {client: ring.owner(client) for client in addresses(30)}

    async def detours():
        return [await cut_off.metric("detours_total", backend=name) for name in "ABC"]

    # From the first request on, before any probe has failed.
    network.block(cut_off, a.port, "drop")
    network.block(cut_off, b.port, "reject")
    await assert_all_traffic_arrives(cut_off, homes)
    for name in "AB":
        await cut_off.until_backend(name, through_peer=True)
        await until_everywhere(balancers, name, state="up")
    await assert_all_traffic_arrives(cut_off, homes)
    assert await placement(second.url, list(homes)) == homes
    assert [count > 0 for count in await detours()] == [True, True, False]
    await cut_off.until_logged("dialling through a peer", backend="A")

    # A peer that is stopping still gossips, but is passed over, and is let go of in good time.
    last_request = asyncio.create_task(fetch(f"{second.url}/wait"))
    await until(lambda: a.waiting + b.waiting + c.waiting)
    second.process.terminate()
    await second.until_logged("stopping")
    for _ in range(5):
        await assert_all_traffic_arrives(cut_off, homes)
    for app in a, b, c:
        app.release.set()
    assert (await last_request).status == 200
    while second.process.poll() is None:
        assert await placement(cut_off.url, list(homes)) == homes
        await asyncio.sleep(0.1)
    assert not second.logged("closing connections")
    assert await cut_off.metric("failovers_total") == 0

    network.heal()
    for name in "AB":
        await cut_off.until_backend(name, through_peer=False)
        await until(lambda name=name: cut_off.logged("can be reached again", backend=name))
    await cut_off.reload()  # returns once the workers have the latest snapshot
    before = await detours()
    await assert_all_traffic_arrives(cut_off, homes)
    assert await detours() == before

    # With no peer to go through, the next backend serves, also those who met a kept connection.
    for port in a.port, port_of(third):
        network.block(cut_off, port, protocols="tcp")
    others = Ring(list("BC"))
    assert await placement(cut_off.url, list(homes)) == {each: others.owner(each) for each in homes}
    assert await placement(third.url, list(homes)) == homes
    assert not [each for each in balancers if each.logged("backend is down")]


async def test_a_session_on_a_busy_backend_is_relayed_to_it(network, rig):
    apps = await rig.strained("A", threads=1) + await rig.apps("B")
    health = QUICK_HEALTH | {"timeout": "1s"}
    balancers = rig.prepare_cluster(2, apps, health=health, sticky={"hold": "10m"})
    cut_off, peer = await asyncio.gather(*map(network.start, balancers))
    await agreed(balancers)
    client = next(each for each in addresses(30) if Ring(list("AB")).owner(each) == "A")
    assert (await fetch(peer.url, client)).backend == "A"
    await all_hold(balancers, 1)

    async def keep_busy():
        while True:
            await fetch(f"{peer.url}/work?seconds=0.4", client)

    async def peer_finds_it_busy():
        votes = (await cut_off.backends())["A"]["votes"]
        return any(vote["node"] == "lb-2" and "answering" in vote["reason"] for vote in votes)

    load = [asyncio.create_task(keep_busy()) for _ in range(8)]
    await until(peer_finds_it_busy)
    network.block(cut_off, apps[0].port, "reject")
    assert (await fetch(cut_off.url, client)).backend == "A"
    await cut_off.until_metric("detours_total", 1, backend="A")
    for each in load:
        each.cancel()


async def test_a_tcp_connection_is_relayed_too(network, rig):
    apps = await rig.apps("AB")
    balancers = rig.prepare_cluster(3, apps, health=QUICK_HEALTH)
    for each in balancers:
        each.config["listen"] = [{"address": f"127.0.0.1:{each.port}", "tcp": "default"}]
    cut_off, *_ = await asyncio.gather(*map(network.start, balancers))
    await agreed(balancers)
    ring = Ring(list("AB"))
    homes = {client: ring.owner(client) for client in addresses(20)}

    network.block(cut_off, apps[0].port, "reject")
    await assert_all_traffic_arrives(cut_off, homes)
    await cut_off.until_backend("A", through_peer=True)
    await assert_all_traffic_arrives(cut_off, homes)
    assert await cut_off.metric("detours_total", backend="A") > 0
    assert await cut_off.metric("failovers_total") == 0

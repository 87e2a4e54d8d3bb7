"""Who the admin listener answers."""

import asyncio
import ssl

import trustme

from tests.harness.clients import fetch
from tests.harness.ports import free_port

TOKEN = "a-token-that-must-stay-secret"
DRAIN = "/api/pools/default/backends/A"


async def test_without_a_token_no_web_page_can_use_the_api(rig):
    balancer = await rig.balancer(await rig.apps("A"))
    host = f"127.0.0.1:{balancer.admin_port}"

    for headers in [
        {"Origin": "http://elsewhere.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Origin": f"http://{host}"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
        {"Host": "localhost.rebound.example", "Sec-Fetch-Site": "same-origin"},
        {"X-Forwarded-For": "203.0.113.7"},
    ]:
        for method, path in ("POST", "/api/reload"), ("DELETE", DRAIN), ("GET", "/api/status"):
            reply = await fetch(balancer.admin + path, method=method, headers=headers)
            assert reply.status == 403, (headers, path)
        for path in "/healthz", "/readyz", "/metrics":
            assert (await fetch(balancer.admin + path, headers=headers)).status == 200
    assert await balancer.metric("reloads_total") == 0
    assert list(await balancer.backends()) == ["A"]

    for headers in {"Origin": f"http://{host}"}, {"Host": "localhost:1"}, {"Host": "[::1]:9180"}:
        assert (await fetch(f"{balancer.admin}/api/status", headers=headers)).status == 200


async def test_a_token_is_needed_even_from_loopback_and_is_never_shown(rig):
    balancer = await rig.balancer(
        await rig.apps("A"), admin={"token": TOKEN}, log={"level": "debug"}
    )
    url = f"{balancer.admin}/api/status"

    for wrong in "", "Bearer", "Bearer wrong", f"Basic {TOKEN}", f"Bearer {TOKEN}x", "Bearer é":
        reply = await fetch(url, headers={"Authorization": wrong})
        assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
    right = await fetch(url, headers={"Authorization": f"bearer {TOKEN}", "Host": "lb.example"})
    assert right.status == 200

    reader, writer = await asyncio.open_connection("127.0.0.1", balancer.admin_port)
    writer.write(f"GET / HTTP/1.1\r\nAuthorization: Bearer {TOKEN}\0\r\n\r\n".encode())
    answer = await reader.read()
    writer.close()
    assert b" 400 " in answer
    assert await balancer.stop() == 0
    assert TOKEN not in balancer.log_text() + right.body.decode()


async def test_behind_the_proxy_protocol_and_tls_the_caller_is_the_headers(rig):
    authority, port, context = trustme.CA(), free_port(), ssl.create_default_context()
    authority.configure_trust(context)
    pem = str(rig.directory / "admin.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    tls = {"cert": pem, "key": pem}
    listen = {"address": f"127.0.0.1:{port}", "tls": tls, "proxy_protocol": True}
    await rig.balancer(await rig.apps("A"), admin={"listen": listen}, trusted_proxies=["127.0.0.1"])

    for caller, status in ("127.0.0.9", b" 200 "), ("203.0.113.7", b" 403 "):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"PROXY TCP4 {caller} 127.0.0.1 1 2\r\n".encode())
        await writer.start_tls(context, server_hostname="127.0.0.1")
        writer.write(b"GET /api/status HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert status in await reader.readline()
        writer.transport.abort()

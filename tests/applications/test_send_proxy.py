"""A real nginx that demands the PROXY protocol, behind a TCP listener."""

import subprocess

import pytest

from tests.harness.clients import addresses, fetch
from tests.harness.engines import each_engine
from tests.harness.ports import free_port
from tests.harness.tools import tool
from tests.harness.waiting import until

pytestmark = each_engine

NGINX = """
daemon off; master_process off; user root; pid nginx.pid; error_log stderr emerg;
events {{}}
http {{
    access_log off;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
    scgi_temp_path tmp; uwsgi_temp_path tmp;
    server {{
        listen 127.0.0.1:{0} proxy_protocol; listen 127.0.0.1:{1} proxy_protocol;
        return 200 "$proxy_protocol_addr $proxy_protocol_server_port $server_port";
    }}
}}
"""


@pytest.fixture
async def ports(tmp_path):
    ports = free_port(), free_port()
    (tmp_path / "nginx.conf").write_text(NGINX.format(*ports))
    command = [tool("nginx"), "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
    with subprocess.Popen(command) as nginx:
        try:
            await until((tmp_path / "nginx.pid").exists)
            yield ports
        finally:
            nginx.kill()


async def test_probes_and_clients_get_a_header_also_for_a_backend_that_is_added(rig, ports):
    backend = {"name": "A", "address": f"127.0.0.1:{ports[0]}", "send_proxy": True}
    balancer, (client,) = rig.prepare([backend], health={"path": "/"}), addresses(1)
    balancer.write(listen=[{"address": f"127.0.0.1:{balancer.port}", "tcp": "default"}])
    await balancer.start()
    await balancer.until_backend("A", state="up")
    assert (
        await fetch(balancer.url, client)
    ).body.decode() == f"{client} {balancer.port} {ports[0]}"

    await balancer.change("PUT", "B", {"address": f"127.0.0.1:{ports[1]}"})
    await balancer.until_backend("B", state="up")
    await balancer.change("PATCH", "A", {"draining": True})
    assert (
        await fetch(balancer.url, client)
    ).body.decode() == f"{client} {balancer.port} {ports[1]}"

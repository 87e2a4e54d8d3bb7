"""HAProxy, nginx and stickylb, each with ordinary settings and in front of a backend of its own."""

import socket
import subprocess
from contextlib import closing, contextmanager

from tests.differential.backend import Backend
from tests.differential.client import Client
from tests.harness.balancers import Balancer
from tests.harness.ports import free_port
from tests.harness.tools import tool
from tests.harness.wire import eventually

# Neither rival can call its backend down: HAProxy has no check, and nginx spares a lone server.
HAPROXY = """
global
    maxconn 50
defaults
    mode http
    timeout connect 60s
    timeout client 60s
    timeout server 60s
listen front
    bind 127.0.0.1:{port}
    server app 127.0.0.1:{backend}
"""
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr emerg;
events {{}}
http {{
    access_log off;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
    scgi_temp_path tmp; uwsgi_temp_path tmp;
    map $http_upgrade $connection_upgrade {{ default upgrade; '' close; }}
    server {{
        listen 127.0.0.1:{port};
        location / {{
            proxy_pass http://127.0.0.1:{backend};
            proxy_http_version 1.1;
            proxy_set_header Host $host;
            proxy_set_header Upgrade $http_upgrade;
            proxy_set_header Connection $connection_upgrade;
        }}
    }}
}}
"""


def haproxy(directory):
    file = directory / "haproxy.cfg"
    return _rival([tool("haproxy"), "-db", "-f", file], file, HAPROXY)


def nginx(directory):
    file = directory / "nginx.conf"
    return _rival([tool("nginx"), "-p", directory, "-c", file, "-e", "stderr"], file, NGINX)


@contextmanager
def _rival(command, file, template):
    port = free_port()

    def is_listening():
        assert process.poll() is None, f"{command[0]} has exited"
        with socket.socket() as sock:
            return sock.connect_ex(("127.0.0.1", port)) == 0

    with closing(Backend()) as backend:
        file.write_text(template.format(port=port, backend=backend.port))
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
            try:
                eventually(is_listening)
                yield Client(port, backend)
            finally:
                process.kill()


@contextmanager
def stickylb(directory, engine):
    def is_ready():
        assert balancer.process.poll() is None, balancer.log_text()
        backend.step(0)  # The first probe waits for the backend to close its side.
        return balancer.logged("ready", level="info")

    with closing(Backend()) as backend:
        balancer = Balancer(
            directory,
            engine=engine,
            backends=[f"127.0.0.1:{backend.port}"],
            health={"interval": "1h", "timeout": "30s", "fall": 100},
            timeouts={"connect": "30s"},
        )
        balancer.launch()
        try:
            eventually(is_ready)
            yield Client(balancer.port, backend, nudges=engine == "native")
        finally:
            balancer.kill()
    assert "Traceback" not in balancer.log_text(), balancer.log_text()[-20000:]

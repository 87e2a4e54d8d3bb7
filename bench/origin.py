"""The backends: one nginx, or one WebSocket echo server, on the load core."""

import http.client
import json
import ssl
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from bench.rig import Fault, Rig

SIZES = {"/small": 1 << 10, "/large": 1 << 20, "/huge": 1 << 30}
# It lies under /small so that any route which takes the load takes this too.
WHICH = "/small/backend"


def get(
    address: str,
    path: str,
    tls: ssl.SSLContext | None = None,
    headers: Mapping[str, str] | None = None,
    timeout: float = 10,
) -> bytes:
    return ask(address, "GET", path, None, tls, headers, timeout)


def ask(
    address: str,
    method: str,
    path: str,
    document: object = None,
    tls: ssl.SSLContext | None = None,
    headers: Mapping[str, str] | None = None,
    timeout: float = 10,
) -> bytes:
    """One request, with `document` as its JSON body. Any status but 200 is a Fault."""
    sent = None if document is None else json.dumps(document)
    fields = {**({"Content-Type": "application/json"} if sent else {}), **(headers or {})}
    connection = (
        http.client.HTTPSConnection(address, timeout=timeout, context=tls)
        if tls
        else http.client.HTTPConnection(address, timeout=timeout)
    )
    with closing(connection):
        try:
            connection.request(method, path, sent, fields)
            response = connection.getresponse()
            body = response.read()
        except http.client.HTTPException as error:
            raise Fault(f"{method} {path}: {error!r}") from error
    if response.status != 200:
        raise Fault(f"{method} {path}: status {response.status}, {body[:200]!r}")
    return body


def reached(
    address: str, headers: Mapping[str, str], tls: ssl.SSLContext | None = None, query: str = ""
) -> tuple[str, str]:
    """The backend of `http_origin` that a request reaches, and the X-Forwarded-For that it gets."""
    backend, _, forwarded = get(address, WHICH + query, tls, headers).decode().partition(" ")
    return backend, forwarded


def nginx_command(
    program: str,
    directory: Path,
    http_block: str,
    forwarded_for: str = "$proxy_add_x_forwarded_for",
    preamble: str = "",
) -> list[object]:
    """Writes the configuration of a one-worker nginx that keeps to `directory`."""
    temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    file = directory / "nginx.conf"
    file.write_text(f"""
        {preamble}
        daemon off;
        worker_processes 1;
        pid {directory}/pid;
        error_log stderr;
        events {{ worker_connections 10000; }}
        http {{
            access_log off;
            keepalive_requests 1000000000;
            {" ".join(f"{name}_temp_path {directory}/{name};" for name in temporary)}
            map $http_upgrade $connection_upgrade {{ default upgrade; "" ""; }}
            proxy_http_version 1.1;
            proxy_set_header Host $http_host;
            proxy_set_header Upgrade $http_upgrade;
            proxy_set_header Connection $connection_upgrade;
            proxy_set_header X-Forwarded-For {forwarded_for};
            proxy_set_header X-Forwarded-Proto $scheme;
            proxy_set_header X-Forwarded-Host $http_host;
            {http_block}
        }}
    """)
    return [program, "-e", "stderr", "-p", directory, "-c", file]


@contextmanager
def http_origin(
    rig: Rig, count: int = 4, echo: str | None = None, events: str | None = None
) -> Iterator[list[str]]:
    """Yields the addresses of `count` backends. They pass /ws to `echo`, /events to `events`."""
    directory = rig.directory()
    for path in ("/large", "/huge"):
        with open(f"{directory}{path}", "wb") as sparse:
            sparse.truncate(SIZES[path])
        Path(sparse.name).chmod(0o644)
    backends = [f"127.0.0.1:{rig.free_port()}" for _ in range(count)]
    listens = "\n".join(f"listen {backend} backlog=4096;" for backend in backends)
    stream = f"location = /events {{ proxy_pass http://{events}; proxy_buffering off; }}"
    server = f"""
        server {{
            {listens}
            root {directory};
            sendfile on;
            open_file_cache max=8;
            location = /small {{ return 200 {"x" * SIZES["/small"]}; }}
            location = /health {{ return 200 "for $http_x_forwarded_for"; }}
            location = {WHICH} {{ return 200 "127.0.0.1:$server_port $http_x_forwarded_for"; }}
            # `return` would answer before the body is in; proxy_pass reads it all first.
            location = /upload {{
                client_body_buffer_size 1m;
                proxy_pass http://{backends[0]}/health;
            }}
            {f"location = /ws {{ proxy_pass http://{echo}; }}" if echo else ""}
            {stream if events else ""}
        }}
    """
    with rig.start(nginx_command("nginx", directory, server), rig.load_core) as process:
        process.wait_until(lambda: get(backends[-1], "/health"), "the origin")
        yield backends


@contextmanager
def echo_origin(rig: Rig) -> Iterator[list[str]]:
    """Yields the addresses of four backends that echo WebSocket messages, or bare ones."""
    ports = [rig.free_port() for _ in range(4)]
    backends = [f"127.0.0.1:{port}" for port in ports]
    with rig.start([sys.executable, "-m", "bench.websocket", *ports], rig.load_core) as process:
        process.wait_until(lambda: get(backends[-1], "/health"), "the echo origin")
        yield backends

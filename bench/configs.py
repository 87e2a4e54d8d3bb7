"""Each proxy's configuration. A function here writes the files and returns the command.

All get the same job: one thread, a hash of the client's address, kept-alive backend connections,
X-Forwarded-For, an HTTP probe of each backend every second, and metrics. None logs requests,
compresses, buffers on disk or calls out. JSON is written where YAML is read, being a subset.
"""

import json
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from bench.origin import nginx_command
from bench.rig import Proxy

POOL = 256  # idle connections kept per backend: more than any load here has open


@dataclass(frozen=True)
class Setup:
    backends: list[str]
    certificate: Path | None = None
    scrape_every: float = 1.0
    trust_forwarded: bool = False  # 127.0.0.1 may name the client in X-Forwarded-For
    tcp: bool = False  # relay bytes, and not HTTP; for stickylb, HAProxy and nginx
    max_headers: int | None = None  # for HAProxy, the only one whose default is too low
    bulk: bool = False  # tune HAProxy and nginx for large replies
    # These are for stickylb, HAProxy and nginx.
    http2: bool = False  # offer it by ALPN
    by_query: str | None = None  # hash this parameter, and not the client's address
    # These are for stickylb and HAProxy, which of `sticky` reads only `by: cookie`.
    max_requests: int | None = None  # at each backend of the first pool
    sticky: dict[str, object] | None = None
    pools: dict[str, list[str]] = field(default_factory=dict)  # the backends of each further one
    routes: list[dict[str, str]] = field(default_factory=list)  # for HAProxy, by path alone
    # The rest are for stickylb alone.
    backups: list[str] = field(default_factory=list)
    limits: dict[str, object] | None = None
    ring: dict[str, object] | None = None
    cluster: dict[str, object] | None = None
    workers: int = 1
    probe_interval: str = "1s"
    more: dict[str, object] = field(default_factory=dict)  # further keys of the file


@dataclass(frozen=True)
class Place:
    proxy: Proxy
    directory: Path
    address: str
    admin: str  # serves /metrics

    @property
    def program(self) -> str:
        return self.proxy.program

    def write(self, name: str, content: object) -> Path:
        file = self.directory / name
        file.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
        return file


def stickylb(place: Place, setup: Setup) -> list[object]:
    config: dict[str, object] = {
        **place.proxy.settings,
        "listen": place.address,
        "workers": setup.workers,
        "backends": setup.backends,
        "health": {"path": "/health", "interval": setup.probe_interval},
        "admin": {"listen": place.admin},
        "state_dir": str(place.directory / "state"),
    }
    if setup.max_requests:
        config["backends"] = [
            {"address": each, "max_requests": setup.max_requests, "backup": each in setup.backups}
            for each in setup.backends
        ]
    if setup.certificate:
        tls = {"cert": str(setup.certificate), "key": str(setup.certificate)}
        http2 = {"http2": True} if setup.http2 else {}
        config["listen"] = [{"address": place.address, "tls": tls, **http2}]
    if setup.tcp:
        config["listen"] = [{"address": place.address, "tcp": "default"}]
    if setup.trust_forwarded:
        config["trusted_proxies"] = ["127.0.0.1"]
    if setup.routes:
        config["pools"] = {name: {"backends": own} for name, own in setup.pools.items()}
        config["routes"] = setup.routes
    sections = {"sticky": setup.sticky, "ring": setup.ring, "cluster": setup.cluster}
    sections["limits"] = setup.limits
    if setup.by_query:
        sections["sticky"] = {"by": f"query:{setup.by_query}", **(setup.sticky or {})}
    config |= {name: section for name, section in sections.items() if section} | setup.more
    return [place.program, "-m", "stickylb", "run", "-c", place.write("lb.yaml", config)]


def haproxy(place: Place, setup: Setup) -> list[object]:
    by_cookie = (setup.sticky or {}).get("by") == "cookie"

    def servers(backends: list[str], cap: int | None = None) -> str:
        return "\n".join(
            f"server b{i} {backend} check inter 1s maxconn {cap or 0} {f'cookie b{i}' * by_cookie}"
            for i, backend in enumerate(backends)
        )

    routes = (
        f"use_backend {each['pool']} if {{ path_beg {each['path']} }}" for each in setup.routes
    )
    pools = (f"backend {name}\n{servers(own)}" for name, own in setup.pools.items())
    elsewhere = " ".join(f"!{{ path_beg {each['path']} }}" for each in setup.routes)
    # Its queues have no bound of their own, so it gets the one that ours has by default.
    bound = f"http-request deny deny_status 503 if {{ queue(app) ge 1000 }} {elsewhere}"
    further = "\n".join((*[bound] * bool(setup.max_requests), *routes, *pools))
    balance = "balance leastconn\ncookie SRV insert indirect" if by_cookie else "balance source"
    if setup.by_query:
        balance = f"balance url_param {setup.by_query}"
    tls = f"ssl crt {setup.certificate} {'alpn h2,http/1.1' * setup.http2}"
    # `set-src` would make `forwardfor` append the client again, and not the peer.
    by_forwarded = """
        http-request set-var(txn.client) src
        http-request set-var(txn.client) req.hdr_ip(x-forwarded-for,-1) if { src 127.0.0.1 }
        balance hash var(txn.client)
    """
    http = f"""
        http-reuse always
        option forwardfor
        {"option splice-response" * setup.bulk}
    """
    config = f"""
        global
            nbthread 1
            maxconn 5000
            {f"tune.http.maxhdr {setup.max_headers}" if setup.max_headers else ""}
        defaults
            mode http
            timeout connect 2s
            timeout client 75s
            timeout server 60s
            timeout tunnel 1h
            timeout queue 30s
        frontend metrics
            bind {place.admin}
            http-request use-service prometheus-exporter
        listen app
            bind {place.address} {tls if setup.certificate else ""}
            {by_forwarded if setup.trust_forwarded else balance}
            hash-type consistent
            {"mode tcp" if setup.tcp else http}
            option httpchk GET /health
            {servers(setup.backends, setup.max_requests)}
            {further}
    \n"""
    return [place.program, "-db", "-f", place.write("haproxy.cfg", config)]


def nginx(place: Place, setup: Setup) -> list[object]:
    """Open-source nginx has no probes, and stub_status is all it has for metrics."""
    servers = " ".join(f"server {backend};" for backend in setup.backends)
    status = f"server {{ listen {place.admin}; location / {{ stub_status; }} }}"
    if setup.tcp:
        stream = f"""
            {nginx_stream_loader(place.program)}
            stream {{
                upstream app {{ hash $remote_addr consistent; {servers} }}
                server {{ listen {place.address} backlog=4096; proxy_pass app; }}
            }}
        """
        return nginx_command(place.program, place.directory, status, preamble=stream)
    tls = f"""
        ssl_protocols TLSv1.2 TLSv1.3;
        ssl_certificate {setup.certificate};
        ssl_certificate_key {setup.certificate};
    """
    options = ["ssl"] * bool(setup.certificate) + ["http2"] * setup.http2
    http_block = f"""
        upstream app {{
            hash {f"$arg_{setup.by_query}" if setup.by_query else "$remote_addr"} consistent;
            {servers}
            keepalive {POOL};
            keepalive_requests 1000000000;
        }}
        server {{
            listen {place.address} backlog=4096 {" ".join(options)};
            {tls if setup.certificate else ""}
            location / {{
                proxy_pass http://app;
                proxy_request_buffering off;
                proxy_max_temp_file_size 0;
                # The default would move a large body 4 KiB at a time.
                proxy_buffers 8 {"128k" if setup.bulk else "32k"};
            }}
        }}
        {status}
    """
    if not setup.trust_forwarded:
        return nginx_command(place.program, place.directory, http_block)
    # With realip, $proxy_add_x_forwarded_for would append the client again, and not the peer.
    realip = """
        set_real_ip_from 127.0.0.1;
        real_ip_header X-Forwarded-For;
        map $http_x_forwarded_for $with_peer {
            "" $realip_remote_addr;
            default "$http_x_forwarded_for, $realip_remote_addr";
        }
    """
    return nginx_command(place.program, place.directory, realip + http_block, "$with_peer")


def nginx_stream_loader(program: str) -> str | None:
    """The directive that loads the stream module: empty if it is built in, None if it is absent."""
    build = subprocess.run([program, "-V"], capture_output=True, text=True).stderr
    if "--with-stream" in build.split():
        return ""
    modules = re.search(r"--modules-path=(\S+)", build)
    if modules and (module := Path(modules[1], "ngx_stream_module.so")).exists():
        return f"load_module {module};"
    return None


def traefik(place: Place, setup: Setup) -> list[object]:
    entry_point: dict[str, object] = {"address": place.address}
    shares = {"PathPrefix(`/`)": setup.backends}
    if setup.trust_forwarded:
        entry_point["forwardedHeaders"] = {"trustedIPs": ["127.0.0.1"]}
        shares = _by_last_digit(setup.backends)
    routers, services = {}, {}
    for number, (rule, backends) in enumerate(shares.items()):
        name = f"app{number}"
        router = {"rule": rule, "entryPoints": ["app"], "service": name}
        routers[name] = router | ({"tls": {}} if setup.certificate else {})
        balancer = {
            "strategy": "hrw",  # rendezvous hashing of the client's address
            "servers": [{"url": f"http://{backend}"} for backend in backends],
            "healthCheck": {"path": "/health", "interval": "1s", "timeout": "1s"},
        }
        services[name] = {"loadBalancer": balancer}
    routes: dict[str, object] = {"http": {"routers": routers, "services": services}}
    if setup.certificate:
        pair = {"certFile": str(setup.certificate), "keyFile": str(setup.certificate)}
        routes["tls"] = {"stores": {"default": {"defaultCertificate": pair}}}
    config = {
        "global": {"checkNewVersion": False, "sendAnonymousUsage": False},
        "entryPoints": {"app": entry_point, "metrics": {"address": place.admin}},
        "metrics": {"prometheus": {"entryPoint": "metrics"}},
        "serversTransport": {"maxIdleConnsPerHost": POOL},
        "providers": {"file": {"filename": str(place.write("routes.yml", routes))}},
    }
    return [place.program, f"--configFile={place.write('traefik.yml', config)}"]


def _by_last_digit(backends: list[str]) -> dict[str, list[str]]:
    """Traefik's rules for placing by X-Forwarded-For, which a file cannot make `hrw` hash.

    Traefik tries the longest rule first, so the first backend takes what the others leave.
    """
    shares = {"PathPrefix(`/`)": backends[:1]}
    for number, backend in enumerate(backends[1:], 1):
        digits = "0123456789"[number :: len(backends)]
        shares[f"HeaderRegexp(`X-Forwarded-For`, `[{digits}]$`)"] = [backend]
    return shares


def caddy(place: Place, setup: Setup) -> list[object]:
    def server(address: str, handler: object) -> dict[str, object]:
        return {
            "listen": [address],
            "protocols": ["h1"],
            "automatic_https": {"disable": True},
            "routes": [{"handle": [handler]}],
        }

    proxy: dict[str, object] = {
        "handler": "reverse_proxy",
        "upstreams": [{"dial": backend} for backend in setup.backends],
        "load_balancing": {"selection_policy": {"policy": "ip_hash"}},
        "health_checks": {"active": {"uri": "/health", "interval": "1s", "timeout": "1s"}},
        "transport": {
            "protocol": "http",
            "compression": False,
            "keep_alive": {"max_idle_conns_per_host": POOL},
        },
    }
    if setup.trust_forwarded:
        # `client_ip_hash` needs Caddy 2.7. This policy is a rendezvous hash too.
        policy = {"policy": "header", "field": "X-Forwarded-For"}
        proxy |= {"trusted_proxies": ["127.0.0.1"], "load_balancing": {"selection_policy": policy}}
    app = server(place.address, proxy) | {"metrics": {}}
    # With no `pki` app and no automatic HTTPS, there is no local authority to install.
    tls: dict[str, object] = {"disable_ocsp_stapling": True, "session_tickets": {}}
    if setup.certificate:
        app["tls_connection_policies"] = [{}]
        pair = {"certificate": str(setup.certificate), "key": str(setup.certificate)}
        tls["certificates"] = {"load_files": [pair]}
    servers = {"app": app, "metrics": server(place.admin, {"handler": "metrics"})}
    config = {
        "admin": {"disabled": True, "config": {"persist": False}},
        "logging": {"logs": {"default": {"level": "ERROR"}}},
        "storage": {"module": "file_system", "root": str(place.directory)},
        "apps": {"http": {"servers": servers}, "tls": tls},
    }
    return [place.program, "run", "--config", place.write("caddy.json", config)]


CONFIGS: dict[str, Callable[[Place, Setup], list[object]]] = {
    config.__name__: config for config in (stickylb, haproxy, nginx, traefik, caddy)
}

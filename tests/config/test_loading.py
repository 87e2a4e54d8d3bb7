"""What a good file means."""

import os
import socket

import pytest

from stickylb.config import loading
from stickylb.config.machine import cpus
from stickylb.settings import (
    Admin,
    Backend,
    Certificate,
    Cluster,
    Cookie,
    Discovery,
    Headers,
    Health,
    Listener,
    Placement,
    Pool,
    Route,
    Settings,
    Sticky,
)

SECRET = "s" * 32


def test_the_smallest_file_has_the_defaults_of_settings(load):
    pool = Pool((Backend("127.0.0.1:9001", "127.0.0.1:9001"),))
    assert load("") == Settings({"default": pool}, "/home/lb/.local/state/stickylb")
    assert load("backends: [dns: a:1]").pools["default"].discoveries == (Discovery("a:1"),)


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("", "health:\nring:\nsticky: {cookie: }\nadmin:\npools:\nroutes:\nheaders: {request: }"),
        ("", "sticky: {hold: off, cookie: {secure: Auto, max_age: false}}\nlimits: {body: null}"),
        ("", "---\nworkers: ${UNSET:-}\nadmin: {token: ''}"),
        ("workers: 2", "workers: '2'"),
        ("sticky: {capacity: 2000000}", "sticky: {capacity: 2_000_000}"),
        ("sticky: {hold: 5400}", "sticky: {hold: 1h30m}"),
        ("log: {access: true, level: debug}", "log: {access: Yes, level: DEBUG}"),
        ("log: {access: true}", "log: {access: 'on'}"),
        ("listen: localhost:80", "listen: [{address: ' LocalHost:80 '}]"),
        ("listen: 80", "listen: :80"),
        ("listen: [80, 81]", "listen: 80, 81"),
        ("backends: [a:1, b:1]", "backends: a:1,b:1"),
        ("sticky: {by: header:x-user}", "sticky: {by: 'Header: X-User'}"),
        (b"backends:\n  - a:1\n", b"\xef\xbb\xbfbackends:\r\n  - a:1\r\n---\r\n"),
    ],
)
def test_spellings_of_one_file(load, clean, typed):
    assert load(typed) == load(clean)


def test_backends(load, pems, tmp_path):
    pool = load("""
        backends:
          - HTTP://App.Internal/
          - "[0::1]:9001"
          - unix:run/app.sock
          - {name: 007, address: a:1, weight: 0.5, draining: yes}
          - {name: <b>Web</b>, address: https://a, ca: ca.pem, server_name: A.localhost}
          - {dns: https://app:9003, weight: 2, refresh: 100ms}
    """).pools["default"]
    unix, ca = f"unix:{tmp_path}/run/app.sock", f"{tmp_path}/ca.pem"
    assert pool.backends == (
        Backend("app.internal:80", "HTTP://App.Internal/"),
        Backend("[::1]:9001", "[0::1]:9001"),
        Backend(unix, unix),
        Backend("007", "a:1", 0.5, draining=True),
        Backend("<b>Web</b>", "https://a", ca=ca, server_name="a.localhost"),
    )
    assert pool.discoveries == (Discovery("https://app:9003", 2, 0.1),)


def test_listeners(load, pems, tmp_path):
    settings = load("""
        listen:
          - {address: 0.0.0.0:80, redirect: https}
          - "[::]:80"
          - address: 443
            proxy_protocol: true
            tls: [{cert: a.pem, key: a.key}, {cert: b.pem, key: b.key}]
        trusted_proxies: 10.1.2.3/8, ::ffff:192.0.2.1, 2001:DB8::1/32, 10.0.0.0/8
        admin: {listen: {address: 9180, tls: {cert: a.pem, key: a.key}}, token: 1e5}
    """)
    a, b = (Certificate(f"{tmp_path}/{name}.pem", f"{tmp_path}/{name}.key") for name in "ab")
    assert settings.listeners == (
        Listener("0.0.0.0", 80, redirect=True),
        Listener("::", 80),
        Listener("", 443, (a, b), proxy_protocol=True),
    )
    assert settings.trusted_proxies == ("10.0.0.0/8", "192.0.2.1/32", "2001:db8::/32")
    assert settings.admin == Admin(Listener("", 9180, (a,)), "1e5")


def test_pools_inherit_key_by_key(load):
    pools = load("""
        ring: {vnodes: 100}
        sticky: {hold: 1m, ipv4_prefix: 24, cookie: {name: lb, secure: true}}
        health: {path: /up, status: [2xx, 401, 500-503], fall: 5}
        pools:
          chat: {backends: a:1, sticky: {cookie: {secure: auto}}, health: {rise: 1}}
          old: {backends: b:1, ring: {layout: nginx}, sticky: {hold: off}, health: {path: null}}
        routes: [{path: /chat, pool: chat}, {pool: old}]
    """).pools
    assert list(pools) == ["chat", "old"]
    chat, old = pools.values()
    assert chat.ring == Placement(100)
    assert chat.sticky == Sticky(hold=60, ipv4_prefix=24, cookie=Cookie("lb"))
    assert chat.health == Health("/up", None, ((200, 299), (401, 401), (500, 503)), fall=5, rise=1)
    assert old.ring == Placement(layout="nginx")
    assert old.sticky == Sticky(cookie=Cookie("lb", secure=True))
    assert old.health == Health(fall=5)


def test_the_default_pool_may_stand_among_the_pools(load):
    assert load("pools: {default: {backends: a:1}}") == load("backends: a:1")


def test_routes_have_one_spelling(load):
    assert load("""
        routes:
          - {host: "*.Example.COM.", path: /Chat/, pool: default}
          - {host: example.com:8080, pool: default}
          - {host: "*", path: /, pool: default}
    """).routes == (
        Route("default", "*.example.com", "/Chat"),
        Route("default", "example.com"),
        Route("default"),
    )


def test_header_values_keep_their_text(load):
    headers = load("headers: {request: {Host: a}, response: {X-V: 1.10, X-B: true, Server: }}")
    assert headers.headers == Headers({"Host": "a"}, {"X-V": "1.10", "X-B": "true", "Server": None})


def test_anchors_and_merge_keys(load):
    backends = (
        load("""
        backends:
          - &heavy {address: a:1, weight: 3}
          - &leaving {address: b:1, weight: 2, draining: true}
          - {address: c:1, <<: [*heavy, *leaving]}
    """)
        .pools["default"]
        .backends
    )
    assert backends[2] == Backend("c:1", "c:1", 3, draining=True)


def test_variables_expand_once(load):
    text = "headers:\n  request:\n    X: ${A} ${EMPTY:-b} ${UNSET:-c:d} $${A} $5 ${RAW}"
    settings = load(text, A="a", EMPTY="", RAW="${A} #: [")
    assert settings.headers.request["X"] == "a b c:d ${A} $5 ${A} #: ["


@pytest.mark.parametrize("text", ["cluster:", "cluster: {}"])
def test_a_bare_cluster_has_the_defaults(load, text):
    assert load(text).cluster == Cluster(socket.gethostname())


def test_cluster(load):
    text = """
        cluster:
          node: lb-1
          listen: 7000
          advertise: ${IP}
          peers: ${PEERS}
          secret:
            - ${NEW}
            - ${OLD:-}
    """
    settings = load(text, IP="2001:db8::1", PEERS="LB-2, lb-3:7001,lb-2:7000,", NEW=SECRET + "\n")
    peers = ("lb-2:7000", "lb-3:7001")
    assert settings.cluster == Cluster(
        "lb-1", "stickylb", Listener("", 7000), "[2001:db8::1]:7000", peers, (SECRET,)
    )


@pytest.mark.parametrize(
    ("text", "environ", "expected"),
    [
        ("state_dir: /own", {"STATE_DIRECTORY": "/a"}, "/own"),
        ("state_dir: ~/own", {}, "/home/lb/own"),
        ("", {"STATE_DIRECTORY": "/a:/b", "XDG_STATE_HOME": "/x"}, "/a"),
        ("", {"XDG_STATE_HOME": "/x"}, "/x/stickylb"),
        ("", {"XDG_STATE_HOME": "relative"}, "/home/lb/.local/state/stickylb"),
    ],
)
def test_state_dir(load, text, environ, expected):
    assert load(text, **environ).state_dir == expected


def test_paths_are_relative_to_the_file_and_nothing_is_made(tmp_path):
    (tmp_path / "lb.yaml").write_text("{backends: a:1, state_dir: state}")
    assert loading.load(tmp_path / "lb.yaml").state_dir == f"{tmp_path}/state"
    assert os.listdir(tmp_path) == ["lb.yaml"]


def test_loading_opens_no_socket_and_resolves_no_name(load, monkeypatch):
    for function in ("socket", "getaddrinfo", "gethostbyname", "getfqdn"):
        monkeypatch.delattr(socket, function)
    text = "{backends: [localhost:1, dns: localhost:2], cluster: {peers: localhost}}"
    assert load(text).cluster.peers == ("localhost:7946",)


def test_workers_auto(load):
    assert load("workers: auto").workers == min(cpus(), 256)


@pytest.mark.parametrize(
    ("own", "parent", "expected"),
    [("max", "max", 8), ("250000", "max", 3), ("400000", "50000", 1), ("9900000", "max", 8)],
)
def test_cpus_keep_to_the_tightest_quota(tmp_path, monkeypatch, own, parent, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    for path, text in {
        "proc/self/cgroup": "0::/slice/unit\n",
        "sys/fs/cgroup/slice/cpu.max": f"{parent} 100000\n",
        "sys/fs/cgroup/slice/unit/cpu.max": f"{own} 100000\n",
    }.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    assert cpus(tmp_path) == expected

"""Listeners that pass raw bytes, and the pools that they lead to."""

import pytest

from stickylb.config import warnings
from stickylb.settings import Backend, Certificate, Discovery, Health, Listener, Placement, Sticky
from tests.cli.running import cli

TCP = "{address: 6379, tcp: cache}"
TCP_DEFAULT = "{address: 6379, tcp: default}"
FOR_HTTP = """
sticky: {by: cookie:SID, learn: true, place: least_requests, hold: 1m, cookie: {name: lb}}
health: {path: /healthz, host: app.test, status: 204, interval: 2s}
"""


def with_cache(top="", own="", listen=f"80, {TCP}"):
    return f"listen: [{listen}]\nbackends: a:1\npools: {{cache: {{backends: b:1, {own}}}}}\n{top}"


def test_a_tcp_listener_names_a_pool_which_then_needs_no_route(load, pems, tmp_path):
    entry = "{address: 6379, tcp: cache, proxy_protocol: true, tls: {cert: a.pem, key: a.key}}"
    settings = load(with_cache("trusted_proxies: 10.0.0.1", listen=entry))
    pair = Certificate(f"{tmp_path}/a.pem", f"{tmp_path}/a.key")
    assert settings.listeners == (Listener("", 6379, (pair,), proxy_protocol=True, tcp="cache"),)
    assert list(settings.pools) == ["default", "cache"]


def test_a_pool_that_nothing_leads_to_is_told_of_both_ways(faults):
    [fault] = faults(with_cache(listen="80"))
    assert "`routes: [{path: /cache, pool: cache}]`, or give a listener `tcp: cache`" in fault


def test_send_proxy_is_for_a_backend_and_for_a_dns_entry(load):
    text = "backends: [{address: a:1, send_proxy: yes}, {dns: b:1, send_proxy: true}, c:1]"
    pool = load(text).pools["default"]
    assert pool.backends == (Backend("a:1", "a:1", send_proxy=True), Backend("c:1", "c:1"))
    assert pool.discoveries == (Discovery("b:1", send_proxy=True),)


def test_a_pool_that_gets_only_tcp_inherits_all_but_what_is_for_http(load):
    pools = load(with_cache(FOR_HTTP + "ring: {vnodes: 9}")).pools
    cache = pools["cache"]
    assert (cache.sticky, cache.health) == (Sticky(hold=60), Health(interval=2))
    assert cache.ring == Placement(9)
    assert (pools["default"].sticky.learn, pools["default"].health.path) == (True, "/healthz")


def test_it_may_set_a_health_path_itself(load):
    cache = load(with_cache(FOR_HTTP, "health: {path: /up}")).pools["cache"]
    assert cache.health == Health("/up", interval=2)


@pytest.mark.parametrize(
    ("top", "own", "placement"),
    [
        ("by: none, place: least_requests", "", "least_requests"),
        ("by: cookie", "by: none, place: least_requests", "least_requests"),
        ("by: cookie, place: least_requests", "by: none", "random"),
        ("by: cookie, cookie: {place: ip}", "by: none", "random"),
    ],
)
def test_it_may_be_sticky_by_none(load, top, own, placement):
    sticky = load(with_cache(f"sticky: {{{top}}}", f"sticky: {{{own}}}")).pools["cache"].sticky
    assert (sticky.by, sticky.placement) == ("none", placement)


@pytest.mark.parametrize("by", ["cookie", "cookie:S", "header:k", "query:k", "path:/{key}"])
def test_its_own_key_must_be_one_that_a_connection_has(faults, by):
    assert faults(with_cache(own=f"sticky: {{by: '{by}'}}")) == [
        "lb.yaml:3: pools.cache.sticky.by: only tcp listeners lead to pool cache, and a TCP "
        f"connection has no {by.partition(':')[0]}; write `by: ip` or `by: none`"
    ]


def test_a_pool_that_a_route_also_names_inherits_everything(load):
    pools = load(with_cache(FOR_HTTP + "routes: [{path: /c, pool: cache}]")).pools
    assert pools["cache"].sticky == pools["default"].sticky
    assert pools["cache"].health == pools["default"].health


def test_a_route_with_a_fault_does_not_make_its_pool_one_for_tcp(faults):
    [fault] = faults(with_cache("routes: [{path: /c, pool: cach}]", "sticky: {by: cookie}"))
    assert "no pool is named cach" in fault


@pytest.mark.parametrize(
    "default", ["backends: a:1\npools: {", "pools: {default: {backends: a:1},"]
)
@pytest.mark.parametrize(
    ("listen", "route", "gets_http"),
    [
        ("80", "path: /web, pool: web", True),
        ("{address: 80, redirect: https}", "host: web.test, pool: web", True),
        ("80", "pool: web", False),
        ("80", "host: '*', path: /, pool: web", False),
        ("{address: 80, tcp: default}", "path: /web, pool: web", False),
    ],
)
def test_the_default_pool_gets_only_tcp_if_no_request_is_left_for_it(
    load, default, listen, route, gets_http
):
    text = f"{default} web: {{backends: b:1}}}}\nlisten: [{listen}, {TCP_DEFAULT}]"
    pools = load(f"{text}\nroutes: [{{{route}}}]{FOR_HTTP}").pools
    found = [(pool.sticky.by, pool.health.path) for pool in (pools["default"], pools["web"])]
    for_http = ("cookie:SID", "/healthz")
    assert found == [for_http if gets_http else ("ip", None), for_http]


def test_with_no_pool_for_http_the_top_level_keys_are_the_default_pools_own(load, faults):
    pools = load(
        with_cache("health: {path: /up}", listen=f"{TCP_DEFAULT}, {{address: 1, tcp: cache}}")
    ).pools
    assert (pools["default"].health.path, pools["cache"].health.path) == ("/up", None)
    [fault] = faults(f"listen: {TCP_DEFAULT}\nsticky:\n  by: cookie")
    assert fault.startswith("lb.yaml:3: sticky.by: only tcp listeners lead to pool default")


@pytest.mark.parametrize("entry", ["address: b:1", "dns: b:1"])
@pytest.mark.parametrize(
    ("listen", "expected"),
    [
        (TCP_DEFAULT, None),
        (f"80, {TCP_DEFAULT}", "HTTP requests reach the pool too"),
        ("80", "no tcp listener names the pool"),
    ],
)
def test_send_proxy_is_doubted_unless_the_pool_gets_only_tcp(load, entry, listen, expected):
    settings = load(f"listen: [{listen}]\nbackends: [a:1, {{{entry}, send_proxy: true}}]")
    doubts = [doubt.split(", ")[:2] for doubt in warnings.about(settings)]
    assert doubts == ([["pool default: b:1 has send_proxy", f"but {expected}"]] if expected else [])


@pytest.mark.parametrize(("plain", "doubts"), [("80", 1), (TCP, 0)])
def test_a_tcp_listener_is_not_plain_http_beside_https(load, pems, plain, doubts):
    listen = f"{{address: 443, tls: {{cert: a.pem, key: a.key}}}}, {plain}"
    top = "sticky: {by: cookie}\nroutes: [{path: /c, pool: cache}]"
    found = warnings.about(load(with_cache(top, "sticky: {by: ip}", listen)))
    assert ["is not sent over HTTP" in doubt for doubt in found] == [True] * doubts


@pytest.mark.parametrize(("listen", "doubts"), [(TCP, 1), (f"80, {TCP}", 0)])
def test_routes_are_doubted_without_an_http_listener(load, listen, doubts):
    found = warnings.about(load(with_cache("routes: [{path: /c, pool: cache}]", listen=listen)))
    assert [doubt.startswith("no request follows the routes") for doubt in found] == [True] * doubts


def test_check_says_which_listeners_pass_tcp_to_each_pool(load, pems):
    secure = "{address: 127.0.0.1:6380, tcp: cache, tls: {cert: a.pem, key: a.key}}"
    listen = f"80, {{address: 81, tcp: default}}, {TCP}, {secure}"
    load(with_cache("sticky: {by: cookie}", listen=listen))
    checked = cli("check")
    shown = " ".join(checked.out.split())
    assert (checked.status, checked.err) == (0, "")
    assert "Pool default: sticky by cookie, TCP from *:81 by the client's address" in shown
    assert "Pool cache: sticky by ip, TCP from *:6379 and 127.0.0.1:6380 (TLS)" in shown

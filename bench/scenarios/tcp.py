"""Bytes through a TCP listener, beside the other proxies that have one."""

from bench.abilities import able
from bench.compare import Entry, against_rivals, race, throughput, warmed
from bench.configs import Setup, nginx_stream_loader
from bench.origin import echo_origin
from bench.report import Report
from bench.rig import Rig
from bench.websocket import bare_echo_load


def tcp(rig: Rig) -> Report:
    proxies = []
    for proxy in rig.proxies:
        if proxy.kind == "nginx" and nginx_stream_loader(proxy.program) is None:
            rig.left_out.append("nginx is left out, as its stream module is not installed.")
        elif proxy.kind in ("stickylb", "haproxy", "nginx"):
            proxies.append(proxy)
    with echo_origin(rig) as backends:
        setup = Setup(backends, tcp=True)
        proxies = able(rig, proxies, setup)
        runs = race(rig, {p.name: Entry(p, setup, warmed(bare_echo_load)) for p in proxies})
    title = "TCP echo of 100 bytes, 64 connections with one message in flight on each."
    return throughput(rig, title, runs, against_rivals(proxies, {}))

"""Throughput beside the other proxies."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from bench.abilities import able
from bench.certificate import write_certificate
from bench.compare import Entry, Load, against_rivals, interleave, throughput, warmed
from bench.configs import Setup
from bench.origin import echo_origin, http_origin
from bench.report import Report
from bench.rig import Rig
from bench.websocket import echo_load
from bench.wrk import Wrk


def small(rig: Rig) -> Report:
    title = "1 KiB replies, 8 request headers, 64 connections."
    return _race(rig, title, Wrk(), {"traefik": 1.5, "haproxy": 0.3}, from_313={"traefik": 2})


def large(rig: Rig) -> Report:
    return _race(rig, "1 MiB replies, 64 connections.", Wrk("/large"), {"haproxy": 0.8})


def websocket(rig: Rig) -> Report:
    title = "WebSocket echo of 100 bytes, 64 connections with one message in flight on each."
    return _race(rig, title, echo_load, {"haproxy": 0.5}, origin=echo_origin)


def connect(rig: Rig) -> Report:
    title = "A new connection for each 1 KiB reply, 64 at a time. Latency omits connecting."
    return _race(rig, title, Wrk(keep_alive=False), {"traefik": 1})


def tls(rig: Rig) -> Report:
    title = "1 KiB replies over TLS 1.3, 64 kept-alive connections."
    return _race(rig, title, Wrk(), {"traefik": 1}, secure=True)


def tls_connect(rig: Rig) -> Report:
    title = (
        "A TLS 1.3 handshake (X25519) for each 1 KiB reply, 64 at a time. wrk resumes its sessions,"
        " so all but the first 64 exchange keys without signing. Latency omits the handshake."
    )
    return _race(rig, title, Wrk(keep_alive=False), {"traefik": 1}, secure=True)


def _race(
    rig: Rig,
    title: str,
    load: Load,
    targets: dict[str, float],
    *,
    from_313: dict[str, float] | None = None,  # the targets on Python 3.13 and later, if others
    origin: Callable[[Rig], AbstractContextManager[list[str]]] = http_origin,
    secure: bool = False,
) -> Report:
    with origin(rig) as backends:
        setup = Setup(backends, write_certificate(rig.directory()) if secure else None)
        proxies = able(rig, rig.proxies, setup)
        runs = interleave(rig, {p.name: Entry(p, setup, warmed(load)) for p in proxies})
    return throughput(rig, title, runs, against_rivals(proxies, targets, from_313))

"""Throughput beside the other proxies."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from bench.abilities import able, with_http2
from bench.certificate import write_certificate
from bench.compare import AHEAD, LEVEL, Entry, Load, against_rivals, race, throughput, warmed
from bench.configs import Setup
from bench.h2load import H2load
from bench.origin import echo_origin, http_origin
from bench.report import Report
from bench.rig import Rig
from bench.websocket import echo_load
from bench.wrk import Wrk


def small(rig: Rig) -> Report:
    title = "1 KiB replies, 8 request headers, 64 connections."
    targets = {"traefik": 1.5, "haproxy": 0.3}
    return _race(rig, title, Wrk(), targets, from_313={"traefik": 2}, native=AHEAD)


def large(rig: Rig) -> Report:
    return _race(rig, "1 MiB replies, 64 connections.", Wrk("/large"), {"haproxy": 0.8}, bulk=True)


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
        "A TLS 1.3 handshake for each 1 KiB reply, 64 at a time. All but the first 64 resume a"
        " session, and so exchange keys without signing. Latency omits the handshake."
    )
    return _race(rig, title, Wrk(keep_alive=False), {"traefik": 1}, secure=True)


def tls_full(rig: Rig) -> Report:
    title = "A full TLS 1.3 handshake for each 1 KiB reply, 64 at a time. Latency omits it."
    return _race(rig, title, Wrk(keep_alive=False, resume=False), {}, secure=True)


def http2(rig: Rig) -> Report:
    title = f"1 KiB replies over {H2load.SHAPE}, from HTTP/1.1 backends."
    return _race(rig, title, H2load(), {}, secure=True, http2=True)


def _race(
    rig: Rig,
    title: str,
    load: Load,
    targets: dict[str, float],
    *,
    from_313: dict[str, float] | None = None,  # the targets on Python 3.13 and later, if others
    native: dict[str, float] = LEVEL,
    origin: Callable[[Rig], AbstractContextManager[list[str]]] = http_origin,
    secure: bool = False,
    http2: bool = False,
    bulk: bool = False,
) -> Report:
    with origin(rig) as backends:
        certificate = write_certificate(rig.directory()) if secure else None
        setup = Setup(backends, certificate, bulk=bulk, http2=http2)
        proxies = able(rig, with_http2(rig) if http2 else rig.proxies, setup)
        runs = race(rig, {p.name: Entry(p, setup, warmed(load)) for p in proxies})
    return throughput(rig, title, runs, against_rivals(proxies, targets, from_313, native))

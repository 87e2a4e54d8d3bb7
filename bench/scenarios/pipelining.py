"""What clients that pipeline heavy request heads cost a proxy, and its other clients."""

import select
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from bench.compare import Entry, interleave
from bench.configs import Setup
from bench.instance import Instance
from bench.origin import echo_origin, get
from bench.report import Report, Run, medians
from bench.rig import Fault, Rig
from bench.usage import available_megabytes, megabytes
from bench.websocket import SLOW, SLOW_COUNT, connected

CONNECTIONS, DEPTH, HEADERS = 100, 40, 990
HEAD = b"GET %b HTTP/1.1\r\nHost: localhost\r\n%b\r\n" % (
    SLOW.encode(),
    b"".join(b"h%d: v\r\n" % number for number in range(HEADERS)),
)
NEEDED_MB = 2000  # a proxy that parses every head at once grows by half of this
SETTLED_AFTER = 2.0
PATIENCE = 45.0  # less than any proxy here waits for a backend
COLUMNS = {
    "before_mb": ("Before, MB", ".1f"),
    "growth_mb": ("Growth at the peak, MB", ".1f"),
    "wait_ms": ("A bystander's longest wait, ms", ",.0f"),
    "sent_percent": ("% of the heads sent", ".0f"),
}


def pipelining(rig: Rig) -> Report:
    with echo_origin(rig) as backends:
        setup = Setup(backends, max_headers=HEADERS + 20)
        runs = interleave(rig, {p.name: Entry(p, setup, _measure) for p in rig.proxies})
    title = (
        f"{CONNECTIONS} connections each pipeline {DEPTH} heads of {HEADERS} tiny headers to a path"
        " that the backend reads and never answers. A bystander keeps asking for one that it does."
    )
    notes = ["Memory leaves out what waits unread in the kernel's socket buffers."]
    if any(proxy.kind == "haproxy" for proxy in rig.proxies):
        notes.append(
            f"HAProxy has `tune.http.maxhdr {setup.max_headers}`, as by default it refuses such"
            " heads. They fit its default `tune.bufsize`."
        )
    return Report(title, [medians(runs, COLUMNS)], notes, runs)


def _measure(instance: Instance) -> Run:
    if (available := available_megabytes()) < NEEDED_MB:
        raise Fault(f"it needs {NEEDED_MB:,} MB of memory, and {available:,.0f} are available")
    before, arrived_before = megabytes(instance.pid), _arrived(instance)
    with connected(instance, CONNECTIONS) as clients, _bystander(instance) as waits:
        peak, sent = _pipeline(instance, clients)
        # Refusing the heads would save memory too.
        if (arrived := _arrived(instance) - arrived_before) < CONNECTIONS:
            raise Fault(f"only {arrived} heads reached the backend")
        poller = select.poll()
        for client in clients:
            poller.register(client, select.POLLIN)
        if ended := poller.poll(0):
            raise Fault(f"{len(ended)} connections were answered or closed")
    return Run(
        {
            "before_mb": before,
            "growth_mb": peak - before,
            "wait_ms": max(waits) * 1000,
            "sent_percent": 100 * sent,
        }
    )


def _arrived(instance: Instance) -> int:
    return int(get(instance.setup.backends[0], SLOW_COUNT))


def _pipeline(instance: Instance, clients: list[socket.socket]) -> tuple[float, float]:
    """Sends until all is still, and returns the peak in MB and the share that could be sent."""
    heads = memoryview(HEAD * DEPTH)
    sent = dict.fromkeys(clients, 0)
    for client in clients:
        client.setblocking(False)  # a proxy may rightly stop reading
    peak = level = 0.0
    start = moved = time.monotonic()
    while (now := time.monotonic()) - moved < SETTLED_AFTER:
        if now - start > PATIENCE:
            raise Fault(f"it had not settled after {PATIENCE:g} s, at {peak:,.0f} MB")
        for client, done in sent.items():
            if done < len(heads):
                with suppress(BlockingIOError):
                    sent[client] += client.send(heads[done:])
                    moved = time.monotonic()
        peak = max(peak, megabytes(instance.pid))
        if peak > level + 1:
            level, moved = peak, time.monotonic()
        time.sleep(0.05)
    return peak, sum(sent.values()) / (len(heads) * len(clients))


@contextmanager
def _bystander(instance: Instance) -> Iterator[list[float]]:
    """Yields the seconds that each of its requests takes, on a new connection every time."""
    done = threading.Event()
    waits: list[float] = []

    def ask() -> None:
        while not done.wait(0.01):
            start = time.monotonic()
            get(instance.place.address, "/health", timeout=PATIENCE)
            waits.append(time.monotonic() - start)

    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(ask)
        try:
            yield waits
        finally:
            done.set()
        asking.result()

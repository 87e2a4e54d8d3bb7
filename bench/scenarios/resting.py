"""What holds cost while nothing happens: over many pools, and under many idle WebSockets."""

import http.client
import json
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial

from bench.abilities import able
from bench.configs import Setup
from bench.origin import echo_origin, get
from bench.provenance import check_code
from bench.report import Report, Run, Runs, medians
from bench.rig import Fault, Proxy, Rig
from bench.usage import cpu_seconds, megabytes
from bench.websocket import HANDSHAKE

SESSIONS, WEBSOCKETS = 20_000, 15_000
WATCHED_FOR = 10.0
COLUMNS = {
    "growth_mb": ("Growth with `hold`, MB", ".1f"),
    "cpu_off": ("% of a core without `hold`", ".1f"),
    "cpu_on": ("With it", ".1f"),
}
# Given the balancer's address and its number of pools, it makes sessions that last for the block.
Fill = Callable[[str, int], AbstractContextManager[None]]


def resting(rig: Rig) -> Report:
    runs: Runs = {}
    cases = {
        f"{SESSIONS:,} sessions in 1 pool": (1, SESSIONS, _sessions),
        f"{SESSIONS:,} sessions in 100 pools": (100, SESSIONS, _sessions),
        f"{WEBSOCKETS:,} idle WebSockets": (1, WEBSOCKETS, _websockets),
    }
    with echo_origin(rig) as backends:
        sticky = {"by": "header:X-User", "hold": "30m"}
        proxies = able(rig, rig.stickylbs, Setup(backends, sticky=sticky))
        for _ in range(rig.rounds):
            for proxy in proxies:
                for name, case in cases.items():
                    measure = partial(_measure, rig, proxy, backends[0], *case)
                    try:
                        (before, off), (after, on) = measure("off"), measure("30m")
                        run = Run({"growth_mb": after - before, "cpu_off": off, "cpu_on": on})
                    except (Fault, OSError) as error:
                        run = Run(faults=[str(error)])
                    runs.setdefault(f"{proxy.name}, {name}", []).append(run)
    title = f"One balancer of two workers, watched for {WATCHED_FOR:g} s while no request comes."
    note = "Each pool has one backend, which is probed every 10 s."
    return Report(title, [medians(runs, COLUMNS)], [note], runs)


def _measure(
    rig: Rig, proxy: Proxy, backend: str, pools: int, expected: int, fill: Fill, hold: str
) -> tuple[float, float]:
    """Megabytes, and percent of a core."""
    listen, admin = (f"127.0.0.1:{rig.free_port()}" for _ in range(2))
    config = {
        **proxy.settings,
        "listen": listen,
        "admin": {"listen": admin},
        "workers": 2,
        "sticky": {"by": "header:X-User", "hold": hold},
        "health": {"interval": "10s"},
        "pools": {f"p{n}": {"backends": [backend]} for n in range(pools)},
        "routes": [{"host": f"p{n}", "pool": f"p{n}"} for n in range(pools)],
        "state_dir": "state",
    }
    file = rig.directory() / "lb.yaml"
    file.write_text(json.dumps(config))
    command = [proxy.program, "-m", "stickylb", "run", "-c", file]
    with rig.start(command, rig.proxy_core, proxy.env) as process:
        process.wait_until(lambda: get(admin, "/readyz"), "/readyz")
        check_code(proxy, process.popen.pid)
        with fill(listen, pools):
            time.sleep(3)
            start, before = time.monotonic(), cpu_seconds(process.popen.pid)
            time.sleep(WATCHED_FOR)
            cpu = (cpu_seconds(process.popen.pid) - before) / (time.monotonic() - start)
            memory, status = megabytes(process.popen.pid), json.loads(get(admin, "/api/status"))
    held = sum(pool["sessions"] or 0 for pool in status["pools"].values())
    if hold != "off" and held < expected * 0.999:
        raise Fault(f"only {held:,} sessions were held")
    return memory, 100 * cpu


@contextmanager
def _sessions(address: str, pools: int) -> Iterator[None]:
    with closing(http.client.HTTPConnection(address, timeout=10)) as connection:
        for user in range(SESSIONS):
            connection.request("GET", "/", headers={"Host": f"p{user % pools}", "X-User": user})
            connection.getresponse().read()
    yield


@contextmanager
def _websockets(address: str, pools: int) -> Iterator[None]:
    host, port = address.split(":")
    with ExitStack() as stack:
        for user in range(WEBSOCKETS):
            client = stack.enter_context(socket.create_connection((host, int(port)), timeout=10))
            client.sendall(HANDSHAKE.replace(b"localhost", b"p0\r\nX-User: %d" % user))
            if not client.recv(4096).startswith(b"HTTP/1.1 101"):
                raise Fault("a WebSocket was refused")
        yield

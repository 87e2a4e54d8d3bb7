"""A running proxy: started afresh on its core, checked, and scraped once a second."""

import os
import re
import signal
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bench import configs
from bench.configs import Place, Setup
from bench.origin import get
from bench.provenance import check_code
from bench.rig import Fault, Process, Proxy, Rig
from bench.usage import Meter, threads, tree


@dataclass
class Instance:
    rig: Rig
    process: Process
    place: Place
    setup: Setup
    scraped: bytes = b""  # the latest metrics
    worker: int | None = None  # if set, only this process is metered
    is_warm: bool = False

    @property
    def pid(self) -> int:
        return self.process.popen.pid

    @property
    def url(self) -> str:
        return f"{'https' if self.setup.certificate else 'http'}://{self.place.address}"

    @property
    def tls(self) -> ssl.SSLContext | None:
        """What a client needs to trust this proxy, if it serves TLS."""
        certificate = self.setup.certificate
        return ssl.create_default_context(cafile=certificate) if certificate else None

    def meter(self) -> Meter:
        return Meter(self.worker or self.pid, self.rig.proxy_core, self.rig.load_core)

    def move_control(self, core: int) -> None:
        """For stickylb: leaves the proxy's core to the one worker, and meters that alone."""
        _, self.worker = tree(self.pid)
        for thread in threads(self.pid):
            os.sched_setaffinity(thread, {core})
            if core == self.rig.load_core:
                # Otherwise wrk's own waits for the core would count as the worker's.
                os.setpriority(os.PRIO_PROCESS, thread, 10)

    def metric(self, name: str) -> float:
        """The sum of a metric's series in the latest scrape."""
        # Splitting a large scrape into lines would hold up the load, which shares this core.
        lines = re.findall(rb"\n%b[{ ].*" % name.encode(), self.scraped)
        return sum(float(line.rpartition(b" ")[2]) for line in lines)

    def reload(self, setup: Setup) -> None:
        """For stickylb: rewrites the file and sends SIGHUP."""
        self.setup = setup
        configs.stickylb(self.place, setup)
        self.process.popen.send_signal(signal.SIGHUP)

    def has_its_backends(self) -> bool:
        """For stickylb: whether as many backends are up as the file has."""
        pools = self.setup.backends, *self.setup.pools.values()
        return self.metric("stickylb_backend_up") == sum(map(len, pools))


@contextmanager
def running(rig: Rig, proxy: Proxy, setup: Setup) -> Iterator[Instance]:
    address, admin = (f"127.0.0.1:{rig.free_port()}" for _ in range(2))
    place = Place(proxy, rig.directory(), address, admin)
    home = str(place.directory)
    env = {"GOMAXPROCS": "1", "XDG_CONFIG_HOME": home, "XDG_DATA_HOME": home} | proxy.env
    with rig.start(configs.CONFIGS[proxy.kind](place, setup), rig.proxy_core, env) as process:
        instance = Instance(rig, process, place, setup)
        tls = instance.tls
        ready = "/readyz" if proxy.kind == "stickylb" else "/metrics"
        process.wait_until(lambda: get(admin, ready) is not None, ready)
        # The origin repeats the X-Forwarded-For that it gets.
        reply = b"for " if setup.tcp else b"for 127.0.0.1"
        process.wait_until(lambda: get(address, "/health", tls) == reply, "a forwarded request", 10)
        with _scraping(instance):
            if proxy.kind == "stickylb":
                check_code(proxy, instance.pid)
                process.wait_until(instance.has_its_backends, "every backend to be up")
            yield instance
        process.check()


@contextmanager
def _scraping(instance: Instance) -> Iterator[None]:
    done = threading.Event()
    errors: list[Exception] = []

    def scrape() -> None:
        while not done.is_set():
            try:
                instance.scraped = get(instance.place.admin, "/metrics")
            except (OSError, Fault) as error:
                errors.append(error)
            done.wait(instance.setup.scrape_every - time.monotonic() % 1)

    thread = threading.Thread(target=scrape, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
    thread.join()
    if errors:
        raise Fault(f"{len(errors)} scrapes of the metrics failed, the first with: {errors[0]}")

"""HTTP load from wrk."""

import json
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench.handshakes import Handshakes
from bench.instance import Instance
from bench.origin import SIZES
from bench.report import Run
from bench.rig import Fault

# With the Host that wrk adds, and Connection, these make eight.
HEADERS = (
    "User-Agent: Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0",
    "Accept: text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8",
    "Accept-Language: en-US,en;q=0.5",
    "Accept-Encoding: gzip, deflate, br, zstd",
    "Referer: https://app.example.com/inbox",
    "Cookie: session=6f1c0b7e52a94d38a1e07c5d9b3f2e84; theme=dark",
)


@dataclass(frozen=True)
class Wrk:
    path: str = "/small"
    connections: int = 64
    keep_alive: bool = True
    resume: bool = True  # a new TLS connection offers the session of the one before it
    clients: int = 0  # named in turn by X-Forwarded-For; at most 65,536
    host: str | None = None  # in place of the proxy's address
    prefix: str = ""  # which the proxy strips

    def __call__(self, instance: Instance, seconds: float) -> Run:
        return self.during(instance, lambda: time.sleep(seconds))

    def during(self, instance: Instance, action: Callable[[], object]) -> Run:
        """Keeps up the load for as long as `action` takes."""
        headers = (*HEADERS, f"Connection: {'keep-alive' if self.keep_alive else 'close'}")
        if self.host:
            headers += (f"Host: {self.host}",)
        url = instance.url + self.prefix + self.path
        command = [
            *("wrk", "-t1", f"-c{self.connections}", "-d24h", "--timeout", "5s"),
            *(word for header in headers for word in ("-H", header)),
            *("-s", Path(__file__).with_suffix(".lua"), url, self.clients),
        ]
        handshakes = Handshakes(instance, self.resume)
        with instance.rig.start(command, instance.rig.load_core, handshakes.env) as process:
            # The script's preparations are over once wrk has started its second thread.
            threads = Path(f"/proc/{process.popen.pid}/task")
            process.wait_until(lambda: len(list(threads.iterdir())) > 1, "wrk")
            meter = instance.meter()
            action()
            process.check()
            process.popen.send_signal(signal.SIGINT)  # wrk stops and reports
            if process.popen.wait():
                raise Fault(f"wrk failed: {process.last_words()}")
            result = json.loads(process.log.read_text().splitlines()[-1])
        requests = result["requests"]
        figures = meter.read(requests) | {
            "requests": requests,
            "rate": requests / result["us"] * 1e6,
            "p50_ms": result["p50"] / 1000,
            "p99_ms": result["p99"] / 1000,
            "max_ms": result["max"] / 1000,
        }
        faults = [f"{count} {kind} errors" for kind, count in result["errors"].items() if count]
        # wrk's status errors begin at 400. A redirect or an empty reply shows in the size.
        if not requests or result["bytes"] < requests * SIZES[self.path]:
            faults.append(f"{requests} replies in only {result['bytes']} bytes")
        least = self.connections if self.keep_alive else requests
        # The first handshake of each of wrk's connections has no session to resume.
        faults += handshakes.faults(least, most_full=self.connections if self.resume else None)
        return Run(figures, faults)

"""HTTP load at a fixed rate, from paced.c. wrk has no such mode, and h2load sends in bursts."""

from dataclasses import dataclass

from bench.compiler import compiled
from bench.instance import Instance
from bench.origin import SIZES
from bench.report import Run, percentiles
from bench.rig import Fault
from bench.wrk import HEADERS

CONNECTIONS = 64


@dataclass(frozen=True)
class Paced:
    rate: float  # requests a second

    def __call__(self, instance: Instance, seconds: float) -> Run:
        rig, address = instance.rig, instance.place.address
        head = ("GET /small HTTP/1.1", f"Host: {address}", *HEADERS, "Connection: keep-alive")
        command = [
            *(compiled(rig, "paced"), address.partition(":")[2], self.rate, seconds),
            *(CONNECTIONS, SIZES["/small"], "\r\n".join(head) + "\r\n\r\n"),
        ]
        meter = instance.meter()
        with rig.start(command, rig.load_core) as process:
            if process.popen.wait():
                raise Fault(f"the paced load failed: {process.last_words()}")
        figures = meter.read(round(self.rate * seconds))
        waits = [int(line) / 1e6 for line in process.log.read_text().split()]
        return Run(figures | percentiles(waits))

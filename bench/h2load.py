"""HTTP/2 load from h2load."""

import random
import re
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from subprocess import TimeoutExpired

from bench.handshakes import CIPHER, GROUP, Handshakes
from bench.instance import Instance
from bench.origin import SIZES
from bench.report import Run
from bench.rig import Fault, Process
from bench.wrk import HEADERS

CONNECTIONS, STREAMS = 4, 16
PARAMETER = "client"
ENDS_WITHIN = 20  # seconds after its time is up


@dataclass(frozen=True)
class H2load:
    """Runs a process for each connection, since those of one process all ask in the same order."""

    SHAPE = f"HTTP/2 with TLS 1.3, on {CONNECTIONS} connections of {STREAMS} streams"
    clients: int = 0  # named in turn by a query parameter

    def __call__(self, instance: Instance, seconds: float) -> Run:
        if not shutil.which("h2load"):
            raise Fault("`h2load` is not on PATH; Debian has it in nghttp2-client")
        rig = instance.rig
        commands = [self._command(instance, seconds, number) for number in range(CONNECTIONS)]
        records = [Handshakes(instance) for _ in commands]
        with ExitStack() as stack:
            meter = instance.meter()
            processes = [
                stack.enter_context(rig.start(command, rig.load_core, record.env))
                for command, record in zip(commands, records, strict=True)
            ]
            requests = sum(_replies(process, seconds) for process in processes)
            figures = meter.read(requests) | {"requests": requests, "rate": requests / seconds}
        return Run(figures, [fault for record in records for fault in record.faults(least=1)])

    def _command(self, instance: Instance, seconds: float, number: int) -> list[object]:
        url = f"{instance.url}/small"
        urls = [f"{url}?{PARAMETER}={n}" for n in range(number, self.clients, CONNECTIONS)]
        random.shuffle(urls)  # a short run would otherwise meet only the first of them
        file = instance.rig.directory() / "urls"
        file.write_text("\n".join(urls or [url]) + "\n")
        return [
            *("h2load", "-c1", f"-m{STREAMS}", f"-D{seconds * 1000:.0f}ms", "-i", file),
            *("--npn-list=h2", f"--groups={GROUP}", f"--tls13-ciphers={CIPHER}"),
            *(word for header in HEADERS for word in ("-H", header)),
        ]


def _replies(process: Process, seconds: float) -> int:
    """Waits for h2load to end, and returns how many replies it got, all of them good."""
    try:
        status = process.popen.wait(seconds + ENDS_WITHIN)
    except TimeoutExpired:
        raise Fault(f"h2load did not end: {process.last_words()}") from None
    output = process.log.read_text()
    counts = re.search(r"(\d+) done, (\d+) succeeded, (\d+) failed", output)
    data = re.search(r"\((\d+)\) data", output)
    if status or not counts or not data:
        raise Fault(f"h2load failed: {process.last_words()}")
    if "Application protocol: h2\n" not in output:
        raise Fault("the proxy did not agree to HTTP/2")
    done, succeeded, failed = map(int, counts.groups())
    if failed or succeeded != done:
        raise Fault(f"of {done} requests, {succeeded} succeeded and {failed} failed")
    if not done or int(data[1]) < done * SIZES["/small"]:
        raise Fault(f"{done} replies in only {data[1]} bytes")
    return done

"""A million held sessions: what they weigh, and how soon a new balancer has them."""

import json
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.origin import get, http_origin
from bench.report import Report, Run, Runs, medians
from bench.rig import Fault, Process, Proxy, Rig
from bench.usage import megabytes
from stickylb.config.loading import load
from stickylb.control.state import State
from stickylb.holds import journal, saving
from stickylb.holds.hold import RETURNED, Hold, pack
from stickylb.routing.router import token

COUNT = 1_000_000
COLUMNS = {
    "restored_s": ("Ready from disk, s", ".1f"),
    "fetched_s": ("Ready from a peer, s (target 10)", ".1f"),
    "both_s": ("From both, s", ".1f"),
    "restored_mb": ("Growth of the first, MB", ".0f"),
    "fetched_mb": ("Growth of the second, MB (target 64)", ".0f"),
}


def sessions(rig: Rig) -> Report:
    runs: Runs = {}
    rig.left_out += [
        f"{release.name} is left out, as the saved sessions are in the checkout's format."
        for release in rig.releases
    ]
    checkouts = [proxy for proxy in rig.stickylbs if not proxy.release]
    with http_origin(rig) as backends:
        for _ in range(rig.rounds):
            for proxy in checkouts:
                for workers in 2, 4:
                    try:
                        run = _measure(rig, proxy, backends, workers)
                    except (Fault, OSError) as error:
                        run = Run(faults=[str(error)])
                    runs.setdefault(f"{proxy.name}, workers: {workers}", []).append(run)
    title = f"{COUNT:,} held sessions, read from disk by one balancer and fetched by a second."
    title += " That one is then restarted, with both its file and its peer."
    note = "Growth is over the same two balancers without `hold`. Each has a core of its own."
    return Report(title, [medians(runs, COLUMNS)], [note], runs)


def _measure(rig: Rig, proxy: Proxy, backends: list[str], workers: int) -> Run:
    figures: dict[str, float] = {}
    for hold, sign in ("off", -1), ("30m", 1):
        peers = [f"127.0.0.1:{rig.free_port()}" for _ in range(2)]
        # The first has no seed, and so does not wait for one.
        files = [_write(rig, proxy, backends, workers, hold, peers[i], peers[:i]) for i in range(2)]
        if sign > 0:
            _save_sessions(files[0])
        with _ready(rig, proxy, files[0], rig.load_core) as (first, figures["restored_s"]):
            with _ready(rig, proxy, files[1], rig.proxy_core) as (second, figures["fetched_s"]):
                time.sleep(10 if sign > 0 else 2)  # while each sends and saves its table
                for name, process in ("restored_mb", first), ("fetched_mb", second):
                    figures[name] = figures.get(name, 0) + sign * megabytes(process.popen.pid)
            with _ready(rig, proxy, files[1], rig.proxy_core) as (_, figures["both_s"]):
                pass
    return Run(figures)


def _write(
    rig: Rig,
    proxy: Proxy,
    backends: list[str],
    workers: int,
    hold: str,
    port: str,
    peers: list[str],
) -> Path:
    file = rig.directory() / "lb.yaml"
    config = {
        **proxy.settings,
        "listen": f"127.0.0.1:{rig.free_port()}",
        "admin": {"listen": f"127.0.0.1:{rig.free_port()}"},
        "cluster": {"node": port, "listen": port, "peers": peers},
        "workers": workers,
        "backends": backends,
        "sticky": {"hold": hold},
        "state_dir": "state",
    }
    file.write_text(json.dumps(config))
    return file


def _save_sessions(file: Path) -> None:
    """What a balancer with so many clients would leave."""
    settings, rng = load(file), random.Random(1)
    tokens = [token("default", each.name) for each in settings.pools["default"].backends]
    keys = (rng.randrange(2**32, 2**64) for _ in range(COUNT))
    records = pack(Hold(key, tokens[key % len(tokens)], 1800.0, 0, 0, RETURNED) for key in keys)
    entries = (saving.SavedHolds.of(batch, 0.0) for batch in journal.split("default", records))
    directory = State(settings).directory
    directory.mkdir(parents=True)
    (directory / "holds.bin").write_bytes(saving.HEADER + b"".join(map(saving.encode, entries)))


@contextmanager
def _ready(rig: Rig, proxy: Proxy, file: Path, core: int) -> Iterator[tuple[Process, float]]:
    settings, started = load(file), time.monotonic()
    admin = str(settings.admin.listen)
    with rig.start(
        [proxy.program, "-m", "stickylb", "run", "-c", file], core, proxy.env
    ) as process:
        process.wait_until(lambda: get(admin, "/readyz"), "/readyz")
        took = time.monotonic() - started
        held = json.loads(get(admin, "/api/status"))["pools"]["default"]["sessions"]
        if held is not None and held < COUNT * 0.9999:
            raise Fault(f"it was ready with only {held:,} sessions")
        yield process, took

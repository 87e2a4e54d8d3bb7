"""What a process tree and a core have used, as Linux reports it in /proc (see proc(5))."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

TICKS = os.sysconf("SC_CLK_TCK")


def tree(pid: int) -> list[int]:
    """A process and all its descendants."""
    pids = [pid]
    with suppress(FileNotFoundError, ProcessLookupError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in (task / "children").read_text().split():
                pids += tree(int(child))
    return pids


def threads(pid: int) -> list[int]:
    return [int(name) for name in os.listdir(f"/proc/{pid}/task")]


def _total(pid: int, read: Callable[[Path], float], descendants: bool = True) -> float:
    total = 0.0
    for member in tree(pid) if descendants else [pid]:
        with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            total += read(Path(f"/proc/{member}"))
    return total


def cpu_seconds(pid: int) -> float:
    def read(process: Path) -> float:
        fields = (process / "stat").read_text().rpartition(")")[2].split()
        return sum(map(int, fields[11:15])) / TICKS  # utime, stime, cutime, cstime

    return _total(pid, read)


def megabytes(pid: int, descendants: bool = True) -> float:
    """The tree's proportional set size, in which a shared page counts once."""
    return _total(pid, lambda process: _field(process / "smaps_rollup", "Pss:"), descendants)


def resident_megabytes(pid: int) -> float:
    """One process's resident set, in which a shared page counts in full."""
    return _field(Path(f"/proc/{pid}/smaps_rollup"), "Rss:")


def available_megabytes() -> float:
    return _field(Path("/proc/meminfo"), "MemAvailable:")


def _field(file: Path, name: str) -> float:
    words = file.read_text().split()
    return int(words[words.index(name) + 1]) * 1024 / 1e6


def descriptors(pid: int, descendants: bool = True) -> float:
    return _total(pid, lambda process: len(os.listdir(process / "fd")), descendants)


def idle_and_stolen_seconds(core: int) -> tuple[float, float]:
    """Stolen time is what a hypervisor gave to others while this core had work."""
    words = Path("/proc/stat").read_text().split()
    at = words.index(f"cpu{core}")
    idle, iowait, _, _, steal = (int(word) / TICKS for word in words[at + 4 : at + 9])
    return idle + iowait, steal


class Meter:
    """Measures a proxy and both cores from the moment it is made."""

    def __init__(self, pid: int, proxy_core: int, load_core: int) -> None:
        self._pid = pid
        self._cores = (proxy_core, load_core)
        self._start = self._counters()

    def _counters(self) -> list[float]:
        proxy, load = map(idle_and_stolen_seconds, self._cores)
        return [time.monotonic(), cpu_seconds(self._pid), *proxy, *load]

    def read(self, requests: int) -> dict[str, float]:
        elapsed, cpu, proxy_idle, proxy_stolen, load_idle, load_stolen = (
            now - then for now, then in zip(self._counters(), self._start, strict=True)
        )
        return {
            "cpu_us": cpu / max(requests, 1) * 1e6,
            "memory_mb": megabytes(self._pid),
            "proxy_core_percent": 100 * (1 - proxy_idle / elapsed),
            "load_core_percent": 100 * (1 - load_idle / elapsed),
            "stolen_percent": 100 * max(proxy_stolen, load_stolen) / elapsed,
            "others_percent": 100 * (1 - (proxy_idle + proxy_stolen + cpu) / elapsed),
        }

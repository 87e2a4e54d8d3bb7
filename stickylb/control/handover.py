"""What passes from one control process to the next, at a restart in place.

The two may be of different releases, so these are released formats. Within a version a field may be
added, with a default, and a reader ignores fields that it does not know. Times are on the monotonic
clock, which a restart does not reset. docs/internals/workers.md has the layout of shared memory.
"""

import os
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from stickylb.cluster.resuming import Remembered
from stickylb.control.sockets import Port
from stickylb.holds.following import Place
from stickylb.holds.journal import Batch
from stickylb.routing.layout import Footprint
from stickylb.settings import Settings

VERSION = 1
VARIABLE = "STICKYLB_HANDOVER"  # has the descriptor of the memory that holds a `Handover`

# An outgoing worker is an inherited one that keeps accepting until the current workers serve.
Role = Literal["current", "outgoing", "former"]


# From the new code, in its trial, to the running control.


class Versions(Struct):
    """The start of a `Plan`, which has this form in every version."""

    release: str
    handovers: list[int]  # the versions that it can take over from
    contract: int


class Plan(Versions):
    faults: list[str] = []  # the file's faults; if there are any, the later fields are not set
    ports: list[Port] = []
    hosts: dict[str, float] = {}  # to be looked up, each with how often
    identity: str = ""  # in the cluster
    settings: bytes = b""  # which only the new code reads
    member: tuple[str, str] | None = None  # the cluster's name, and the node's
    state_dir: str = ""
    code: dict[str, int] = {}  # the files that the trial loaded, each with its `stamp`
    broken_engine: str | None = None  # why `engine: auto` cannot use the installed native engine


def stamp(path: str) -> int:
    """A number that changes when the file is written, replaced or removed."""
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return 0


def identity(settings: Settings) -> str:
    """A balancer keeps its place in the cluster for as long as this stays the same."""
    cluster = settings.cluster
    return f"{cluster.name} {cluster.node} {cluster.listen} {cluster.advertise}" if cluster else ""


# From the running control to its successor.


class Worker(Struct):
    pid: int
    seat: int
    index: int
    role: Role
    since: float  # when it became a former worker
    serves: bool
    engine: str
    release: str
    # The worker's channel.
    stream: int
    side: int
    unread: bytes
    unsent: bytes
    last_label: int


class Workers(Struct):
    running: list[Worker]
    counters: int  # a descriptor
    of_the_dead: dict[int, tuple[list[int], dict[int, int]]]  # by series: words, and codes
    deaths: int


class Name(Struct):
    """The last answer of DNS."""

    ips: tuple[str, ...]
    fresh: bool
    canonical: str
    full_name: str


class Published(Struct):
    serial: int
    series: list[tuple[str, str, int]]
    last_series: int
    rings: dict[str, tuple[dict[str, Footprint], int]]  # each with its descriptor
    tables: dict[str, int]  # descriptors


class Holds(Struct):
    learned_by: dict[str, str]
    journals: list[tuple[list[Batch], int]]  # the `own` and `all` journals, each with its end
    places: list[Place]
    moved: list[tuple[str, str, int]]
    counts: list[dict[str, int]]  # learned, refused and evicted


class Gossip(Struct):
    member: Remembered
    identity: str
    probes: list[tuple[str, str, list[int]]]
    traffic: dict[str, int]
    rejected: dict[str, int]


class Past(Struct):
    """What the status and the metrics say of earlier times."""

    events: list[dict[str, Any]]
    moved: list[tuple[str, str, float]]
    shares: dict[str, dict[str, float]]
    warnings: list[tuple[str, str, str, float]]  # pool, kind, message, and when it was last seen
    reloads: dict[str, int]
    restarts: dict[str, int]
    failures: dict[str, int]


class Handover(Struct):
    version: int
    release: str
    settings: bytes  # as in the plan
    caller: int | None  # the descriptor of a connection that awaits the outcome
    last_descriptor_number: int
    ports: list[tuple[Port, list[int]]]
    state_lock: tuple[str, int] | None  # a directory, and the descriptor that locks it
    names: dict[str, Name]  # by host
    workers: Workers
    published: Published
    holds: Holds
    gossip: Gossip
    past: Past

    def descriptors(self) -> Iterator[int]:
        yield from [] if self.caller is None else [self.caller]
        yield from self.state_lock[1:] if self.state_lock else ()
        for _, descriptors in self.ports:
            yield from descriptors
        yield self.workers.counters
        for worker in self.workers.running:
            yield from (worker.stream, worker.side)
        yield from (descriptor for _, descriptor in self.published.rings.values())
        yield from self.published.tables.values()

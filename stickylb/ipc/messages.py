"""What control and a worker say to each other. Both are always of the same release."""

from typing import Literal

from msgspec import Struct

from stickylb.holds.visits import Seen
from stickylb.routing.view import View
from stickylb.settings import Settings

# Ways in which a worker can see that a pool is losing sessions:
# - unlearned: a backend issues the key, and `learn` is off;
# - unknown: many requests have keys that no balancer knows;
# - clash: a backend sets a cookie with the name of ours;
# - nested: it does so with a value like ours, as another stickylb would.
Trouble = Literal["unlearned", "unknown", "clash", "nested"]


class PoolSnapshot(Struct, frozen=True):
    view: View
    series: dict[str, int]  # what each backend's counters are filed under; "" is the pool itself
    ips: dict[str, tuple[str, ...]]  # of each backend whose host is a name
    unreachable: frozenset[str]  # up, but not from here
    ring: int | None  # the number of a Memory
    table: int | None


class _Message(Struct, frozen=True, tag=True):
    pass


# To a worker.


class Snapshot(_Message, frozen=True):
    """All that a worker serves by. It comes with a descriptor for each of `memories`."""

    serial: int
    reloads: int  # when this changes, certificates are read again
    settings: Settings  # without its pools and its secrets
    server_names: dict[str, tuple[str, ...]]  # for each certificate file
    pools: dict[str, PoolSnapshot]
    memories: tuple[int, ...]
    has_peers: bool


class Detoured(_Message, frozen=True):
    """The answer to a `Detour`. It comes with a socket, unless no peer would take it."""

    ticket: int


class Relayed(_Message, frozen=True):
    """Join the socket that comes with this, which is a peer's, to a backend."""

    pool: str
    backend: str


class Waited(_Message, frozen=True):
    """The answer to a `Confirm` or a `CatchUp`."""

    ticket: int
    by_all: bool  # if not, some peer lags and was not waited for


class Stop(_Message, frozen=True):
    """Accept no more, finish what is in flight, and exit."""


# To control.


class Applied(_Message, frozen=True):
    serial: int
    done: bool  # if not, the worker had no descriptor to spare, and needs the snapshot again


class Failed(_Message, frozen=True):
    """A connection to a backend failed."""

    pool: str
    backend: str


class Detour(_Message, frozen=True):
    """Find a peer to dial this backend through."""

    ticket: int
    pool: str
    backend: str


class Visits(_Message, frozen=True):
    pool: str
    visits: list[tuple[int, int, Seen]]  # the fields of a Visit


class Confirm(_Message, frozen=True):
    """Answer once the table and every peer have the holds of all visits so far."""

    ticket: int


class CatchUp(_Message, frozen=True):
    """Answer once the table has every hold that a peer has now, and the worker has the snapshot."""

    ticket: int


class Troubled(_Message, frozen=True):
    pool: str
    trouble: Trouble


_ToWorker = Snapshot | Detoured | Relayed | Waited | Stop
Message = _ToWorker | Applied | Failed | Detour | Visits | Confirm | CatchUp | Troubled

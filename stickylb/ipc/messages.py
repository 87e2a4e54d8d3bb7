"""What control and a worker say to each other. docs/internals/workers.md is the contract.

Within a version, fields and kinds of message may be added, and a reader passes over those that it
does not know. A field that is added to a message to control needs a default, so that a newer
control can drive a worker of the last release.
"""

import signal
from typing import Literal, get_args

from msgspec import Struct

from stickylb.holds.visits import Seen
from stickylb.ipc.snapshot import Pool, Setup

CONTRACT = 1
# Control acts on these. A worker starts with them blocked, and ignores them.
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2)

# Ways in which a worker can see that a pool is losing sessions:
# - unlearned: a backend issues the key, and `learn` is off;
# - unknown: many requests have keys that no balancer knows;
# - clash: a backend sets a cookie with the name of ours;
# - nested: it does so with a value like ours, as another stickylb would.
Trouble = Literal["unlearned", "unknown", "clash", "nested"]


class _Message(Struct, frozen=True, tag_field="kind"):
    pass


# To a worker.


class Snapshot(_Message, frozen=True, tag="snapshot"):
    serial: int
    setup: Setup | None  # None if it is that of the last snapshot that the worker applied
    pools: dict[str, Pool]
    authorities: dict[str, bytes]  # PEM
    has_peers: bool
    # The sockets that this worker accepts on, by their descriptors' numbers, each with the number
    # of its listener.
    sockets: dict[int, int]
    # The numbers of the descriptors that come with it: those that the worker does not have.
    descriptors: tuple[int, ...]


class RelayOpened(_Message, frozen=True, tag="relay_opened"):
    """The answer to an `OpenRelay`. It comes with a socket, unless no peer would take it."""

    ticket: int
    shortage: bool = False  # there is no socket because control ran out of something


class ServeRelay(_Message, frozen=True, tag="serve_relay"):
    """Join the socket that comes with this, which is a peer's, to a backend."""

    pool: str
    backend: str


class Waited(_Message, frozen=True, tag="waited"):
    """The answer to a `Confirm` or a `CatchUp`."""

    ticket: int
    by_all: bool  # if not, some peer lags and was not waited for


class Stop(_Message, frozen=True, tag="stop"):
    """Accept no more, finish what is in flight, and exit."""

    at_once: bool  # cut what is in flight instead


class Retire(_Message, frozen=True, tag="retire"):
    """Leave accepting to the other workers, and exit once the last connection has ended."""


class Pause(_Message, frozen=True, tag="pause"):
    """Control is about to restart, so its answers will be late."""


class Resume(_Message, frozen=True, tag="resume"):
    """Control is back, and has forgotten the questions that it had not answered."""


# To control.


class Hello(_Message, frozen=True, tag="hello"):
    """A worker's first message, which has this form in every version."""

    contract: int
    engine: str
    release: str


class Applied(_Message, frozen=True, tag="applied"):
    serial: int
    done: bool  # if not, the worker had no descriptor to spare, and needs the snapshot again


class Failed(_Message, frozen=True, tag="failed"):
    """A connection to a backend failed."""

    pool: str
    backend: str


class OpenRelay(_Message, frozen=True, tag="open_relay"):
    """Find a peer to dial this backend through."""

    ticket: int
    pool: str
    backend: str


class Visits(_Message, frozen=True, tag="visits"):
    pool: str
    visits: list[tuple[int, int, Seen]]  # the fields of a Visit


class Confirm(_Message, frozen=True, tag="confirm"):
    """Answer once the table and every peer have the holds of all visits so far."""

    ticket: int


class CatchUp(_Message, frozen=True, tag="catch_up"):
    """Answer once the table has every hold that a peer has now, and the worker has the snapshot."""

    ticket: int


class Troubled(_Message, frozen=True, tag="troubled"):
    pool: str
    trouble: Trouble


class Failure(Struct, frozen=True, gc=False):
    """A request that a backend did not answer."""

    client: int  # a hash of its held session, if it has one, over 32 bits of one of its address
    sent: float  # on the monotonic clock, as the times below are
    proven: bool  # if not, the client only gave up after a long wait


class Activity(Struct, frozen=True, gc=False):
    pool: str
    backend: str
    heard: float  # it sent something at this time or later
    answered: float  # when it last began a response, whatever the status
    failures: tuple[Failure, ...]  # since the last report


class Traffic(_Message, frozen=True, tag="traffic"):
    """What has become of the requests to each backend of which there is news."""

    backends: list[Activity]


_ToWorker = Snapshot | RelayOpened | ServeRelay | Waited | Stop | Retire | Pause | Resume
_ToControl = Hello | Applied | Failed | OpenRelay | Visits | Confirm | CatchUp | Troubled | Traffic
Message = _ToWorker | _ToControl
KINDS = frozenset(each.__struct_config__.tag for each in get_args(Message))

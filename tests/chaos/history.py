"""What happened in one run. Times are seconds from when the clients began."""

from dataclasses import dataclass, field
from typing import NamedTuple

BALANCERS = ("lb-1", "lb-2", "lb-3")
BACKENDS = ("A", "B", "C", "D", "E")  # the last is in no file at first
GRACE = 4.0  # `sticky.grace`, so that some faults outlast it and some do not
# The pools. All have the same backends, and a request's Host is the name of its pool.
BY_ADDRESS, BY_HEADER, BY_APP_COOKIE, BY_OUR_COOKIE = "default", "header", "app-cookie", "cookie"
LEARNING = BY_HEADER, BY_APP_COOKIE
POOLS = BY_ADDRESS, *LEARNING, BY_OUR_COOKIE
# The faults that take a balancer out of service, and those that only replace its processes.
OUTAGES = "kill balancer", "restart balancer", "freeze balancer"
RENEWALS = "restart in place by API", "restart in place by signal", "change workers"
# The faults of a backend whose process runs on.
AILMENTS = "slow backend", "hang backend", "reset backend"
# The settings of a run that is capped.
MAX_REQUESTS, QUEUE_SIZE, QUEUE_TIMEOUT, RESPONSE_TIMEOUT = 6, 40, 4.0, 5.0


class Fault(NamedTuple):
    start: float
    end: float  # when it was undone: what was killed is serving again
    kind: str
    subjects: tuple[str, ...]

    def __str__(self):
        return f"{self.start:6.2f} to {self.end:6.2f}  {self.kind} {' '.join(self.subjects)}"


@dataclass
class Request:
    """As its client saw it."""

    client: str  # its address or, in a pool where that decides nothing, its name
    number: int
    kind: str  # count, post, work, websocket, end, or a download's framing: length, chunked, close
    balancer: str
    began: float
    version: str = "1.1"
    stamps: list[dict] = field(default_factory=list)  # of the response, or of each message
    intact: bool = True  # false if the body does not match its checksum
    error: str | None = None  # any sign of failure that a client can see
    pool: str = BY_ADDRESS
    key: str | None = None  # the learned key, or the value of our cookie, that it carried
    given: str | None = None  # the one that its response set
    ended: float = 0.0
    answered: float = 0.0  # when the head of a backend's response came, if one did
    retry_after: str | None = None

    def __str__(self):
        what = f"{self.client} #{self.number} ({self.kind}, HTTP/{self.version})"
        return f"{what} sent to {self.balancer} at {self.began:.2f}"


class Delivery(NamedTuple):
    """A line of a backend's record."""

    time: float
    backend: str
    client: str
    number: int
    count: int  # the client's counter, in that backend's memory


class Death(NamedTuple):
    """A line of a balancer's log, which says that a peer is dead or has left."""

    time: float
    observer: str
    member: str


class Survey(NamedTuple):
    """What each balancer said, when asked after the last fault."""

    time: float
    digests: dict[str, str]
    members: dict[str, dict[str, str]]
    routes: dict[str, dict[str, str]]


@dataclass
class History:
    capped: bool = False  # whether its backends have `max_requests`
    faults: list[Fault] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    deliveries: list[Delivery] = field(default_factory=list)
    deaths: list[Death] = field(default_factory=list)
    surveys: list[Survey] = field(default_factory=list)
    last_round: list[Request] = field(default_factory=list)  # each client at each balancer
    leftovers: list[str] = field(default_factory=list)  # what is counted once no client is left
    blackout: Fault | None = None  # at the end, all balancers are killed at once and started again
    logs: dict[str, str] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)  # the balancers' state, at the end

    def faults_of(self, *kinds, on=None):
        return [f for f in self.faults if f.kind in kinds and on in (None, *f.subjects)]

    def met(self, kind, delivery):
        """Whether a request arrived while its backend had this fault."""
        faults = self.faults_of(kind, on=delivery.backend)
        return any(fault.start <= delivery.time <= fault.end for fault in faults)

"""A balancer's settings, with short forms spelled out and inheritance applied.

`stickylb.config` makes these from a file. They are plain immutable values, so that they can be
compared on a reload, sent to a worker and, for pools, to peers. Durations are in seconds, sizes
in bytes, and paths are absolute. The names and defaults of whatever a `Pool` holds are part of
the gossip format.
"""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from stickylb.address import Address

DEFAULT_POOL = "default"
MAX_POOLS = 100  # two descriptors each must fit in one message to a worker
MAX_BACKENDS = 2000  # in one pool
MAX_WEIGHT = 1000
MAX_POINTS = 5_000_000  # on one ring
MAX_HOLD = 30 * 86_400
MAX_CAPACITY = 100_000_000


class Value(Struct, frozen=True, omit_defaults=True):
    pass


class Backend(Value, frozen=True):
    name: str
    address: str  # as it was typed, which the nginx layout hashes
    weight: float = 1.0
    draining: bool = False
    ca: str | None = None  # for https: the file of authorities to trust instead of the system's
    server_name: str | None = None  # for https: the name to verify, if not the address's host
    source: str | None = None  # the `dns` entry that found it
    send_proxy: bool = False


class Discovery(Value, frozen=True):
    """A DNS name, each of whose addresses is a backend."""

    dns: str
    weight: float = 1.0
    refresh: float = 5.0
    ca: str | None = None
    server_name: str | None = None
    send_proxy: bool = False


class Placement(Value, frozen=True):
    """The `ring` section."""

    vnodes: int = 4096
    layout: Literal["stickylb", "nginx"] = "stickylb"


class Cookie(Value, frozen=True):
    name: str = "stickylb_POOL"  # POOL stands for the pool's name
    place: Literal["random", "ip"] = "random"
    max_age: float | None = None
    path: str = "/"
    domain: str | None = None
    same_site: Literal["lax", "strict", "none"] = "lax"
    http_only: bool = True
    secure: bool | None = None  # None: when the client used HTTPS

    def name_in(self, pool: str) -> str:
        return self.name.replace("POOL", pool)

    def second_name(self, pool: str) -> str:
        """For clients that have a backend's cookie under the first."""
        name = f"stickylb_{pool}_2"
        return f"{name}_2" if name == self.name_in(pool) else name


class Sticky(Value, frozen=True):
    # Or none, cookie, cookie:NAME, header:NAME (in lower case), query:NAME, path:TEMPLATE.
    by: str = "ip"
    cookie: Cookie = Cookie()
    ipv4_prefix: int = 32
    ipv6_prefix: int = 64
    hold: float | None = None
    capacity: int = 1_000_000
    grace: float = 10.0
    learn: bool = False
    # least_requests or least_sessions. The others are in `cookie.place`, where every release looks.
    place: str | None = None

    @property
    def placement(self) -> str:
        """How a request that nothing binds is placed, in a pool that `chooses`."""
        return self.place or self.cookie.place

    @property
    def chooses(self) -> bool:
        """Whether a balancer chooses a newcomer's backend, where otherwise its key would."""
        return self.learn or self.by in ("cookie", "none")

    def placing(self, placement: str) -> "Sticky":
        if placement in ("random", "ip"):
            return replace(self, place=None, cookie=replace(self.cookie, place=placement))
        return replace(self, place=placement)


class Health(Value, frozen=True):
    path: str | None = None
    host: str | None = None
    status: tuple[tuple[int, int], ...] = ((200, 399),)  # inclusive ranges that pass
    interval: float = 1.0
    timeout: float = 1.0
    fall: int = 2
    rise: int = 3
    observers: int = 3


class Pool(Value, frozen=True):
    backends: tuple[Backend, ...] = ()
    discoveries: tuple[Discovery, ...] = ()
    ring: Placement = Placement()
    sticky: Sticky = Sticky()
    health: Health = Health()


class Route(Value, frozen=True):
    pool: str
    host: str | None = None  # in lower case, with no port or last dot; may begin with "*."
    path: str | None = None  # begins with a slash and does not end with one


class Certificate(Value, frozen=True):
    cert: str
    key: str


class Listener(Value, frozen=True):
    host: str  # empty: every interface, IPv4 and IPv6
    port: int
    certificates: tuple[Certificate, ...] = ()  # the first serves names that none matches
    proxy_protocol: bool = False
    redirect: bool = False  # to HTTPS
    tcp: str | None = None  # the pool that gets its raw bytes; None for HTTP

    def __str__(self) -> str:
        return str(Address(self.host or "*", self.port))


class Timeouts(Value, frozen=True):
    connect: float = 2.0
    request_head: float = 10.0
    response: float = 60.0
    idle: float = 75.0
    tunnel: float = 3600.0
    shutdown_delay: float = 0.0
    shutdown: float = 25.0


class Limits(Value, frozen=True):
    connections: int = 20_000
    head: int = 65_536
    body: int | None = None


class Headers(Value, frozen=True):
    """Fixed values to set; None removes the header."""

    request: dict[str, str | None] = {}
    response: dict[str, str | None] = {}


class Cluster(Value, frozen=True):
    node: str
    name: str = "stickylb"
    listen: Listener = Listener("127.0.0.1", 7946)
    advertise: str | None = None  # HOST:PORT
    peers: tuple[str, ...] = ()  # HOST:PORT each
    secrets: tuple[str, ...] = ()  # the first seals, all open


class Admin(Value, frozen=True):
    listen: Listener = Listener("127.0.0.1", 9180)
    token: str | None = None


class Log(Value, frozen=True):
    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["text", "json"] = "text"
    access: bool = False


class Settings(Value, frozen=True):
    pools: dict[str, Pool]  # has DEFAULT_POOL only if the file has top-level backends
    state_dir: str
    routes: tuple[Route, ...] = ()
    listeners: tuple[Listener, ...] = (Listener("127.0.0.1", 8080),)
    workers: int = 1
    trusted_proxies: tuple[str, ...] = ()  # networks, as ADDRESS/LENGTH
    timeouts: Timeouts = Timeouts()
    limits: Limits = Limits()
    headers: Headers = Headers()
    cluster: Cluster | None = None
    admin: Admin = Admin()
    log: Log = Log()

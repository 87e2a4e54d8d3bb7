"""All that a worker serves by, as control has compiled it. See docs/internals/workers.md.

No field has a default, so that a worker in any language reads the whole meaning from the bytes.
Durations are in seconds. Header names are in lower case, except those that are to be sent.
"""

from typing import Literal

from msgspec import Struct

Placement = Literal["random", "ip", "least_requests", "least_sessions"]
# What a header's value can be computed from. `prefix` is what has been stripped from the target.
Source = Literal["client", "scheme", "host", "port", "request_id", "backend", "forwarded", "prefix"]


class _Part(Struct, frozen=True, gc=False):
    pass


# What follows from the file.


class Network(_Part, frozen=True):
    address: bytes  # four bytes or sixteen
    length: int


class Certificate(_Part, frozen=True):
    chain: bytes  # PEM
    key: bytes  # PEM
    names: tuple[str, ...]  # the server names that choose it, in lower case

    def __repr__(self) -> str:
        return f"<Certificate for {self.names}>"  # so that no key reaches a log


class Listener(_Part, frozen=True):
    name: str  # its address
    certificates: tuple[Certificate, ...]  # the first serves names that none matches
    proxies: tuple[Network, ...] | None  # if set, a PROXY header comes first, and only from these
    handshake_timeout: float  # for the PROXY header, and again for TLS
    closing_timeout: float  # for TLS to send what is left, and close
    redirect: bool  # to HTTPS,
    https_port: int | None  # on this port unless the client came to the default one
    tcp: int | None  # the route that takes its raw bytes; None for HTTP
    ticket_secret: bytes  # from which all workers derive the same keys for TLS session tickets
    http2: bool  # accept it, by ALPN and by its preface, if the engine has it

    def __repr__(self) -> str:
        return f"<Listener {self.name}>"  # so that no secret reaches a log


class HeaderEdits(_Part, frozen=True):
    remove: tuple[bytes, ...]
    add: tuple[tuple[bytes, bytes], ...]
    computed: tuple[tuple[bytes, Source], ...]


class Claims(_Part, frozen=True):
    """The headers in which a proxy speaks for the client. Only a trusted one's cross."""

    names: tuple[bytes, ...]
    prefixes: tuple[bytes, ...]
    forbidden: tuple[bytes, ...]  # these cross from nobody
    exempt: bytes | None  # the pool's key, which crosses from anybody
    client: bytes  # the one that names the client


class Policy(_Part, frozen=True):
    """How a route's requests are treated."""

    response_timeout: float
    acknowledgement_timeout: float  # after which a host that acknowledges nothing has vanished
    tunnel_timeout: float
    body_limit: int | None
    client_rate: tuple[int, float] | None  # so many requests in so many seconds, over all workers
    claims: Claims
    request_headers: HeaderEdits
    response_headers: HeaderEdits
    access_log: bool
    rate_scope: bytes  # policies with the same one count a client's requests together
    page: int | None  # for our own 502, 503 and 504; the number of one of the setup's pages
    maintenance: bool
    request_id: bool  # each request gets one


class Exemptions(_Part, frozen=True):
    """The guards that a route's requests pass. The last two are only for paths in order."""

    always: tuple[str, ...]  # the names of guards with no pool
    in_order: tuple[str, ...]  # likewise
    depth: int  # its pool's guards that have no more segments than this


class Route(_Part, frozen=True):
    pool: str  # which the snapshot may lack
    policy: int
    name: str  # for the log, and to find it again after a reload
    prefix: str  # to strip from the target; empty for none
    exemptions: Exemptions


class Guard(_Part, frozen=True):
    """Only these clients may ask for anything that a backend could read as this host and path."""

    name: str  # of its route
    host: str  # as in the index of routes
    segments: tuple[str, ...]  # of a prefix, in the form that routing/readings.py gives
    # If set, the guard is for the targets that this pool's backends get, once they are stripped.
    pool: str | None
    allow: tuple[Network, ...]


class RateGuard(_Part, frozen=True):
    """A request to this pool that is only spelled so as to miss this route pays its rate too."""

    host: str
    path: str  # as in the index of routes
    segments: tuple[str, ...]
    pool: str
    policy: int


class Setup(_Part, frozen=True):
    listeners: tuple[Listener, ...]
    trusted: tuple[Network, ...]
    secure_hosts: tuple[str, ...]  # the names in all certificates
    policies: tuple[Policy, ...]  # the first also applies before a request has a route
    routes: tuple[Route, ...]
    # By host, then by path prefix: the number of a route. "" stands for any, and a host that
    # begins with a dot for all that end so. The lowest number that matches wins.
    index: dict[str, dict[str, int]]
    depth: int  # the most segments in any prefix
    connections: int  # that this worker may have open
    total_connections: int  # over all workers, for the log
    client_connections: int | None  # from one client, over all workers
    client_prefix: int  # the bits of an IPv6 address that make one client
    head_limit: int
    head_timeout: float
    idle_timeout: float
    shutdown_timeout: float
    log_level: Literal["debug", "info", "warning", "error"]
    log_format: Literal["text", "json"]
    guards: tuple[Guard, ...]
    rate_guards: tuple[RateGuard, ...]
    pages: tuple[bytes, ...]  # HTML, in UTF-8
    client_certificates: dict[str, Certificate]  # for backends

    def page_of(self, policy: Policy) -> bytes | None:
        return None if policy.page is None else self.pages[policy.page]


# What follows from the cluster's views.


class Endpoint(_Part, frozen=True):
    """How to dial a backend."""

    ips: tuple[str, ...]  # to be tried in order
    port: int
    path: str | None  # of a unix socket, in place of those
    server_name: str | None  # if set, TLS, with a certificate for this name
    authorities: str | None  # a key of Snapshot.authorities; None for the system's
    problem: str | None  # why it cannot be dialled from here, if that is known beforehand


class Backend(_Part, frozen=True):
    name: str
    token: int  # stands for it in holds and in our cookie
    series: int  # what its counters are filed under
    weight: float
    endpoint: Endpoint
    send_proxy: bool
    max_requests: int | None  # over all workers
    down: bool
    relayed: bool  # it is up, but only a peer can reach it
    keeps_sessions: bool  # holds and cookies still reach it
    evicted: bool  # its tunnels are to be closed
    # Set if its probes have long timed out. Its requests and tunnels are then given up, once none
    # of them has heard from it for this long.
    frozen_after: float | None
    move_cause: str  # what is counted when a session leaves it
    client_certificate: str | None  # a key of Setup.client_certificates
    http2: bool  # speak it, if the engine has it: by prior knowledge in clear, or by ALPN


class KeySource(_Part, frozen=True):
    """Where in a request its session's key is."""

    kind: Literal["header", "cookie", "query", "path"]
    name: str  # for all but a path
    segments: tuple[str | None, ...]  # a path's, decoded, with None for the key
    ends_on_delete: bool  # a successful DELETE ends the session
    verbatim: bool  # a query's value is not decoded, and its name may be in any letter case


class Cookie(_Part, frozen=True):
    """Our own cookie."""

    name: str
    second_name: str  # for clients that have a backend's cookie under the first
    attributes: str  # what follows the value, but for Secure
    secure: bool | None  # None: when the client used HTTPS
    same_site: Literal["lax", "strict", "none"]
    path: str
    max_age: float | None
    has_gaps: bool  # a client's ordinary requests include some that can get no cookie
    may_be_an_apps: bool  # the name is not our default, so an app may use it too


class Gate(_Part, frozen=True):
    """It is open to a position if `(position + offset) % 100 < percent`."""

    offset: int
    percent: int


class Pool(_Part, frozen=True):
    series: int
    backends: tuple[Backend, ...]
    ring: int | None  # the number of a descriptor
    tiers: tuple[tuple[str, ...], ...]  # the backends on the ring, those to try first coming first
    gates: dict[str, Gate]  # of later tiers, those that join the first for some positions
    overflow: tuple[str, ...]  # of later tiers, those that may give a slot to an unbound request
    layout: Literal["stickylb", "nginx"]  # which says how a key is hashed
    ipv4_prefix: int
    ipv6_prefix: int
    key: KeySource | None  # without one, the client's address is the key
    placement: Placement | None  # of a request that nothing binds. None: its key decides
    table: int | None  # of holds; the number of a descriptor
    hold: float | None  # None if the holds that are left only run their course
    learns: bool  # backends issue the key
    learned_key: KeySource | None  # of the learned holds that the table has
    cookie: Cookie
    sets_cookie: bool  # if not, clients may only still have it
    pins: bool  # sessions are tied to backends, by holds or by our cookie
    connect_timeout: float
    queue_size: int  # over all workers
    queue_timeout: float

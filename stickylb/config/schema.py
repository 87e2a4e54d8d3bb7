"""Every key of the file: its form, bounds, default and meaning.

Each value is judged alone here. Rules that join several keys are in `pools` and `listeners`.
"""

from typing import Annotated, Any

from pydantic import ConfigDict

from stickylb.config import values
from stickylb.config.forms import (
    BOOLEAN,
    OneOrMore,
    Scalar,
    Section,
    choice,
    duration,
    key,
    matching,
    or_auto,
    or_off,
    positive,
    size,
    whole,
)
from stickylb.settings import MAX_CAPACITY, MAX_WEIGHT

MAX_WORKERS = 256
_POOL_NAME = r"[A-Za-z0-9_.-]{1,64}"

Boolean = Annotated[bool, BOOLEAN]
Name = Annotated[str, Scalar(values.name, strip=False)]
FilePath = Annotated[str, matching(r"[^\x00-\x1f]+", "a path has no control characters")]
Timeout = Annotated[float, duration("10ms", "30d")]
Wait = Annotated[float, duration("0s", "1d")]
Count = Annotated[int, whole(1, 100)]
ListenAddress = Annotated[tuple[str, int], Scalar(values.listen_address)]
PeerAddress = Annotated[tuple[str, int], Scalar(values.peer_address)]
PoolName = Annotated[
    str, matching(_POOL_NAME, "a pool's name is 1 to 64 letters, digits, _ - or .")
]
HeaderValues = dict[
    Annotated[str, Scalar(values.header_name, strip=False)],
    Annotated[str, Scalar(values.header_value)] | None,
]


class Certificate(Section):
    cert: FilePath = key(..., "PEM file with the certificate, then its chain.")
    key: FilePath = key(..., "PEM file with the private key, not encrypted.")


class AdminListener(Section):
    short_form = "address"
    address: ListenAddress = key(..., "HOST:PORT, or a bare port for every interface.")
    tls: Annotated[list[Certificate], OneOrMore()] = key(
        [], "A certificate, or several to choose from by SNI. The first is the fallback."
    )
    proxy_protocol: Boolean = key(False, "Expect a PROXY header from trusted_proxies.")


class Listener(AdminListener):
    redirect: Annotated[str, or_off(choice("https"))] | None = key(
        None, "Redirect all but /.well-known/acme-challenge/ to HTTPS."
    )


class Backend(Section):
    model_config = ConfigDict(
        json_schema_extra={
            "if": {"type": "object"},
            "then": {"oneOf": [{"required": ["address"]}, {"required": ["dns"]}]},
        }
    )
    short_form = "address"
    address: Annotated[str, Scalar(values.backend_address)] | None = key(
        None, "HOST:PORT, http://HOST:PORT, https://HOST:PORT or unix:/PATH."
    )
    dns: Annotated[str, Scalar(values.dns_address)] | None = key(
        None, "HOST:PORT or https://HOST:PORT. Each address of the name is a backend."
    )
    name: Name | None = key(None, "What the ring hashes. By default, host:port.")
    weight: Annotated[float, positive(MAX_WEIGHT)] = key(1, "Its share, relative to the others.")
    draining: Boolean = key(False, "Take no new sessions.")
    refresh: Annotated[float, duration("100ms", "1d")] = key("5s", "How often `dns` is looked up.")
    ca: FilePath | None = key(None, "For https: the authorities to trust, not the system's.")
    server_name: Annotated[str, Scalar(values.server_name)] | None = key(
        None, "For https: the name to verify, if not the address's host."
    )


class Ring(Section):
    vnodes: Annotated[int, whole(1, 1_000_000)] = key(4096, "Points per unit of weight.")
    layout: Annotated[str, choice("stickylb", "nginx")] = key(
        "stickylb", "nginx places clients as `hash $remote_addr consistent` does."
    )


class Cookie(Section):
    name: Annotated[str, matching(values.TOKEN, "not a cookie name; use letters, digits, _ -")] = (
        key("stickylb_POOL", "POOL stands for the pool's name.")
    )
    place: Annotated[str, choice("random", "ip")] = key("random", "Older spelling of sticky.place.")
    max_age: Annotated[float, or_off(duration("1s", "400d"))] | None = key(
        None, "How long the cookie lasts. Off: for the browser's session."
    )
    path: Annotated[str, matching(r"/[!-:<-~]*", "must begin with / and have no ; or space")] = key(
        "/", "The cookie's Path."
    )
    domain: (
        Annotated[str, matching(r"[A-Za-z0-9_.-]{1,254}", "must be a domain name", str.lower)]
        | None
    ) = key(None, "The cookie's Domain.")
    same_site: Annotated[str, choice("lax", "strict", "none")] = key("lax", "Its SameSite.")
    http_only: Boolean = key(True, "Hide the cookie from scripts.")
    secure: Annotated[bool | None, or_auto(BOOLEAN)] = key("auto", "Auto: if the client used TLS.")


class Sticky(Section):
    by: Annotated[str, Scalar(values.sticky_by, {"type": "string"})] = key(
        "ip",
        "What identifies a session: ip, cookie, cookie:NAME, header:NAME, query:NAME, "
        "path:/rooms/{key} or none.",
    )
    learn: Boolean = key(False, "Backends issue the key, in that header or cookie. Needs hold.")
    place: Annotated[str, choice("random", "ip", "least_requests", "least_sessions")] = key(
        "random", "How a request that nothing binds is placed: with cookie, none or learn."
    )
    cookie: Cookie = key({}, "The cookie that `by: cookie` sets.")
    ipv4_prefix: Annotated[int, whole(0, 32)] = key(32, "Bits of an IPv4 address in the key.")
    ipv6_prefix: Annotated[int, whole(0, 128)] = key(64, "Bits of an IPv6 address in the key.")
    hold: Annotated[float, or_off(duration("1s", "30d"))] | None = key(
        None, "A session keeps its backend until it has been idle this long."
    )
    capacity: Annotated[int, whole(1, MAX_CAPACITY)] = key(1_000_000, "The most sessions held.")
    grace: Wait = key("10s", "A backend keeps its held sessions until it has been down this long.")


class Health(Section):
    path: (
        Annotated[str, matching(r"/[!-~]*", "must begin with / and be ASCII with no spaces")] | None
    ) = key(None, "What a probe GETs. Without it, a probe only connects.")
    host: (
        Annotated[str, matching(r"[A-Za-z0-9_.:\[\]-]+", "must be HOST or HOST:PORT", str.lower)]
        | None
    ) = key(None, "The probe's Host header.")
    status: Annotated[
        list[Annotated[tuple[int, int], Scalar(values.status_range)]], OneOrMore(commas=True)
    ] = key("200-399", "The statuses that pass: 204, 2xx, 200-299, or a list of these.")
    interval: Annotated[float, duration("50ms", "1h")] = key("1s", "Time between probes.")
    timeout: Annotated[float, duration("10ms", "1h")] = key("1s", "How long a probe may take.")
    fall: Count = key(2, "Failed probes in a row before an observer votes down.")
    rise: Count = key(3, "Passed probes in a row before it votes up again.")
    observers: Count = key(3, "How many balancers probe each backend.")


class Pool(Section):
    backends: Annotated[list[Backend], OneOrMore(commas=True)] = key([], "Where requests go.")
    ring: Ring = key({}, "How backends are placed on the ring.")
    sticky: Sticky = key({}, "What identifies a client, and how long it keeps its backend.")
    health: Health = key({}, "How backends are probed.")


class Route(Section):
    pool: PoolName = key(..., "The pool that serves what matches.")
    host: Annotated[str, Scalar(values.route_host)] | None = key(
        None, "example.com or *.example.com. By default, any host."
    )
    path: Annotated[str, Scalar(values.route_path)] | None = key(
        None, "A prefix of whole segments. By default, any path."
    )


class Timeouts(Section):
    connect: Timeout = key("2s", "Connecting to a backend.")
    request_head: Timeout = key("10s", "From a request's first byte to the end of its head.")
    response: Timeout = key("60s", "The longest silence from a backend.")
    idle: Timeout = key("75s", "Keep-alive, and a client that stalls in a body.")
    tunnel: Timeout = key("1h", "An idle WebSocket.")
    shutdown_delay: Wait = key("0s", "After SIGTERM: /readyz fails, but accepting goes on.")
    shutdown: Wait = key("25s", "Then, the time to finish what is in flight.")


class Limits(Section):
    connections: Annotated[int, whole(1, 10_000_000)] = key(20_000, "Open client connections.")
    head: Annotated[int, size("1KiB", "1MiB")] = key("64KiB", "A request's or response's head.")
    body: Annotated[int, or_off(size("1B", "1024TiB"))] | None = key(None, "A request's body.")


class Headers(Section):
    request: HeaderValues = key({}, "Headers to set on each request. Null removes one.")
    response: HeaderValues = key({}, "Headers to set on each response. Null removes one.")


class Cluster(Section):
    name: Name = key("stickylb", "Only balancers with the same cluster name join.")
    node: Name | None = key(None, "This balancer's unique name. By default, the host's.")
    listen: ListenAddress = key("127.0.0.1:7946", "Where to gossip, over UDP and TCP.")
    advertise: PeerAddress | None = key(None, "The address at which peers reach this balancer.")
    peers: Annotated[list[PeerAddress], OneOrMore(commas=True)] = key(
        [], "Any few members. A DNS name stands for all its addresses."
    )
    secret: Annotated[list[Annotated[str, Scalar(values.secret)]], OneOrMore()] = key(
        [], "32 characters or more. Of a list, the first seals and all open."
    )


class Admin(Section):
    listen: AdminListener = key("127.0.0.1:9180", "Serves the dashboard, API and metrics.")
    token: Annotated[str, Scalar(values.token)] | None = key(
        None, "Bearer token for /api. Without one, /api answers loopback callers only."
    )


class Log(Section):
    level: Annotated[str, choice("debug", "info", "warning", "error")] = key(
        "info", "The least severe lines to write."
    )
    format: Annotated[str, choice("text", "json")] = key("text", "The form of each line.")
    access: Boolean = key(False, "Write a line for every request.")


class File(Pool):
    """The configuration of a stickylb balancer."""

    model_config = ConfigDict(title="stickylb")
    listen: Annotated[list[Listener], OneOrMore(commas=True)] = key(
        "127.0.0.1:8080", "Where clients connect."
    )
    workers: Annotated[int | None, or_auto(whole(1, MAX_WORKERS))] = key(
        1, "Processes that carry traffic. Auto: the CPUs that this process may use."
    )
    trusted_proxies: Annotated[
        list[Annotated[str, Scalar(values.network, {"type": "string"})]], OneOrMore(commas=True)
    ] = key([], "Addresses or networks whose X-Forwarded-For or PROXY header is believed.")
    timeouts: Timeouts = key({}, "How long to wait.")
    limits: Limits = key({}, "How much to take.")
    headers: Headers = key({}, "Headers to set or remove.")
    cluster: Cluster = key({}, "Gossip with other balancers. Absent: a cluster of one.")
    admin: Admin = key({}, "The listener for operators.")
    log: Log = key({}, "What goes to stderr.")
    state_dir: FilePath | None = key(None, "Where overrides and held sessions are saved.")
    pools: dict[PoolName, Pool | None] = key({}, "More pools. Each inherits ring, sticky, health.")
    routes: Annotated[list[Route], OneOrMore()] = key(
        [], "Which pool serves a request. The first match wins, else `default`."
    )


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a file, for editors."""
    schema = File.model_json_schema()
    schema["properties"]["pools"]["propertyNames"] = {"pattern": f"^{_POOL_NAME}$"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema

"""The addresses that a balancer listens on: for clients, operators and peers."""

import socket
from itertools import combinations

from msgspec.structs import replace

from stickylb import address
from stickylb.config import schema
from stickylb.config.document import Node
from stickylb.config.machine import Files
from stickylb.settings import Admin, Cluster, Listener

MAX_LISTENERS = 64
MAX_PEERS = 256
MAX_SECRETS = 4


def build(
    file: schema.File, root: Node, files: Files, trusted_proxies: tuple[str, ...]
) -> tuple[tuple[Listener, ...], Admin, Cluster | None]:
    def listener(entry: schema.AdminListener, at: Node) -> Listener:
        redirect = isinstance(entry, schema.Listener) and entry.redirect is not None
        made = entry.over(Listener(*entry.address, redirect=redirect))
        if redirect and made.tcp:
            at["redirect"].fault("a tcp listener reads no HTTP, so it cannot redirect; remove one")
        elif redirect and entry.tls:
            at["redirect"].fault("this listener has TLS already; redirect on the plain one")
        if made.http2 and made.tcp:
            at["http2"].fault("a tcp listener reads no HTTP, of any version; remove one")
        if made.proxy_protocol and not trusted_proxies and root["trusted_proxies"].intact:
            at["proxy_protocol"].fault("needs trusted_proxies; list the proxies that may send it")
        pairs = [files.certificate(pair, at["tls"][i]) for i, pair in enumerate(entry.tls)]
        return replace(made, certificates=tuple(pairs))

    at = root["listen"]
    if not 0 < len(file.listen) <= MAX_LISTENERS and at.intact:
        at.fault(f"takes 1 to {MAX_LISTENERS} addresses")
    entries = [] if at.dropped else file.listen[:MAX_LISTENERS]
    listeners = [(listener(entry, at[i]), at[i]) for i, entry in enumerate(entries)]
    admin = file.admin.over(Admin(listener(file.admin.listen, root["admin"]["listen"])))
    cluster = _cluster(file.cluster, root["cluster"]) if "cluster" in root else None

    bound = [*listeners, (admin.listen, root["admin"]["listen"])]
    if cluster:
        bound.append((cluster.listen, root["cluster"]["listen"]))
    _check_apart([(listener, at) for listener, at in bound if not at.dropped])
    return tuple(listener for listener, _ in listeners), admin, cluster


def answers(listener: Listener, host: str, port: int) -> bool:
    """Whether a connection to `host` is sure to reach the listener, judged with no lookup."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    local = address.is_loopback(host) or host == listener.host
    return local and port == listener.port and _covers(listener, host)


def _covers(listener: Listener, host: str) -> bool:
    own, host = (
        "127.0.0.1" if address.is_loopback(each) and not address.is_ip(each) else each
        for each in (listener.host, host)
    )
    return own in ("", host, "::" if ":" in host else "0.0.0.0")


def _check_apart(bound: list[tuple[Listener, Node]]) -> None:
    # Defaults sort first, so that the fault is reported on a line that the file has.
    bound.sort(key=lambda entry: (entry[1].value is not None, entry[1].line))
    for (first, first_at), (second, at) in combinations(bound, 2):
        if first.port == second.port and (
            _covers(first, second.host) or _covers(second, first.host)
        ):
            at.fault(f"{second} is taken by {first_at.key} ({first}); choose another port")


def _cluster(section: schema.Cluster, at: Node) -> Cluster:
    listen = Listener(*section.listen)

    def with_port(peer: tuple[str, int]) -> str:
        return address.join(peer[0], peer[1] or listen.port)

    secrets = tuple(filter(None, section.secret))
    if len(secrets) > MAX_SECRETS:
        at["secret"].fault(f"takes at most {MAX_SECRETS} secrets; remove the oldest")
    if len(section.peers) > MAX_PEERS:
        at["peers"].fault(f"takes at most {MAX_PEERS} peers; any few members are enough")
    elsewhere = [host for host, _ in section.peers if not address.is_loopback(host)]
    loopback = address.is_loopback(listen.host)
    if loopback and elsewhere and at["listen"].intact:
        at["listen"].fault(
            f"the peer {elsewhere[0]} cannot reach {listen}; "
            f"write `listen: {listen.port}` for every interface"
        )
    if (elsewhere or not loopback) and not secrets and at["secret"].intact:
        at["secret"].fault("is required off loopback; `stickylb keygen` makes one")
    cluster = Cluster(
        node=section.node or socket.gethostname(),
        listen=listen,
        advertise=with_port(section.advertise) if section.advertise else None,
        peers=tuple(dict.fromkeys(map(with_port, section.peers))),
        secrets=secrets,
    )
    return section.over(cluster)

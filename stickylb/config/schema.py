"""The keys that a file writes in another shape than the setting that they become.

Every other key is declared by its field in `stickylb.settings`, which these sections share. Each
value is judged alone by its form. The modules that build the settings judge keys together.
"""

from typing import ClassVar

from stickylb import settings
from stickylb.config.sections import Order, Section, Shares, key
from stickylb.settings import values
from stickylb.settings.forms import (
    FILE_PATH,
    NAME,
    POOL_NAME,
    OneOrMore,
    Pairs,
    Scalar,
    choice,
    or_auto,
    or_off,
    whole,
)

MAX_WORKERS = 256

_LISTEN_ADDRESS = Scalar(values.listen_address)
_PEER_ADDRESS = Scalar(values.peer_address)


class AdminListener(Section):
    shares = (settings.Listener,)
    order: ClassVar[Order] = ("address", "tls", "proxy_protocol")  # the others are for clients
    short_form = "address"

    address: tuple[str, int] = key(
        ..., _LISTEN_ADDRESS, "HOST:PORT, or a bare port for every interface."
    )
    tls: tuple[settings.Certificate, ...] = key(
        [],
        OneOrMore(settings.Certificate),
        "A certificate, or several to choose from by SNI. The first is the fallback.",
    )


class Listener(AdminListener):
    order = (*AdminListener.order, ...)

    redirect: str | None = key(
        None, or_off(choice("https")), "Redirect all but /.well-known/acme-challenge/ to HTTPS."
    )


class Backend(Section):
    shares = (settings.Backend, settings.Discovery)
    order = ("address", "dns", "name", "weight", "draining", "refresh", ...)
    short_form = "address"
    one_of = ("address", "dns")

    address: str | None = key(
        None,
        Scalar(values.backend_address),
        "HOST:PORT, http://HOST:PORT, https://HOST:PORT or unix:/PATH.",
    )
    dns: str | None = key(
        None,
        Scalar(values.dns_address),
        "HOST:PORT or https://HOST:PORT. Each address of the name is a backend.",
    )
    name: str | None = key(None, NAME, "What the ring hashes. By default, host:port.")


class Sticky(Section):
    shares = (settings.Sticky,)
    order = ("by", "learn", "place", ...)

    place: str = key(
        settings.Sticky().placement,
        choice("random", "ip", "least_requests", "least_sessions"),
        "How a request that nothing binds is placed: with cookie, none or learn.",
    )


class Pool(Section):
    shares: ClassVar[Shares] = (settings.Pool,)
    order: ClassVar[Order] = ("backends", "ring", "sticky", ...)

    backends: tuple[Backend, ...] = key([], OneOrMore(Backend, commas=True), "Where requests go.")
    sticky: Sticky = key({}, Sticky, "What identifies a client, and how long it keeps its backend.")


class Cluster(Section):
    shares = (settings.Cluster,)
    order = ("name", ...)

    node: str | None = key(None, NAME, "This balancer's unique name. By default, the host's.")
    listen: tuple[str, int] = key(
        str(settings.DEFAULT_GOSSIP_LISTENER), _LISTEN_ADDRESS, "Where to gossip, over UDP and TCP."
    )
    advertise: tuple[str, int] | None = key(
        None, _PEER_ADDRESS, "The address at which peers reach this balancer."
    )
    peers: tuple[tuple[str, int], ...] = key(
        [],
        OneOrMore(_PEER_ADDRESS, commas=True),
        "Any few members. A DNS name stands for all its addresses.",
    )
    secret: tuple[str, ...] = key(
        [],
        OneOrMore(Scalar(values.secret)),
        "32 characters or more. Of a list, the first seals and all open.",
    )


class Admin(Section):
    shares = (settings.Admin,)

    listen: AdminListener = key(
        str(settings.DEFAULT_ADMIN_LISTENER),
        AdminListener,
        "Serves the dashboard, API and metrics.",
    )


class File(Pool):
    """The configuration of a stickylb balancer."""

    shares = (settings.Pool, settings.Settings)
    order = (
        *("backends", "ring", "sticky", "health", "queue", "listen", "workers", "engine"),
        *("trusted_proxies", "client_ip_header", "timeouts", "limits", "headers", "request_id"),
        *("error_page", "maintenance", "cluster", "admin", "log", "state_dir", "pools", ...),
    )

    listen: tuple[Listener, ...] = key(
        str(settings.DEFAULT_LISTENER), OneOrMore(Listener, commas=True), "Where clients connect."
    )
    workers: int | None = key(
        settings.DEFAULT_WORKERS,
        or_auto(whole(1, MAX_WORKERS)),
        "Processes that carry traffic. Auto: the CPUs that this process may use.",
    )
    cluster: Cluster = key({}, Cluster, "Gossip with other balancers. Absent: a cluster of one.")
    admin: Admin = key({}, Admin, "The listener for operators.")
    state_dir: str | None = key(None, FILE_PATH, "Where overrides and held sessions are saved.")
    pools: dict[str, Pool | None] = key(
        {}, Pairs(POOL_NAME, Pool), "More pools. Each inherits the top level's keys."
    )

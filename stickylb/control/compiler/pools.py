"""The part of a snapshot that follows from the cluster's views: pools and their backends."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple, get_args

from stickylb import address, endpoints
from stickylb.control.compiler.own_backends import OwnBackends
from stickylb.ipc import snapshot
from stickylb.ipc.snapshot import KeySource, Placement
from stickylb.routing.router import Router, token
from stickylb.routing.sources import PATH_KEY, path_segments
from stickylb.settings import Cookie, Pool

_PLACEMENTS: dict[str, Placement] = {each: each for each in get_args(Placement)}
_LEAST_SILENCE = 1.0  # however short `grace` is, a gap between two reads must not count as a freeze


class LocalFacts(NamedTuple):
    """What only this balancer knows of a pool."""

    series: Mapping[str, int]  # by backend; "" is the pool itself
    ips: Callable[[str], Sequence[str]]  # of a host
    relayed: Container[str]  # the backends that are up, but that only a peer can reach
    ring: int | None  # the number of a descriptor
    table: int | None
    connect_timeout: float
    own: Pool = Pool()  # as this balancer's file has it


def compile_pool(router: Router, local: LocalFacts) -> snapshot.Pool:
    view, sticky = router.view, router.view.sticky
    # A peer of a later release may name a placement that this release's workers do not know.
    placement = _PLACEMENTS.get(sticky.placement, "random") if sticky.chooses else None
    own = OwnBackends(local.own)
    return snapshot.Pool(
        series=local.series[""],
        backends=tuple(_backend(router, name, local, own) for name in view.backends),
        ring=local.ring,
        tiers=tuple(tuple(sorted(tier)) for tier in router.tiers),
        gates={name: snapshot.Gate(g.offset, g.percent) for name, g in router.gates.items()},
        overflow=tuple(
            name for name in router.overflow if own.max_requests(view.backends[name].backend)
        ),
        layout=view.ring.layout,
        ipv4_prefix=sticky.ipv4_prefix,
        ipv6_prefix=sticky.ipv6_prefix,
        key=key_source(sticky.by),
        placement=placement,
        table=local.table,
        hold=view.holds,
        learns=sticky.learn,
        learned_key=key_source(view.learned_by or ""),
        cookie=compile_cookie(router.pool, sticky.cookie),
        sets_cookie=sticky.by == "cookie",
        pins=view.pins,
        connect_timeout=local.connect_timeout,
        queue_size=local.own.queue.size,
        queue_timeout=local.own.queue.timeout,
    )


def _backend(router: Router, name: str, local: LocalFacts, own: OwnBackends) -> snapshot.Backend:
    backend_view, its_token = router.view.backends[name], token(router.pool, name)
    backend = backend_view.backend
    certificate = own.certificate(backend)
    return snapshot.Backend(
        name=name,
        token=its_token,
        series=local.series[name],
        weight=backend.weight,
        endpoint=endpoints.endpoint_of(backend, local.ips(address.parse(backend.address).host)),
        send_proxy=backend.send_proxy,
        max_requests=own.max_requests(backend),
        down=backend_view.state == "down",
        relayed=name in local.relayed,
        keeps_sessions=its_token in router.pinned,
        evicted=backend_view.evicted or backend_view.abandoned,
        frozen_after=max(router.view.sticky.grace, _LEAST_SILENCE) if backend_view.frozen else None,
        move_cause=router.cause(its_token),
        client_certificate=str(certificate) if certificate else None,
        http2=backend.http2,
    )


def authorities_of(
    pools: Mapping[str, snapshot.Pool], routers: Mapping[str, Router]
) -> dict[str, bytes]:
    return {
        name: endpoints.trusted(routers[pool].view.backends[backend.name].backend)
        for pool, compiled in pools.items()
        for backend in compiled.backends
        if (name := backend.endpoint.authorities)
    }


def key_source(by: str) -> KeySource | None:
    match by.partition(":"):
        case "path", _, template if PATH_KEY in template.split("/"):
            return KeySource("path", "", path_segments(template), False, False)
        case "header", _, name if name:
            # In MCP's Streamable HTTP transport a DELETE ends the session. With any other header, a
            # DELETE is an ordinary request.
            return KeySource("header", name, (), name == "mcp-session-id", False)
        case "cookie", _, name if name:
            return KeySource("cookie", name, (), False, False)
        case "query" | "arg" as kind, _, name if name:
            return KeySource("query", name, (), False, verbatim=kind == "arg")
    return None


def compile_cookie(pool: str, cookie: Cookie) -> snapshot.Cookie:
    name = cookie.name_in(pool)
    attributes = [f"Path={cookie.path}", f"SameSite={cookie.same_site.title()}"]
    if cookie.domain:
        attributes.append(f"Domain={cookie.domain}")
    if cookie.max_age:
        attributes.append(f"Max-Age={max(1, round(cookie.max_age))}")
    if cookie.http_only:
        attributes.append("HttpOnly")
    # Browsers ignore these kinds of cookie unless they are Secure.
    must = cookie.same_site == "none" or name.lower().startswith(("__secure-", "__host-"))
    return snapshot.Cookie(
        name=name,
        second_name=cookie.second_name(pool),
        attributes="; ".join(("", *attributes)),
        secure=True if must else cookie.secure,
        same_site=cookie.same_site,
        path=cookie.path,
        max_age=cookie.max_age,
        has_gaps=cookie.same_site == "strict" or cookie.path != "/",
        may_be_an_apps=cookie.name != Cookie().name,
    )

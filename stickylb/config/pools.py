"""Pools, with what they inherit, and the routes to them."""

from collections.abc import Sequence
from typing import Any

from stickylb import address
from stickylb.config import schema, sticky
from stickylb.config.document import Node
from stickylb.config.faults import suggest
from stickylb.config.listeners import answers
from stickylb.config.machine import Files
from stickylb.routing.layout import NGINX_VNODES
from stickylb.routing.ring import point_count
from stickylb.settings import (
    DEFAULT_POOL,
    MAX_BACKENDS,
    MAX_POINTS,
    MAX_POOLS,
    Backend,
    Discovery,
    Health,
    Listener,
    Placement,
    Pool,
    Route,
    Sticky,
)


def build(
    file: schema.File, root: Node, files: Files, listeners: Sequence[Listener]
) -> tuple[dict[str, Pool], tuple[Route, ...]]:
    sections: dict[str, tuple[schema.Pool, Node]] = {
        name: (pool or schema.Pool(), root["pools"][name]) for name, pool in file.pools.items()
    }
    if root["backends"].value not in (None, "", []) or (not sections and root["pools"].intact):
        if DEFAULT_POOL in sections:
            sections.pop(DEFAULT_POOL)[1].fault("the top-level backends are this pool; keep one")
        sections = {DEFAULT_POOL: (file, root)} | sections
    if len(sections) > MAX_POOLS:
        root["pools"].fault(f"{len(sections)} pools are too many; the most is {MAX_POOLS}")
        return {}, ()

    if DEFAULT_POOL not in sections or sections[DEFAULT_POOL][0] is not file:
        _policy(file, root, file, root, serves=False)  # judged though it is only inherited
    pools = {}
    for name, (section, at) in sections.items():
        ring, stickiness, health = _policy(file, root, section, at, serves=True)
        backends, discoveries = _backends(section.backends, at["backends"], files, listeners)
        if not section.backends and at["backends"].intact:
            at["backends"].fault("a pool needs a backend, such as `backends: [127.0.0.1:9001]`")
        if at["ring"].intact and root["ring"].intact:
            _check_size(section.backends, ring, at["backends"])
        pools[name] = Pool(backends, discoveries, ring, stickiness, health)
    return pools, _routes(file.routes, root, list(pools))


def _policy(
    top: schema.Pool, root: Node, own: schema.Pool, at: Node, serves: bool
) -> tuple[Placement, Sticky, Health]:
    """The pool's ring, sticky and health: its own keys over those of the top level."""
    ring = dict(top.ring) | own.ring.given()
    keys = dict(top.sticky) | own.sticky.given()
    health = dict(top.health) | own.health.given()

    def rule_out(section: str, merged: dict[str, Any], key: str, why: str) -> None:
        """A key that cannot apply is a fault if the pool sets it, and is not inherited."""
        if getattr(own, section).given().get(key) is not None:
            at[section][key].fault(why)
        del merged[key]

    if not own.health.status and at["health"]["status"].intact:
        at["health"]["status"].fault("no status would pass; give one, such as 2xx")
    health["status"] = tuple(health["status"])
    if health["path"] is None and at["health"].intact and root["health"].intact:
        for key in ("host", "status"):
            rule_out("health", health, key, "needs health.path; without it a probe only connects")
    if ring["layout"] == "nginx" and at["ring"]["layout"].intact:
        rule_out("ring", ring, "vnodes", "layout nginx has 160 points per weight; remove it")
        for key in ("ipv4_prefix", "ipv6_prefix"):
            rule_out("sticky", keys, key, "layout nginx hashes the whole address; remove it")
    stickiness = sticky.build(keys, top.sticky, own.sticky, root["sticky"], at["sticky"], serves)
    return Placement(**ring), stickiness, Health(**health)


def _backends(
    entries: list[schema.Backend], at: Node, files: Files, listeners: Sequence[Listener]
) -> tuple[tuple[Backend, ...], tuple[Discovery, ...]]:
    backends, discoveries = [], []
    lines: dict[str, int] = {}
    for index, entry in enumerate(entries):
        here, text = at[index], entry.address or entry.dns
        if text is None or (entry.address and entry.dns):
            if here.intact:
                here.fault("needs either `address` or `dns`")
            continue
        target = address.parse(text)
        if target.path and not target.path.startswith("/"):
            text = f"unix:{files.absolute(target.path)}"
            try:
                target = address.parse(text)
            except ValueError as error:
                here["address"].fault(f"{error}, and this is {text}")
        for key, why in _inapplicable(entry, target).items():
            if entry.given().get(key) is not None:
                here[key].fault(f"{why}; remove it")
        if any(answers(listener, target.host, target.port) for listener in listeners):
            here.fault(f"{target} is where this balancer listens, a loop; change one of the ports")

        ca = files.authorities(entry.ca, here["ca"]) if entry.ca and target.tls else None
        if entry.dns:
            identity, mend = f"the dns entry {target}", "keep one"
            discoveries.append(Discovery(text, entry.weight, entry.refresh, ca, entry.server_name))
        else:
            name = entry.name or str(target)
            identity, mend = f"the name {name!r}", "give each backend its own name"
            backends.append(
                Backend(name, text, entry.weight, entry.draining, ca, entry.server_name)
            )
        if identity in lines and here["name"].intact:
            here.fault(f"{identity} is also on line {lines[identity]}; {mend}")
        lines.setdefault(identity, here.line)
    return tuple(backends), tuple(discoveries)


def _inapplicable(entry: schema.Backend, target: address.Address) -> dict[str, str]:
    keys = {} if target.tls else dict.fromkeys(("ca", "server_name"), "is only for https://")
    if entry.dns:
        return keys | dict.fromkeys(("name", "draining"), "is for one backend, not for `dns`")
    return keys | {"refresh": "is only for `dns`"}


def _check_size(entries: list[schema.Backend], ring: Placement, at: Node) -> None:
    nginx = ring.layout == "nginx"
    vnodes = NGINX_VNODES if nginx else ring.vnodes
    for index, entry in enumerate(entries):
        if nginx and not entry.weight.is_integer():
            at[index]["weight"].fault("must be a whole number with layout nginx")
        elif point_count(entry.weight, vnodes) < 1:
            at[index]["weight"].fault(f"gives no point at {vnodes} vnodes; raise one of the two")
    points = sum(point_count(entry.weight, vnodes) for entry in entries)
    if len(entries) > MAX_BACKENDS:
        at.fault(f"{len(entries)} backends are too many; a pool takes {MAX_BACKENDS}")
    elif points > MAX_POINTS:
        # Rounding adds at most half a point to each backend.
        fits = int((MAX_POINTS - len(entries) / 2) / sum(entry.weight for entry in entries))
        mend = "lower the weights" if nginx else f"lower ring.vnodes to {fits} or less"
        at.fault(f"the ring would have {points:,} points, and takes {MAX_POINTS:,}; {mend}")


def _routes(routes: list[schema.Route], root: Node, pools: list[str]) -> tuple[Route, ...]:
    named = {route.pool for route in routes}
    for index, route in enumerate(routes):
        if route.pool not in pools and route.pool not in root["pools"] and pools:
            mend = suggest(route.pool, pools)
            root["routes"][index]["pool"].drop(f"no pool is named {route.pool}; {mend}")
    for name in pools:
        if name != DEFAULT_POOL and name not in named and root["routes"].intact:
            mend = f"add one, such as `routes: [{{path: /{name}, pool: {name}}}]`"
            root["pools"][name].fault(f"no route leads to this pool; {mend}")
    return tuple(Route(**dict(route)) for route in routes)

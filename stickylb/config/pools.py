"""Pools, with what they inherit, and the routes to them."""

from collections.abc import Sequence

from msgspec.structs import replace

from stickylb import address
from stickylb.config import models, schema, sticky
from stickylb.config.document import Node
from stickylb.config.listeners import answers
from stickylb.config.machine import Files
from stickylb.config.sections import V
from stickylb.routing.layout import NGINX_VNODES
from stickylb.routing.ring import point_count
from stickylb.settings import (
    DEFAULT_POOL,
    MAX_BACKENDS,
    MAX_POINTS,
    MAX_POOLS,
    Backend,
    Discovery,
    Listener,
    Placement,
    Pool,
    Route,
)
from stickylb.settings.spelling import suggest


def build(
    file: schema.File,
    root: Node,
    files: Files,
    listeners: Sequence[Listener],
    routes: Sequence[Route],
) -> dict[str, Pool]:
    empty = models.read(schema.Pool, {})
    sections = {name: (pool or empty, root["pools"][name]) for name, pool in file.pools.items()}
    if root["backends"].value not in (None, "", []) or (not sections and root["pools"].intact):
        if DEFAULT_POOL in sections:
            sections.pop(DEFAULT_POOL)[1].fault("the top-level backends are this pool; keep one")
        sections = {DEFAULT_POOL: (file, root)} | sections
    if len(sections) > MAX_POOLS:
        root["pools"].fault(f"{len(sections)} pools are too many; the most is {MAX_POOLS}")
        return {}

    top = file.over(Pool(sticky=sticky.as_written(file.sticky)))
    if DEFAULT_POOL not in sections or sections[DEFAULT_POOL][0] is not file:
        _inherit(top, root, file, root, serves=False)  # judged though it is only inherited
    pools = {}
    for name, (section, at) in sections.items():
        pool = _inherit(top, root, section, at, serves=True)
        backends, discoveries = _backends(section.backends, at["backends"], files, listeners)
        if not section.backends and at["backends"].intact:
            at["backends"].fault("a pool needs a backend, such as `backends: [127.0.0.1:9001]`")
        if at["ring"].intact and root["ring"].intact:
            _check_size(section.backends, pool.ring, at["backends"])
        pools[name] = replace(pool, backends=backends, discoveries=discoveries)
    _check_routes(routes, root, list(pools))
    return pools


def _inherit(top: Pool, root: Node, own: schema.Pool, at: Node, serves: bool) -> Pool:
    """The pool without its backends: its own keys over those of the top level."""

    def rule_out(value: V, section: str, keys: tuple[str, ...], why: str) -> V:
        """A key that cannot apply is a fault if the pool sets it, and is not inherited."""
        for key in keys:
            if own.given(section).get(key) is not None:
                at[section][key].fault(why)
        return _without(value, *keys)

    pool = own.over(top)
    ring, stickiness, health = pool.ring, own.sticky.over(top.sticky), pool.health
    if own.given("health").get("status") == () and at["health"]["status"].intact:
        at["health"]["status"].fault("no status would pass; give one, such as 2xx")
    if health.path is None and at["health"].intact and root["health"].intact:
        why = "needs health.path; without it a probe only connects"
        health = rule_out(health, "health", ("host", "status"), why)
    if ring.layout == "nginx" and at["ring"]["layout"].intact:
        why = "layout nginx has 160 points per weight; remove it"
        ring = rule_out(ring, "ring", ("vnodes",), why)
        why = "layout nginx hashes the whole address; remove it"
        stickiness = rule_out(stickiness, "sticky", ("ipv4_prefix", "ipv6_prefix"), why)
    stickiness = sticky.settle(stickiness, own.sticky, root["sticky"], at["sticky"], serves)
    return replace(pool, ring=ring, sticky=stickiness, health=health)


def _without(value: V, *keys: str) -> V:
    """With those keys back at their defaults."""
    defaults = type(value)()
    return replace(value, **{key: getattr(defaults, key) for key in keys})


def _backends(
    entries: Sequence[schema.Backend], at: Node, files: Files, listeners: Sequence[Listener]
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

        path = entry.given().get("ca")
        ca = files.authorities(path, here["ca"]) if path and target.tls else None
        if entry.dns:
            identity, mend = f"the dns entry {target}", "keep one"
            discoveries.append(replace(entry.over(Discovery(text)), ca=ca))
        else:
            name = entry.name or str(target)
            identity, mend = f"the name {name!r}", "give each backend its own name"
            backends.append(replace(entry.over(Backend(name, text)), ca=ca))
        if identity in lines and here["name"].intact:
            here.fault(f"{identity} is also on line {lines[identity]}; {mend}")
        lines.setdefault(identity, here.line)
    return tuple(backends), tuple(discoveries)


def _inapplicable(entry: schema.Backend, target: address.Address) -> dict[str, str]:
    keys = {} if target.tls else dict.fromkeys(("ca", "server_name"), "is only for https://")
    if entry.dns:
        fields, why = Discovery.__struct_fields__, "is for one backend, not for `dns`"
    else:
        fields, why = Backend.__struct_fields__, "is only for `dns`"
    return keys | {key: why for key in entry.given() if key not in fields}


def _check_size(entries: Sequence[schema.Backend], ring: Placement, at: Node) -> None:
    nginx = ring.layout == "nginx"
    vnodes = NGINX_VNODES if nginx else ring.vnodes
    weights = [entry.over(Backend("", "")).weight for entry in entries]
    for index, weight in enumerate(weights):
        if nginx and not weight.is_integer():
            at[index]["weight"].fault("must be a whole number with layout nginx")
        elif point_count(weight, vnodes) < 1:
            at[index]["weight"].fault(f"gives no point at {vnodes} vnodes; raise one of the two")
    points = sum(point_count(weight, vnodes) for weight in weights)
    if len(entries) > MAX_BACKENDS:
        at.fault(f"{len(entries)} backends are too many; a pool takes {MAX_BACKENDS}")
    elif points > MAX_POINTS:
        # Rounding adds at most half a point to each backend.
        fits = int((MAX_POINTS - len(entries) / 2) / sum(weights))
        mend = "lower the weights" if nginx else f"lower ring.vnodes to {fits} or less"
        at.fault(f"the ring would have {points:,} points, and takes {MAX_POINTS:,}; {mend}")


def _check_routes(routes: Sequence[Route], root: Node, pools: list[str]) -> None:
    named = {route.pool for route in routes}
    for index, route in enumerate(routes):
        if route.pool not in pools and route.pool not in root["pools"] and pools:
            mend = suggest(route.pool, pools)
            root["routes"][index]["pool"].drop(f"no pool is named {route.pool}; {mend}")
    for name in pools:
        if name != DEFAULT_POOL and name not in named and root["routes"].intact:
            mend = f"add one, such as `routes: [{{path: /{name}, pool: {name}}}]`"
            root["pools"][name].fault(f"no route leads to this pool; {mend}")

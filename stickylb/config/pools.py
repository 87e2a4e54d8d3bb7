"""The pools of a file, and their backends."""

from collections.abc import Sequence

from msgspec.structs import asdict, replace

from stickylb import address
from stickylb.config import inheritance, models, reach, schema
from stickylb.config.document import Node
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
    Certificate,
    Discovery,
    Listener,
    Placement,
    Pool,
    Route,
)

_OF_TLS = ("ca", "server_name", "cert", "key")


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

    top, tcp_only = inheritance.top_level(file), reach.only_by_tcp(listeners, routes)
    # Top-level keys normally count as the default pool's own. But if that pool gets only TCP while
    # other pools get HTTP, the keys were meant for the others, so it only inherits them.
    top_is_a_pool = any(section is file for section, _ in sections.values()) and (
        DEFAULT_POOL not in tcp_only or sections.keys() <= tcp_only
    )
    if not top_is_a_pool:
        inheritance.inherit(top, root, file, root, serves=False)  # only to report its faults
    pools = {}
    for name, (section, at) in sections.items():
        own = empty if section is file and not top_is_a_pool else section
        inherited = inheritance.for_tcp(top) if name in tcp_only else top
        pool = inheritance.inherit(inherited, root, own, at, serves=True)
        backends, discoveries = _backends(section.backends, at["backends"], files, listeners)
        if not section.backends and at["backends"].intact:
            at["backends"].fault("a pool needs a backend, such as `backends: [127.0.0.1:9001]`")
        if at["ring"].intact and root["ring"].intact:
            _check_size(section.backends, pool.ring, at["backends"])
        pools[name] = replace(pool, backends=backends, discoveries=discoveries)
    reach.check(listeners, routes, pools, root)
    return pools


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
        paths = {"ca": ca, **_client_certificate(entry, here, files)} if target.tls else {}
        if entry.dns:
            identity, mend = f"the dns entry {target}", "keep one"
            discoveries.append(replace(entry.over(Discovery(text)), **paths))
        else:
            name = entry.name or str(target)
            identity, mend = f"the name {name!r}", "give each backend its own name"
            backends.append(replace(entry.over(Backend(name, text)), **paths))
        if identity in lines and here["name"].intact:
            here.fault(f"{identity} is also on line {lines[identity]}; {mend}")
        lines.setdefault(identity, here.line)
    return tuple(backends), tuple(discoveries)


def _client_certificate(entry: schema.Backend, at: Node, files: Files) -> dict[str, str]:
    cert, key = map(entry.given().get, ("cert", "key"))
    if cert and key:
        return asdict(files.certificate(Certificate(cert, key), at))
    given, lacking = ("cert", "key") if cert else ("key", "cert")
    if (cert or key) and at[lacking].intact:
        at[given].fault(f"needs `{lacking}` beside it; one file may be given as both")
    return {}


def _inapplicable(entry: schema.Backend, target: address.Address) -> dict[str, str]:
    keys = {} if target.tls else dict.fromkeys(_OF_TLS, "is only for https://")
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

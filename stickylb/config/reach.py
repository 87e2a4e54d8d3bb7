"""Which pools HTTP requests and TCP connections reach, and the faults in what leads to them."""

from collections.abc import Mapping, Sequence

from stickylb.config.document import Node
from stickylb.settings import DEFAULT_POOL, Listener, Pool, Route
from stickylb.settings.spelling import suggest

TCP_STICKY_BY = ("ip", "none")  # a connection has an address, and no other key


def by_tcp(listeners: Sequence[Listener]) -> set[str]:
    return {listener.tcp for listener in listeners if listener.tcp}


def by_http(listeners: Sequence[Listener], routes: Sequence[Route]) -> set[str]:
    """The pools that routes name, and the default one if any request is left for it."""
    pools = {route.pool for route in routes}
    if has_http(listeners) and all(route.host or route.path for route in routes):
        pools.add(DEFAULT_POOL)
    return pools


def only_by_tcp(listeners: Sequence[Listener], routes: Sequence[Route]) -> set[str]:
    return by_tcp(listeners) - by_http(listeners, routes)


def has_http(listeners: Sequence[Listener]) -> bool:
    """Whether any listener serves HTTP. A redirecting one does, as it passes on ACME challenges."""
    return any(listener.tcp is None for listener in listeners)


def check(
    listeners: Sequence[Listener], routes: Sequence[Route], pools: Mapping[str, Pool], root: Node
) -> None:
    named = [(route.pool, root["routes"][i]["pool"]) for i, route in enumerate(routes)]
    named += [(each.tcp, root["listen"][i]["tcp"]) for i, each in enumerate(listeners) if each.tcp]
    for name, at in named:
        if name not in pools and name not in root["pools"] and pools:
            at.drop(f"no pool is named {name}; {suggest(name, pools)}")
    if not (root["routes"].intact and root["listen"].intact):
        return  # what was dropped may have led to any pool

    reached, tcp_only = {name for name, _ in named}, only_by_tcp(listeners, routes)
    for name, pool in pools.items():
        at_top = name == DEFAULT_POOL and name not in root["pools"]
        at = root if at_top else root["pools"][name]
        if name != DEFAULT_POOL and name not in reached:
            route = f"routes: [{{path: /{name}, pool: {name}}}]"
            at.fault(
                "no route leads to this pool, and no tcp listener; add a route, such as "
                f"`{route}`, or give a listener `tcp: {name}`"
            )
        if name in tcp_only and pool.sticky.by not in TCP_STICKY_BY:
            at["sticky"]["by"].fault(
                f"only tcp listeners lead to pool {name}, and a TCP connection has no "
                f"{pool.sticky.by.partition(':')[0]}; write `by: ip` or `by: none`"
            )

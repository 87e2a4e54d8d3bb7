"""The balancer's state, as /api/status gives it. Fields may be added, and none may change."""

from dataclasses import asdict

import msgspec

from stickylb import __version__
from stickylb.cluster import union
from stickylb.cluster.derived import routing_digest
from stickylb.cluster.records import BackendId, Member
from stickylb.control.balancer import Balancer
from stickylb.control.driver import NOWHERE
from stickylb.ipc import counters
from stickylb.ipc.counters import Total
from stickylb.routing.router import token
from stickylb.routing.view import BackendView, View


def status(balancer: Balancer) -> dict[str, object]:
    node, totals = balancer.node, balancer.supervisor.totals()
    views = {name: router.view for name, router in balancer.publisher.routers.items()}
    return {
        "node": node.author.me.node,
        "version": __version__,
        "ready": balancer.ready and not balancer.stopping,
        "routing_digest": routing_digest(views),
        "config_drift": bool(node.derived.drift),
        "drift": node.derived.drift,
        "warnings": [warning._asdict() for warning in balancer.warnings.current()],
        "members": [
            {
                "name": name,
                "state": member.state,
                "address": None if member.address == NOWHERE else member.address,
                "incarnation": member.incarnation,
            }
            for name, member in sorted(members(balancer).items())
        ],
        "pools": {name: _pool(balancer, name, views[name], totals) for name in sorted(views)},
        "events": [asdict(event) for event in reversed(balancer.history.events)],
    }


def members(balancer: Balancer) -> dict[str, Member]:
    """This one too."""
    me = balancer.node.author.me
    return {**balancer.node.store.members, me.node: me}


def _pool(balancer: Balancer, name: str, view: View, totals: dict[int, Total]) -> dict[str, object]:
    table, series = balancer.hold_store.tables.get(name), balancer.publisher.series
    absent = [b for of, b in balancer.node.store.overrides if of == name and b not in view.backends]
    return {
        "ring": msgspec.structs.asdict(view.ring),
        "points": len(balancer.publisher.routers[name].ring),
        "sticky": msgspec.structs.asdict(view.sticky)
        | {"cookie": msgspec.structs.asdict(view.sticky.cookie), "place": view.sticky.placement},
        "sessions": None if table is None else len(table),
        "backends": [
            backend(balancer, (name, b), backend_view, totals[series[name, b]])
            for b, backend_view in sorted(view.backends.items())
        ],
        # Those that are not in the pool, but have overrides: removed ones, mostly.
        "absent": [
            {"name": b, **overrides}
            for b in sorted(absent)
            if (overrides := _overrides(balancer, (name, b)))["overrides"]
        ],
    }


def backend(
    balancer: Balancer, key: BackendId, backend_view: BackendView, total: Total
) -> dict[str, object]:
    verdict, words = balancer.node.derived.verdicts.get(key), total.words
    return {
        "name": key[1],
        "address": backend_view.backend.address,
        "weight": backend_view.backend.weight,
        "source": backend_view.backend.source,
        "state": backend_view.state,
        "reason": verdict.reason if verdict else "",
        "votes": [
            {"node": vote.node, "state": "up" if vote.passing else "down", "reason": vote.reason}
            for vote in (verdict.votes if verdict else ())
        ],
        "damped": bool(verdict and verdict.damped),
        "usable": backend_view.usable,
        "draining": backend_view.draining,
        "leaving": backend_view.leaving,
        "released": backend_view.released,
        "through_peer": key in balancer.node.paths.relayed,
        "share": balancer.history.shares.get(key[0], {}).get(key[1], 0.0),
        "sessions": balancer.loads.held(key),
        "cookie": f"{token(*key):016x}",
        **_overrides(balancer, key),
        # The rest are this balancer's own.
        "in_flight": words[counters.IN_FLIGHT],
        "tunnels": words[counters.TUNNELS],
        "requests": total.codes.total(),
        "responses_5xx": sum(count for code, count in total.codes.items() if code >= 500),
        "errors": sum(words[counters.ERRORS : counters.MOVES]),
        "timed_requests": sum(words[counters.BUCKETS :]),
        "seconds": words[counters.MICROSECONDS] / 1e6,
    }


def _overrides(balancer: Balancer, key: BackendId) -> dict[str, object]:
    """What operators have set, and what the files say, if any has this backend."""
    pool = balancer.node.derived.pools.get(key[0])
    listed = pool.listed.get(key[1]) if pool else None
    fields = ("address", "weight", "draining")
    return {
        "overrides": union.values(balancer.node.store.overrides.get(key, {})),
        "file": listed and {field: getattr(listed, field) for field in fields},
    }

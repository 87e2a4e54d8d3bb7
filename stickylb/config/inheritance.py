"""What a pool takes from the top level of the file, and what it goes without."""

from msgspec.structs import replace

from stickylb.config import schema, sticky
from stickylb.config.document import Node
from stickylb.config.reach import TCP_STICKY_BY
from stickylb.config.sections import V
from stickylb.settings import Pool

_OF_A_REQUEST = ("host", "status", "method", "expect")  # the keys of `health` that need its `path`
# A pool does not inherit these sections here. The top level's versions have more keys, and apply to
# the whole balancer.
_ONLY_ITS_OWN = ("timeouts", "limits", "headers")


def top_level(file: schema.File) -> Pool:
    return _without(file.over(Pool(sticky=sticky.as_written(file.sticky))), *_ONLY_ITS_OWN)


def inherit(top: Pool, root: Node, own: schema.Pool, at: Node, serves: bool) -> Pool:
    """The pool without its backends: its own keys over those of the top level."""

    def rule_out(value: V, section: str, keys: tuple[str, ...], why: str) -> V:
        """A key that cannot apply is a fault if the pool sets it, and is not inherited."""
        for key in keys:
            if own.given(section).get(key) is not None:
                at[section][key].fault(why)
        return _without(value, *keys)

    pool = own.over(top)
    if isinstance(own, schema.File):
        pool = _without(pool, *_ONLY_ITS_OWN)
    ring, stickiness, health = pool.ring, own.sticky.over(top.sticky), pool.health
    if own.given("health").get("status") == () and at["health"]["status"].intact:
        at["health"]["status"].fault("no status would pass; give one, such as 2xx")
    if health.path is None and at["health"].intact and root["health"].intact:
        why = "needs health.path; without it a probe only connects"
        health = rule_out(health, "health", _OF_A_REQUEST, why)
    if health.method == "HEAD" and health.expect is not None:
        if own.given("health").get("expect") is None:
            health = _without(health, "expect")
        else:
            at["health"]["expect"].fault("the answer to a HEAD has no body; remove one of the two")
    if ring.layout == "nginx" and at["ring"]["layout"].intact:
        why = "layout nginx has 160 points per weight; remove it"
        ring = rule_out(ring, "ring", ("vnodes",), why)
        why = "layout nginx hashes the whole address; remove it"
        stickiness = rule_out(stickiness, "sticky", ("ipv4_prefix", "ipv6_prefix"), why)
    stickiness = sticky.settle(stickiness, own.sticky, root["sticky"], at["sticky"], serves)
    return replace(pool, ring=ring, sticky=stickiness, health=health)


def for_tcp(top: Pool) -> Pool:
    """The top level without what only HTTP can use, for a pool that only tcp listeners reach."""
    stickiness = _without(top.sticky, "cookie", "learn")
    if stickiness.by not in TCP_STICKY_BY:
        stickiness = _without(stickiness, "by", "place")
    health = _without(top.health, "path", "port", *_OF_A_REQUEST)
    return replace(top, sticky=stickiness, health=health)


def _without(value: V, *keys: str) -> V:
    """With those keys back at their defaults."""
    defaults = type(value)()
    return replace(value, **{key: getattr(defaults, key) for key in keys})

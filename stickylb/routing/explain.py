"""Where a client goes, and why, in a sentence."""

import re
from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

from stickylb.routing.keys import parse_ip
from stickylb.routing.layout import Key, address_key, text_key
from stickylb.routing.router import Router

_COOKIE = re.compile(r"[0-9a-f]{16}")
_MOST_NAMED = 3  # unusable backends in one sentence


class Explanation(NamedTuple):
    key: str  # the text that is hashed
    position: int
    backend: str | None
    preference: list[str]
    reason: str


def key_for(router: Router, text: str) -> Key:
    """An address or, where the pool is not keyed by address, a value. Raises ValueError."""
    sticky, layout = router.view.sticky, router.view.ring.layout
    if (address := parse_ip(text)) is not None:
        return address_key(address, sticky.ipv4_prefix, sticky.ipv6_prefix, layout)
    if sticky.by == "ip" or not text:
        raise ValueError(f"{text!r} is not an IP address")
    if sticky.by == "cookie" and not _COOKIE.fullmatch(text):
        raise ValueError(f"{text!r} is neither an IP address nor a value of our cookie")
    return text_key(text, layout)


def explain(
    router: Router,
    text: str,
    held: Callable[[int], int | None] = lambda session: None,
    verdict: Callable[[str], str] = lambda backend: "",
) -> Explanation:
    """`held` gives the token that a session is held by, and `verdict` why a backend is down."""
    key, sticky = key_for(router, text), router.view.sticky
    is_address = parse_ip(text) is not None
    preference = router.ring.preference(key.position)
    backend = router.first(key.position)
    reason = _by_ring(router, preference, backend, "address" if is_address else "key", verdict)

    if sticky.by == "cookie" and not is_address:
        backend, preference = router.pinned.get(int(text, 16)), []
        reason = f"this cookie names {backend}"
        if backend is None:
            reason = f"this cookie {_stale(router, int(text, 16))}, and will be replaced"
    elif sticky.by == "cookie":
        if sticky.cookie.place == "random":
            reason = (
                f"a newcomer is placed at random, and then by its cookie; failing that, {reason}"
            )
        else:
            reason = f"a cookie decides; without one, {reason}"
    elif (pin := held(key.session)) is not None:
        pinned = router.pinned.get(pin)
        if pinned is None:
            reason = f"its hold {_stale(router, pin)}; {reason}"
        elif pinned == backend:
            reason = f"a hold keeps this session on {pinned}; {reason}"
        else:
            backend, reason = pinned, f"a hold keeps this session on {pinned}; without it, {reason}"
    return Explanation(key.text, key.position, backend, preference, reason)


def _stale(router: Router, pin: int) -> str:
    cause = {"down": "is down", "drain": "was drained by force"}.get(router.cause(pin))
    return f"names {router.named[pin]}, which {cause}" if cause else "names no backend of the pool"


def _by_ring(
    router: Router,
    preference: list[str],
    chosen: str | None,
    noun: str,
    verdict: Callable[[str], str],
) -> str:
    def trouble(name: str) -> str:
        standing = router.view.backends[name]
        if standing.state == "down":
            return ", ".join(filter(None, ("is down", verdict(name))))
        return "is draining" if standing.draining else "has no verdict yet"

    if chosen is None:
        return "the pool has no backends"
    owner, *skipped = [preference[0], *takewhile(chosen.__ne__, preference[1:])]
    if not router.view.backends[chosen].usable:
        anyway = f"no backend is usable, so {chosen} is tried anyway"
        return f"{owner} owns this {noun} but {trouble(owner)}; {anyway}"
    if owner == chosen:
        return f"{owner} owns this {noun}"
    clauses = [f"{owner} owns this {noun} but {trouble(owner)}"]
    clauses += [f"{name} {trouble(name)}" for name in skipped[: _MOST_NAMED - 1]]
    if len(skipped) >= _MOST_NAMED:
        clauses.append(f"{len(skipped) - _MOST_NAMED + 1} more are not usable")
    return "; ".join((*clauses, f"next is {chosen}"))

"""Which changes of a pool's settings give clients new keys, and which leave their pins intact."""

from collections.abc import Iterator

from stickylb.routing.view import View
from stickylb.settings import Sticky


def placed_by(sticky: Sticky) -> str:
    return sticky.cookie.place if sticky.by == "cookie" else sticky.by


def rekeying(old: View, new: View) -> Iterator[str]:
    """The changes that give a client a position unrelated to the one that it had."""
    was, now = old.sticky, new.sticky
    if old.ring.layout != new.ring.layout:
        yield f"ring.layout changes from {old.ring.layout} to {new.ring.layout}"
    if placed_by(was) != placed_by(now) and was.by != now.by:
        yield f"sticky.by changes from {was.by} to {now.by}"
    elif placed_by(was) != placed_by(now):
        yield f"sticky.cookie.place changes from {was.cookie.place} to {now.cookie.place}"
    elif placed_by(now) == "ip" and was.ipv4_prefix != now.ipv4_prefix:
        yield f"sticky.ipv4_prefix changes from {was.ipv4_prefix} to {now.ipv4_prefix}"
    elif placed_by(now) == "random" and was.cookie.name != now.cookie.name:
        yield f"sticky.cookie.name changes from {was.cookie.name} to {now.cookie.name}"


def pinned_by(old: View, new: View) -> str | None:
    was, now = old.sticky, new.sticky
    if was.by == now.by == "cookie":
        return "cookie" if was.cookie.name == now.cookie.name else None
    same_keys = was.by == now.by and (now.by != "ip" or was.ipv4_prefix == now.ipv4_prefix)
    return "hold" if old.holds and new.holds and same_keys else None

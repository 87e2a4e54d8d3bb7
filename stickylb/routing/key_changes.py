"""Which changes of a pool's settings give clients new keys, and which leave their pins intact."""

from collections.abc import Iterator

from stickylb.routing.view import View
from stickylb.settings import Sticky


def placed_by(sticky: Sticky) -> str:
    """What decides where a newcomer goes: a kind of key, or else `sticky.place`."""
    return sticky.placement if sticky.chooses else sticky.by


def is_chosen(sticky: Sticky) -> bool:
    """Whether chance or load places newcomers, so that a client has no position on the ring."""
    return sticky.chooses and sticky.placement != "ip"


def rekeying(old: View, new: View) -> Iterator[str]:
    """The changes that give a client a position unrelated to the one that it had."""
    was, now = old.sticky, new.sticky
    if old.ring.layout != new.ring.layout:
        yield f"ring.layout changes from {old.ring.layout} to {new.ring.layout}"
    if was.by != now.by and (placed_by(was) != placed_by(now) or is_chosen(now)):
        yield f"sticky.by changes from {was.by} to {now.by}"
    elif was.by == now.by and was.learn != now.learn:
        yield f"sticky.learn is turned {'on' if now.learn else 'off'}"
    elif is_chosen(was) != is_chosen(now):
        key = "place" if was.place or now.place or now.by != "cookie" else "cookie.place"
        yield f"sticky.{key} changes from {was.placement} to {now.placement}"
    elif placed_by(now) == "ip" and was.ipv4_prefix != now.ipv4_prefix:
        yield f"sticky.ipv4_prefix changes from {was.ipv4_prefix} to {now.ipv4_prefix}"
    elif is_chosen(now) and now.by == "cookie" and was.cookie.name != now.cookie.name:
        yield f"sticky.cookie.name changes from {was.cookie.name} to {now.cookie.name}"


def pinned_by(old: View, new: View) -> str | None:
    """What keeps live sessions in place through a change, for as long as they are in use."""
    was, now = old.sticky, new.sticky
    # A pool that takes up `learn` still honours our cookie and holds on addresses, and one that
    # takes up our cookie still honours learned keys.
    if was.by == "cookie" and (now.by == "cookie" or now.learn):
        return "cookie" if was.cookie.name == now.cookie.name else None
    if was.learn and now.by == "cookie":
        return "hold"
    if was.by == "ip":
        same_keys = (now.by == "ip" or now.learn) and was.ipv4_prefix == now.ipv4_prefix
    else:
        same_keys = was.by == now.by
    return "hold" if old.holds and new.holds and same_keys else None

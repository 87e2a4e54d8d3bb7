"""A plan's warnings: why a change moves more clients than it must, and its other harms."""

from collections.abc import Iterator

from stickylb import address
from stickylb.routing import moves
from stickylb.routing.key_changes import is_chosen, pinned_by, placed_by
from stickylb.routing.moves import Moves
from stickylb.routing.router import Router
from stickylb.routing.view import View
from stickylb.settings import Sticky

_MOST = 0.5
_WASTEFUL = 1.25  # times the least that any scheme could move
_NOISE = 0.02  # a share that is not worth a warning


def reshuffling(old: View, new: View, found: Moves) -> Iterator[str]:
    """The changes that put a backend's points elsewhere."""
    if old.ring.layout != new.ring.layout or not found.moved:
        return
    if old.ring.vnodes != new.ring.vnodes:
        yield (
            f"ring.vnodes changes from {old.ring.vnodes} to {new.ring.vnodes}, which changes "
            "every backend's points, and moves clients among all of them"
        )
    gone = {address.parse(b.address): b.name for b in old.on_ring if b.name not in new.backends}
    for backend in new.on_ring:
        was = gone.get(address.parse(backend.address))
        if was and backend.name not in old.backends:
            same = found.flows.get((was, backend.name), 0)
            effect = (
                "holds and cookies go by the name"
                if new.ring.layout == "nginx"
                else "the ring hashes the name"
            )
            yield (
                f"{was} is renamed to {backend.name}, and {effect}; {same:.1%} of clients move "
                f"only in name. Keep `name: {was}` to move none"
            )


def excess(old: View, new: View, moved: float, least: float) -> Iterator[str]:
    if moved > _WASTEFUL * least + _NOISE:
        had, has = ({each.name for each in view.on_ring} for view in (old, new))
        why = "some backends gain points while others lose theirs, or all gain or lose together"
        if new.ring.layout == "nginx":
            why += " (this layout hashes each address as it is typed)"
        elif had - has and has - had:
            why = "backends join and leave at once; one that takes over a name takes its clients"
        yield f"this moves {moved:.1%} of clients where {least:.1%} would do, because {why}"
    elif moved > _MOST:
        yield "most clients move, because the backends' shares change that much"


def side_effects(before: Router, after: Router, found: Moves, exact: bool) -> Iterator[str]:
    """Harm that the moved share does not show."""
    old, new = before.view, after.view
    if not any(each.usable for each in new.backends.values()):
        yield "no backend would be usable"
    was, now = old.sticky, new.sticky
    if exact and placed_by(now) == "ip" and was.ipv6_prefix != now.ipv6_prefix:
        yield (
            f"sticky.ipv6_prefix changes from {was.ipv6_prefix} to {now.ipv6_prefix}, so about "
            f"{moves.reshuffled(found.before, found.after):.0%} of IPv6 clients move; "
            "the figures are for IPv4"
        )
    elif placed_by(now) != "ip" and not is_chosen(now) and _prefixes(was) != _prefixes(now):
        yield f"a prefix changes, so clients with no {now.by} are placed afresh"
    if pinned_by(old, new) == "hold" and now.by == "ip" and _ipv6_bits(old) != _ipv6_bits(new):
        yield (
            f"IPv6 clients lose their holds, as {_ipv6_bits(new)} bits of their address count "
            f"instead of {_ipv6_bits(old)}; see sticky.ipv6_prefix"
        )
    if now.by == "none" and is_chosen(now):
        yield "with `by: none` no client keeps a backend, so the figures are shares of requests"
    if was.learn and not now.learn and was.by == now.by:
        yield f"keys that backends issue in {now.by} will follow the ring, and miss their sessions"
    for backend in new.on_ring:
        if backend.name in found.before:
            had = old.backends[backend.name].backend.address
            if address.parse(had) != address.parse(backend.address):
                yield (
                    f"{backend.name} moves from {had} to {backend.address}; the clients that "
                    "stay with it reach another server, and do not count as moved"
                )


def _ipv6_bits(view: View) -> int:
    return 128 if view.ring.layout == "nginx" else view.sticky.ipv6_prefix


def _prefixes(sticky: Sticky) -> tuple[int, int]:
    return sticky.ipv4_prefix, sticky.ipv6_prefix

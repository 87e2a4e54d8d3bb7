"""What a change to a pool would move, before it is made.

A plan has two figures. `moved` is the share of the ring that changes hands, which is every client
that nothing pins. `sessions` says what becomes of those that a hold or a cookie does pin.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from stickylb import address
from stickylb.routing import layout, moves
from stickylb.routing.moves import Moves
from stickylb.routing.router import Router
from stickylb.routing.view import Standing, View
from stickylb.settings import Backend, Discovery, Pool, Sticky

_MOST = 0.5
_WASTEFUL = 1.25  # times the least
_NOISE = 0.02  # a share that is not worth a warning

# From what the files say of a backend, if they have it, to what its overrides make of that.
Override = Callable[[Backend | None], Backend | None]


class Present(NamedTuple):
    """A pool as it is now. Of a file, only the view is known."""

    view: View
    overrides: Mapping[str, Override] = {}
    held: Mapping[str, int] | None = None  # sessions, by backend


class Sessions(NamedTuple):
    """What becomes of the live sessions of a pool that pins them."""

    pinned_by: str | None  # "hold" or "cookie"; None if the change undoes the pins
    moved_share: float
    kept_share: float  # those that the ring would move, and the pins do not
    held: int | None  # how many there are, if a table counts them
    lingering: list[str]  # backends that leave the file, and keep their sessions until idle


class Plan(NamedTuple):
    moves: Moves
    moved: float
    least: float
    exact: bool  # or an expectation, as clients get new keys
    sessions: Sessions | None
    warnings: list[str]


def as_written(pool: Pool) -> View:
    """A file's pool, with every backend up and no `dns` entry looked up."""
    return View(pool.ring, pool.sticky, {each.name: Standing(each) for each in pool.backends})


def not_looked_up(entry: Discovery) -> str:
    return f"dns {entry.dns} is not looked up, so its backends are not counted"


def router(pool: str, view: View) -> Router:
    return Router(pool, view, layout.build(layout.footprints(view.on_ring, view.ring)))


def future(present: Present, new: Pool) -> View:
    """The view once every balancer has the new file. An address with no verdict counts as up."""
    listed, old = _listed(present.view, new), present.view.backends
    states = {address.parse(each.backend.address): each.state for each in old.values()}
    standings = {}
    for name in sorted({*listed, *present.overrides}):
        backend = listed.get(name)
        if name in present.overrides:
            backend = present.overrides[name](backend)
        if backend is None:
            continue
        state = states.get(address.parse(backend.address), "up")
        if name in old and old[name].backend.address == backend.address:
            state = old[name].state
        standings[name] = Standing(backend, state)
    return View(new.ring, new.sticky, standings)


def _listed(view: View, new: Pool) -> dict[str, Backend]:
    """The new file's backends, and those that are known for its `dns` entries."""
    weights = {entry.dns: entry.weight for entry in new.discoveries}
    found = {
        each.name: replace(each, weight=weights[each.source], draining=False)
        for each in view.on_ring
        if each.source is not None and each.source in weights
    }
    return found | {each.name: each for each in new.backends}


def changes(present: Present, new: Pool) -> bool:
    """Whether the new file changes anything that routing depends on."""

    def facts(view: View) -> object:
        backends = {each.name: (each.address, each.weight, each.draining) for each in view.on_ring}
        return view.ring, view.sticky, backends

    return facts(present.view) != facts(future(present, new))


def plan(pool: str, present: Present, new: Pool | None, dead: Collection[str] = ()) -> Plan:
    """Raises ValueError for a dead backend that is in the pool neither before nor after."""
    old = present.view
    intended = old if new is None else future(present, new)
    for name in dead:
        if name not in old.backends and name not in intended.backends:
            raise ValueError(f"pool {pool} has no backend {name!r}")
    alive = {name: each for name, each in intended.backends.items() if name not in dead}
    view = replace(intended, backends=alive)
    before, after = router(pool, old), router(pool, view)
    rekeyed = list(_rekeying(old, view))
    found = (moves.reshuffle if rekeyed else moves.moves)(before, after)
    stranded = bool(found.before) and not found.after
    moved, least = (1.0, 1.0) if stranded else (min(found.moved, 1.0), found.least)

    warnings = [f"{cause}, so every client is placed afresh" for cause in rekeyed]
    warnings += _reshuffling(old, intended, found)
    if not warnings and not stranded:
        warnings += _excess(old, view, moved, least)
    warnings += _side_effects(before, after, found, exact=not rekeyed)
    if new is not None:
        warnings += _not_followed(present, new)
    sessions = _sessions(present, view, found, dead)
    return Plan(found, moved, least, not rekeyed, sessions, warnings)


def _placed_by(sticky: Sticky) -> str:
    return sticky.cookie.place if sticky.by == "cookie" else sticky.by


def _rekeying(old: View, new: View) -> Iterator[str]:
    """The changes that give a client a position unrelated to the one that it had."""
    was, now = old.sticky, new.sticky
    if old.ring.layout != new.ring.layout:
        yield f"ring.layout changes from {old.ring.layout} to {new.ring.layout}"
    if _placed_by(was) != _placed_by(now) and was.by != now.by:
        yield f"sticky.by changes from {was.by} to {now.by}"
    elif _placed_by(was) != _placed_by(now):
        yield f"sticky.cookie.place changes from {was.cookie.place} to {now.cookie.place}"
    elif _placed_by(now) == "ip" and was.ipv4_prefix != now.ipv4_prefix:
        yield f"sticky.ipv4_prefix changes from {was.ipv4_prefix} to {now.ipv4_prefix}"
    elif _placed_by(now) == "random" and was.cookie.name != now.cookie.name:
        yield f"sticky.cookie.name changes from {was.cookie.name} to {now.cookie.name}"


def _reshuffling(old: View, new: View, found: Moves) -> Iterator[str]:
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


def _excess(old: View, new: View, moved: float, least: float) -> Iterator[str]:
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


def _side_effects(before: Router, after: Router, found: Moves, exact: bool) -> Iterator[str]:
    """Harm that the moved share does not show."""
    old, new = before.view, after.view
    if not any(each.usable for each in new.backends.values()):
        yield "no backend would be usable"
    was, now = old.sticky, new.sticky
    if exact and _placed_by(now) == "ip" and was.ipv6_prefix != now.ipv6_prefix:
        yield (
            f"sticky.ipv6_prefix changes from {was.ipv6_prefix} to {now.ipv6_prefix}, so about "
            f"{moves.reshuffle(before, after).moved:.0%} of IPv6 clients move; "
            "the figures are for IPv4"
        )
    elif _placed_by(now) not in ("ip", "random") and _prefixes(was) != _prefixes(now):
        yield f"a prefix changes, so clients with no {now.by} are placed afresh"
    if _pinned_by(old, new) == "hold" and now.by == "ip" and _ipv6_bits(old) != _ipv6_bits(new):
        yield (
            f"IPv6 clients lose their holds, as {_ipv6_bits(new)} bits of their address count "
            f"instead of {_ipv6_bits(old)}; see sticky.ipv6_prefix"
        )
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


def _not_followed(present: Present, new: Pool) -> Iterator[str]:
    known = {each.source for each in present.view.on_ring}
    for entry in new.discoveries:
        if entry.dns not in known:
            yield not_looked_up(entry)
    listed = _listed(present.view, new)
    for name, override in sorted(present.overrides.items()):
        if override(listed.get(name)) != listed.get(name):
            yield f"an override of {name} beats the new file, until `stickylb backend reset`"


def _pinned_by(old: View, new: View) -> str | None:
    was, now = old.sticky, new.sticky
    if was.by == now.by == "cookie":
        return "cookie" if was.cookie.name == now.cookie.name else None
    same_keys = was.by == now.by and (now.by != "ip" or was.ipv4_prefix == now.ipv4_prefix)
    return "hold" if old.holds and new.holds and same_keys else None


def _sessions(present: Present, new: View, found: Moves, dead: Collection[str]) -> Sessions | None:
    """Where the ring decides, a backend's sessions are taken to be spread like its clients."""
    old = present.view
    if not old.holds and old.sticky.by != "cookie":
        return None
    pinned_by = _pinned_by(old, new)
    held = None if present.held is None else sum(present.held.values())
    spread = {b: n / held for b, n in present.held.items()} if present.held and held else None
    leaving: defaultdict[str, float] = defaultdict(float)
    for (source, _), share in found.flows.items():
        leaving[source] += share
    moved = kept = 0.0
    lingering = []
    for name, share in (spread or found.before).items():
        by_ring = 1 - found.after.get(name, 0)
        if name in found.before and name in found.after:
            by_ring = leaving[name] / found.before[name]
        gone, down = name not in new.backends, old.backends[name].state == "down"
        if name in dead or (gone and down):
            moved += share
        elif pinned_by is None:
            moved += share * by_ring
        elif share and (gone or name in found.before):  # the others are off the ring already
            kept += share * by_ring
            lingering += [name] * gone
    return Sessions(pinned_by, moved, kept, held, lingering)

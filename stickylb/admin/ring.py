"""Read-only views of a ring, for the dashboard: its owners, a stretch of it, and a preview."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice

from aiohttp import web
from msgspec.structs import replace

from stickylb.admin.guard import Problem
from stickylb.routing.moves import Moves, moves
from stickylb.routing.ring import SIZE, arcs
from stickylb.routing.router import Router
from stickylb.settings import DEFAULT_POOL

MOST_SAMPLES = 4096
MARGIN = 3  # points on either side of a stretch
MOST_SKIPPED = 4  # unusable points that a stretch lists


class RingApi:
    def __init__(self, router: Callable[[str], Router]) -> None:
        self._router = router
        self._turn = asyncio.Lock()  # its waiters are bounded by the admin listener's connections

    async def owners(self, request: web.Request) -> object:
        router, samples = self._pool(request), _number(request, "samples", 1, MOST_SAMPLES)
        return await self._in_turn(lambda: owners(router, samples))

    async def stretch(self, request: web.Request) -> object:
        router, position = self._pool(request), _number(request, "position", 0, SIZE - 1)
        return await self._in_turn(lambda: stretch(router, position))

    async def preview(self, request: web.Request) -> object:
        router = self._pool(request)
        name, draining = request.query.get("backend", ""), request.query.get("draining")
        if name not in router.view.backends:
            raise Problem(404, f"pool {router.pool} has no backend {name!r}")
        if draining not in ("true", "false"):
            raise Problem(400, "the query needs draining=true or draining=false")
        return await self._in_turn(lambda: preview(router, name, draining == "true"))

    def _pool(self, request: web.Request) -> Router:
        return self._router(request.query.get("pool") or DEFAULT_POOL)

    async def _in_turn(self, work: Callable[[], object]) -> object:
        """Run the work on a thread, one at a time. It reads every point, and on the event loop
        would delay probes and heartbeats."""
        async with self._turn:
            return await asyncio.to_thread(work)


def _number(request: web.Request, key: str, least: int, most: int) -> int:
    text = request.query.get(key, "")
    if not (text.isdecimal() and len(text) <= len(str(most)) and least <= int(text) <= most):
        raise Problem(400, f"the query needs `{key}`, a whole number from {least} to {most}")
    return int(text)


def owners(router: Router, samples: int) -> dict[str, object]:
    """Who owns evenly spaced positions, and who serves them now, as indexes into `backends`."""
    ring = router.ring
    index = {name: i for i, name in enumerate(ring.backends)}
    positions = [i * SIZE // samples for i in range(samples)] if index else []
    serving, usable, end, name = [], arcs(ring, router.eligible), -1, ""
    for position in positions:
        while end < position:
            end, name = next(usable)
        serving.append(index[(router.gates and router.first(position)) or name])
    return {
        "backends": ring.backends,
        "owners": [index[ring.owner(position)] for position in positions],
        "serving": serving,
    }


def stretch(router: Router, position: int) -> dict[str, object]:
    """The points around a position, up to and past the one that serves it. Offsets are from
    `position`."""
    ring = router.ring
    if not router.eligible:
        return {"points": [], "omitted": 0}

    def lap(turn: int) -> Iterator[tuple[int, str]]:
        points = islice(arcs(ring, set(ring.backends)), len(ring))
        return ((end + turn * SIZE - position, owner) for end, owner in points)

    behind: deque[tuple[int, str]] = deque(maxlen=MARGIN)
    skipped: list[tuple[int, str]] = []
    takers = router.first_tier(position)
    omitted, onward = 0, chain(lap(0), lap(1))
    for point in onward:
        if point[0] < 0:
            behind.append(point)
        elif point[1] in takers:
            break
        elif len(skipped) < MOST_SKIPPED:
            skipped.append(point)
        else:
            omitted += 1
    if len(behind) < MARGIN:
        behind = deque(chain(lap(-1), behind), maxlen=MARGIN)
    parts = {
        "behind": list(behind),
        "skipped": skipped,
        "chosen": [point],
        "ahead": list(islice(onward, MARGIN)),
    }
    return {
        "points": [
            {"offset": offset, "backend": name, "part": part, "usable": name in takers}
            for part, points in parts.items()
            for offset, name in points
        ],
        "omitted": omitted,
    }


def _moves_through_gates(old: Router, new: Router) -> Moves:
    """A gate lets in scattered positions, so with one the flows are worked out from the shares."""
    found = moves(old, new)
    if not (old.gates or new.gates):
        return found
    before, after = (
        {name: router.share_of(name, shares.get(name, 0)) for name in (*shares, *router.gates)}
        for router, shares in ((old, found.before), (new, found.after))
    )
    change = {name: after.get(name, 0) - before.get(name, 0) for name in before | after}
    gains = {name: gain for name, gain in change.items() if gain > 0}
    flows = {
        (source, target): -change[source] * gain / sum(gains.values())
        for source in change
        for target, gain in gains.items()
        if change[source] < 0
    }
    return Moves(before, after, flows)


def preview(router: Router, name: str, draining: bool) -> dict[str, object]:
    """What draining or enabling a backend would move on the ring. Holds and cookies stay."""
    backend_view = router.view.backends[name]
    changed = replace(backend_view, backend=replace(backend_view.backend, draining=draining))
    view = replace(router.view, backends=router.view.backends | {name: changed})
    found = _moves_through_gates(router, Router(router.pool, view, router.ring))
    return {
        "moved_share": found.moved,
        "flows": [{"from": a, "to": b, "share": share} for (a, b), share in found.flows.items()],
        "before": found.before,
        "after": found.after,
        "usable_after": sum(each.usable for each in view.backends.values()),
    }

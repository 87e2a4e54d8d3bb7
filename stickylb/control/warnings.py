"""Warnings that this balancer sees sessions being lost, each with its fix."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from time import monotonic
from typing import NamedTuple

from stickylb.cluster import capabilities, union
from stickylb.cluster.node import Node
from stickylb.control.history import Event, History
from stickylb.control.report import PoolWarning
from stickylb.holds.store import HoldStore
from stickylb.ipc.messages import Trouble
from stickylb.routing.view import View
from stickylb.settings import Sticky

LASTS = 3600.0
REVIEW_EVERY = 0.5
_WAITING = "waiting"
_MISMATCHES = "send_proxy", "http2", "engine"  # these warnings end as soon as their causes do


class _Raised(NamedTuple):
    message: str
    sticky: Sticky
    seen: float


class Warnings:
    def __init__(self, node: Node, hold_store: HoldStore, history: History, engine: str) -> None:
        self._node, self._hold_store, self._history = node, hold_store, history
        self._engine = engine
        self._raised: dict[tuple[str, str], _Raised] = {}
        self._crowded: Counter[str] = Counter()

    def current(self) -> list[PoolWarning]:
        return [PoolWarning(*key, raised.message) for key, raised in sorted(self._raised.items())]

    def hand_over(self) -> list[tuple[str, str, str, float]]:
        return [(*key, raised.message, raised.seen) for key, raised in self._raised.items()]

    def resume(self, past: list[tuple[str, str, str, float]]) -> None:
        views = self._node.derived.views
        for pool, kind, message, seen in past:
            if pool in views:
                self._raised[pool, kind] = _Raised(message, views[pool].sticky, seen)
        self._crowded = self._hold_store.refused + self._hold_store.evicted

    def troubled(self, pool: str, trouble: Trouble) -> None:
        if trouble == "unknown" and (pool, "full") in self._raised:
            return  # the full table explains the unknown keys, and needs the opposite fix
        if view := self._node.derived.views.get(pool):
            level = "error" if trouble in ("clash", "nested") else "warning"
            if message := _describe(trouble, pool, view.sticky):
                self._raise(pool, trouble, level, message)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(REVIEW_EVERY)
            self.review()

    def review(self) -> None:
        derived, hold_store, now = self._node.derived, self._hold_store, monotonic()
        for (pool, kind), raised in list(self._raised.items()):
            view = derived.views.get(pool)
            if kind == _WAITING and view is not None:
                if not derived.pools[pool].lacking:
                    del self._raised[pool, kind]
                    message = "no setting is waiting for an upgrade now"
                    self._history.note(Event("info", message, {"pool": pool}))
            elif (
                (kind in _MISMATCHES and not (view and kind in dict(self._mismatches(view))))
                or view is None
                or view.sticky != raised.sticky
                or now - raised.seen > LASTS
            ):
                del self._raised[pool, kind]
        for name, united in derived.pools.items():
            if united.lacking:
                message = (
                    f"the settings that need {', '.join(united.needs)} are not in force, as "
                    f"the release on {', '.join(united.lacking)} lacks that; upgrade every balancer"
                )
                self._raise(name, _WAITING, "warning", message)
            for kind, message in self._mismatches(derived.views[name]):
                self._raise(name, kind, "warning", message)
        crowded = hold_store.refused + hold_store.evicted
        for name in (
            (crowded - self._crowded).keys() & hold_store.tables.keys() & derived.views.keys()
        ):
            message = (
                f"the table of holds is full, at {hold_store.tables[name].capacity:,}, so sessions "
                "that have not come back give way or get no hold; raise sticky.capacity and "
                "restart, or shorten sticky.hold"
            )
            self._raised.pop((name, "unknown"), None)
            self._raise(name, "full", "warning", message)
        self._crowded = crowded

    def _mismatches(self, view: View) -> Iterator[tuple[str, str]]:
        """What a pool's backends expect and some member cannot give: each kind, and its message."""
        backends = [each.backend for each in view.backends.values()]
        if any(b.send_proxy for b in backends) and (old := self._lacking(capabilities.SEND_PROXY)):
            message = (
                f"the release on {old} lacks send_proxy, so its probes have no PROXY header and "
                "may call a backend down; upgrade every balancer"
            )
            yield "send_proxy", message
        if not (http2 := [each.name for each in backends if each.http2]):
            return
        if old := self._lacking(capabilities.HTTP2):
            message = (
                f"the release on {old} lacks http2, so its requests and probes are in HTTP/1.1, "
                "and it may call a backend down; upgrade every balancer"
            )
            yield "http2", message
        if self._engine != "native":
            message = (
                f"{min(http2)} has http2, but the aiohttp engine speaks HTTP/1.1 to it, so this "
                "balancer's requests may fail; write `engine: native`, install that engine if it "
                "is missing, and run `stickylb restart`"
            )
            yield "engine", message

    def _lacking(self, capability: str) -> str:
        members = union.capabilities_by_member(self._node.store)
        return ", ".join(capabilities.lacking(members, [capability]))

    def _raise(self, pool: str, kind: str, level: str, message: str) -> None:
        old = self._raised.get((pool, kind))
        if old is None or old.message != message:
            self._history.note(Event(level, message, {"pool": pool}))
        sticky = self._node.derived.views[pool].sticky
        self._raised[pool, kind] = _Raised(message, sticky, monotonic())


def _describe(trouble: Trouble, pool: str, sticky: Sticky) -> str | None:
    """The warning's text, or None if the settings have changed since the worker saw the trouble."""
    cookie = sticky.cookie.name_in(pool)
    if trouble == "unlearned" and not sticky.learn and ":" in sticky.by:
        return (
            f"a backend issues the key {sticky.by}, and the ring sends its sessions to other "
            f"backends; set `sticky.learn: true`{'' if sticky.hold else ', with a sticky.hold'}"
        )
    if trouble == "unknown" and sticky.learn:
        return (
            f"many requests have an unknown key in {sticky.by}, and may miss their sessions; make "
            "sticky.hold as long as the app's sessions, and have every balancer in the cluster. "
            "If clients make up their own keys, remove sticky.learn"
        )
    if trouble == "clash" and sticky.by == "cookie":
        return (
            f"a backend sets the cookie {cookie}, which is also the name of ours, so ours gives "
            f"way; to follow the app's, write `by: cookie:{cookie}` with `learn: true` and a hold, "
            "or else change sticky.cookie.name"
        )
    if trouble == "nested" and sticky.by == "cookie":
        return (
            f"a backend sets the cookie {cookie} as another stickylb would, and the two clash, so "
            "ours gives way; give one of the balancers its own sticky.cookie.name. If it is the "
            f"app's own cookie, write `by: cookie:{cookie}` with `learn: true` and a hold"
        )
    return None

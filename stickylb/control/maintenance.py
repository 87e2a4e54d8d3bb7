"""Keeping a pool's holds alive while it is in maintenance, when no request can refresh them."""

import asyncio
from collections.abc import Callable
from time import monotonic

from stickylb.control.compiler.policies import own_pool
from stickylb.control.holds import HoldKeeper
from stickylb.settings import Settings

_LOOK_EVERY = 0.1


class Maintenance:
    def __init__(self, holds: HoldKeeper, settings: Callable[[], Settings]) -> None:
        self._holds, self._settings = holds, settings
        self._due: dict[str, float] = {}  # the next pass of each pool that is in maintenance

    async def run(self) -> None:
        while True:
            settings, store = self._settings(), self._holds.store
            closed = {pool for pool in store.tables if own_pool(settings, pool).maintenance}
            for pool in closed | self._due.keys():
                # One last pass follows the maintenance, so that each session gets its full `hold`.
                if pool not in closed or monotonic() >= self._due.get(pool, 0):
                    await self._prolong(pool)
            self._due = {pool: self._due[pool] for pool in closed & self._due.keys()}
            await asyncio.sleep(_LOOK_EVERY)

    async def _prolong(self, pool: str) -> None:
        store, began = self._holds.store, monotonic()
        for _ in store.prolong(pool, monotonic):
            self._holds.streams.wake()
            await asyncio.sleep(0)
        # While holds are still arriving from the disk or a peer, do not wait a whole period.
        self._due[pool] = began + (store.refresh_period(pool) if self._holds.is_filled() else 0)

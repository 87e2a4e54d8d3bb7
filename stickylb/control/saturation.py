"""Telling a backend whose slots are all taken by long requests from a backend that is frozen.

Neither answers probes or requests. But most servers accept connections outside the threads that
serve requests, so a running server still closes a connection on which nothing was asked.
"""

import asyncio
import math
from time import monotonic

from stickylb.cluster.records import BackendId
from stickylb.control.driver import Driver
from stickylb.control.publisher import Publisher
from stickylb.control.tally import Tally
from stickylb.ipc.counters import QUEUE, SLOTS
from stickylb.settings import Health

LOOK_EVERY = 0.25
_MOST_AT_ONCE = 64


class Saturation:
    def __init__(self, driver: Driver, publisher: Publisher, tally: Tally) -> None:
        self._driver, self._publisher, self._tally = driver, publisher, tally

    async def run(self) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY)
            await asyncio.gather(*map(self._knock, self._saturated()[:_MOST_AT_ONCE]))

    def _saturated(self) -> list[BackendId]:
        """The backends that observers need signs of life from, and that have no free slot here."""
        caps, series = self._publisher.caps, self._publisher.series
        node, now = self._driver.node, monotonic()
        rows = {key: QUEUE + series[key] for key in caps if node.wants_signs_of_life(key, now)}
        totals = self._tally.totals(set(rows.values())) if rows else {}
        return [key for key, row in rows.items() if totals[row].words[SLOTS] >= caps[key]]

    async def _knock(self, key: BackendId) -> None:
        pool = self._driver.node.derived.pools.get(key[0])
        if pool is None or (backend := pool.backends.get(key[1])) is None:
            return
        health = Health(timeout=min(pool.ruling.health.timeout, 1))
        result = await self._driver.probe(key[0], backend, health)
        if result is not None and result.passed:
            self._driver.node.saw_traffic(key, monotonic(), -math.inf, [])
            self._driver.wake()

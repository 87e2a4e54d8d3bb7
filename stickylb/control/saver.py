"""Keeping holds on disk as they change, so that they outlast `kill -9`.

Changes are appended. The file is written afresh at the start, and whenever it has grown well past
its table, and appending goes on meanwhile. A thread does all the waiting for the disk.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import TypeVar

from stickylb import logs
from stickylb.cluster.node import Node
from stickylb.control.holds_file import HoldsFile
from stickylb.control.state import CannotSave, State
from stickylb.holds import saving
from stickylb.holds.hold import RECORD
from stickylb.holds.journal import Batch
from stickylb.holds.saving import SavedHolds, SavedPool, SavedPools
from stickylb.holds.store import MOST_TABLES, HoldStore
from stickylb.routing.router import token

SAVE_EVERY = 0.25
_RETRY = 5.0
# The file is rewritten once it exceeds the holds' size by this much, as it would slow a start.
_GROWTH, _LEEWAY = 1.25, 1 << 20
_QUICKLY_READ = 4 << 20
_T = TypeVar("_T")


class Saver:
    def __init__(self, hold_store: HoldStore, node: Node, state: State) -> None:
        self._hold_store, self._node, self._file = hold_store, node, HoldsFile(state)
        self._thread = ThreadPoolExecutor(1, "holds")
        self._turn = asyncio.Lock()
        self._tried = self._closed = False
        self._whole = False  # the file has every hold up to the cursor
        self._cursor = 0
        self._saved_pools = SavedPools({})
        self._complaints = logs.Throttle(3600)
        self.trouble = ""  # why the last save failed

    async def _blocking(self, function: Callable[..., _T], *arguments: object) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    # Reading.

    def can_load_later(self) -> bool:
        """Whether the file is slow to read, and a peer has already given about as many holds."""
        return _QUICKLY_READ < self._file.length() <= self._longest() * 1.05

    def _longest(self) -> float:
        """The size in bytes that the file may grow to before it is rewritten."""
        holds = sum(table.size for table in self._hold_store.tables.values())
        return holds * RECORD.size * _GROWTH + _LEEWAY

    async def load(self) -> None:
        if not self._tried and self._file.exists():
            self._tried = True
            try:
                async with self._turn:
                    await self._load()
            except CannotSave as error:
                logs.log("error", "starting without saved state", reason=str(error))

    async def _load(self) -> None:
        hold_store, entries, pools = self._hold_store, self._file.read(), dict[str, SavedPool]()
        while entry := await self._blocking(next, entries, None):
            if isinstance(entry, SavedPools):
                pools = entry.pools
                continue
            if entry.pool not in hold_store.tables and len(hold_store.tables) < MOST_TABLES:
                hold_store.open_table(entry.pool, pools.get(entry.pool, SavedPool()).capacity)
            batch = Batch(entry.pool, entry.records)
            # The holds go into our own journal, as no peer may have them if the whole cluster
            # restarted.
            hold_store.merge(batch, entry.clock_now(), monotonic(), [hold_store.own])
        for name, table in hold_store.tables.items():
            pool = pools.get(name, SavedPool())
            if pool.learned_by and table.learned:
                hold_store.learned_by.setdefault(name, pool.learned_by)
            for backend in pool.leaving:
                if table.held[token(name, backend.name)]:
                    self._node.leaving.adopt((name, backend.name), backend, monotonic())
        self._node.hold(hold_store.holding())

    # Writing.

    async def run(self) -> None:
        self._whole = False  # an earlier run may have failed between the journal and the disk
        while True:
            await asyncio.sleep(SAVE_EVERY)
            try:
                await self._save()
                self.trouble = ""
            except CannotSave as error:
                self.trouble = str(error)
                self._complaints.log("error", "holds are not saved", reason=str(error))
                await asyncio.sleep(_RETRY)

    async def close(self) -> None:
        """Save what is left. Raises CannotSave."""
        try:
            await self._save()
        finally:
            self._closed = True

    @asynccontextmanager
    async def at_rest(self) -> AsyncIterator[None]:
        """The file is up to date, if it can be, and nothing is being written to it."""
        with suppress(CannotSave):
            await self._save()
        async with self._turn:
            yield

    async def _save(self) -> None:
        async with self._turn:
            if self._closed or not self._hold_store.tables:
                return
            if not self._file.is_read:  # another balancer had the lock, and may have added holds
                await self._blocking(self._file.claim)
                await self._load()
            await self._append()
            overgrown = self._file.size > self._longest()
            if overgrown or not (self._whole and self._file.appendable):
                await self._rewrite()

    async def _append(self) -> None:
        journal, pools = self._hold_store.all, self._pools()
        batches, self._cursor = journal.since(self._cursor), journal.end
        self._whole &= batches is not None
        entries: list[saving.Entry] = [pools] * (pools != self._saved_pools)
        entries += [SavedHolds.of(batch, monotonic()) for batch in batches or ()]
        self._saved_pools = pools
        if entries:
            await self._blocking(self._file.append, b"".join(map(saving.encode, entries)))

    async def _rewrite(self) -> None:
        file, appended = self._file, monotonic()
        await self._blocking(file.begin_rewrite)
        await self._blocking(file.add_to_rewrite, saving.encode(self._saved_pools))
        self._whole = True
        for batch in self._hold_store.dump():
            data = saving.encode(SavedHolds.of(batch, monotonic()))
            await self._blocking(file.add_to_rewrite, data)
            if monotonic() - appended >= SAVE_EVERY:
                await self._append()
                appended = monotonic()
        await self._blocking(file.finish_rewrite)

    def _pools(self) -> SavedPools:
        hold_store, leaving = self._hold_store, self._node.leaving
        return SavedPools(
            {
                name: SavedPool(
                    # An address from DNS may be another server's by the time that we are back.
                    tuple(each for each in leaving.of(name) if each.source is None),
                    hold_store.learned_by.get(name),
                    table.capacity,
                )
                for name, table in hold_store.tables.items()
            }
        )

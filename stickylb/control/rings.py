"""Each pool's ring, built a little at a time and kept in memory that the workers can map."""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple

from stickylb.control.pacing import paced
from stickylb.ipc.memory import Memory
from stickylb.routing import layout, ring
from stickylb.routing.layout import Footprint
from stickylb.routing.ring import Ring
from stickylb.routing.view import View


class SharedRing(NamedTuple):
    footprints: dict[str, Footprint]
    ring: Ring
    memory: Memory | None


def _in(memory: Memory, footprints: dict[str, Footprint]) -> SharedRing:
    return SharedRing(footprints, ring.from_buffer(memoryview(memory.map())), memory)


class Rings:
    def __init__(self, inherited: Mapping[str, tuple[dict[str, Footprint], int]]) -> None:
        self.built = {
            pool: _in(Memory(inherited=descriptor), footprints)
            for pool, (footprints, descriptor) in inherited.items()
        }

    def hand_over(self) -> dict[str, tuple[dict[str, Footprint], int]]:
        rings = self.built.items()
        return {p: (each.footprints, each.memory.descriptor) for p, each in rings if each.memory}

    def lacking(self, pool: str, view: View) -> dict[str, Footprint] | None:
        """What the pool's ring is to be built from, unless it is built already."""
        wanted, old = layout.footprints(view.on_ring, view.ring), self.built.get(pool)
        return wanted if old is None or old.footprints != wanted else None

    async def build(self, pool: str, wanted: dict[str, Footprint]) -> None:
        old = self.built.get(pool) or SharedRing({}, Ring([]), None)
        built = await paced(layout.rebuild(old.ring, old.footprints, wanted))
        if wanted:
            memory = await asyncio.to_thread(Memory.holding, *ring.to_parts(built))
            self.built[pool] = _in(memory, wanted)
        else:
            self.built[pool] = SharedRing({}, built, None)

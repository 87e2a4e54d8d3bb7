"""These formats are released. If a recorded file fails, mend the code, never the file."""

import shutil
import time
from contextlib import closing
from mmap import mmap
from pathlib import Path
from random import Random

import pytest

from stickylb.cluster.records import Override
from stickylb.control.holds_file import HoldsFile
from stickylb.control.state import CannotSave, State
from stickylb.holds import saving
from stickylb.holds.hold import ENDED, NEW, RETURNED, Hold, pack
from stickylb.holds.journal import Batch
from stickylb.holds.saving import SavedHolds, SavedPool, SavedPools
from stickylb.holds.store import HoldStore
from stickylb.routing.router import token
from stickylb.settings import Backend, Settings

SAVED = 1_800_000_000
OVERRIDES = [
    Override("chat", "10.0.0.5:80", "draining", SAVED * 1000 + 1, "lb-2", True, "app.localhost:80"),
    Override("default", "A", "draining", SAVED * 1000 + 2, "lb-1", False),
    Override("default", "A", "weight", SAVED * 1000 + 3, "lb-1", 2.0),
    Override("default", "B", "evicted", SAVED * 1000 + 4, "lb-1", True),
    Override("default", "B", "weight", SAVED * 1000 + 5, "lb-1", None),
    Override("default", "C", "removed", SAVED * 1000 + 6, "lb-3", True),
    Override("default", "D", "address", SAVED * 1000 + 7, "lb-3", "127.0.0.1:9004"),
]
LEAVING = Backend("A", "127.0.0.1:9001", 2.0)
VERSION_2 = Path(__file__).with_name("version_2") / "holds.bin"
ENTRIES = [
    SavedPools({"default": SavedPool((LEAVING,), "cookie:SID", 500)}),
    SavedHolds(
        "default", pack([Hold(1, 5, 53.0, 7), Hold(2**64 - 1, 6, 63.0, 8)]), 3.0, SAVED + 0.0
    ),
    SavedHolds("default", pack([Hold(2**64 - 1, 6, 73.0, 8, 1, ENDED)]), 8.0, SAVED + 5.0),
]


@pytest.fixture
def recorded(tmp_path):
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "lone-127.0.0.1-8080")
    with closing(State(Settings({}, str(tmp_path)))) as state:
        yield state


def test_recorded_overrides_load_whole(recorded):
    assert recorded.load_overrides() == OVERRIDES


def read(state):
    """The holds of each pool as they would be at a monotonic time of 100, and the pools."""
    hold_store, pools = HoldStore(lambda _, size: mmap(-1, size), Random(0)), None
    for entry in HoldsFile(state).read():
        if isinstance(entry, SavedPools):
            pools = entry.pools
        else:
            hold_store.merge(Batch(entry.pool, entry.records), entry.clock_now(), 100.0, [])
    return {pool: sorted(table) for pool, table in hold_store.tables.items()}, pools


def test_recorded_holds_load_whole_less_the_time_since(recorded, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: SAVED + 10.0)
    assert read(recorded)[0] == {
        "default": [
            Hold(1, token("default", "A"), 140.0, 7, 0, RETURNED),
            Hold(2**32 - 1, token("default", "B"), 110.0, 8, 2, RETURNED),
        ],
        "chat": [Hold(3, token("chat", "A"), 120.0, 9, 1, RETURNED)],
    }


def test_recorded_leaving_backends_load_whole(recorded):
    assert read(recorded)[1] == {}
    (recorded.directory / "holds-and-leaving.bin").replace(recorded.directory / "holds.bin")
    assert read(recorded)[1] == {"default": SavedPool((LEAVING,))}


def test_version_2_is_written_and_read_as_recorded(recorded, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: SAVED + 10.0)
    assert VERSION_2.read_bytes() == saving.HEADER + b"".join(map(saving.encode, ENTRIES))
    shutil.copy(VERSION_2, recorded.directory)
    holds = [Hold(1, 5, 140.0, 7, 0, NEW), Hold(2**64 - 1, 6, 160.0, 8, 1, ENDED)]
    assert read(recorded) == ({"default": holds}, ENTRIES[0].pools)


@pytest.mark.parametrize(
    "harm", [lambda data: data[:-5], lambda data: data[:-5] + b"wrong", lambda data: data[:-90]]
)
def test_damage_costs_only_the_entries_from_there_on(recorded, monkeypatch, harm):
    monkeypatch.setattr(time, "time", lambda: SAVED + 10.0)
    damaged = harm(VERSION_2.read_bytes())
    (recorded.directory / "holds.bin").write_bytes(damaged)
    assert [hold.expiry for hold in read(recorded)[0]["default"]] == [140.0, 150.0]
    assert [path.read_bytes() for path in recorded.directory.glob("holds.bin*")] == [damaged]
    assert not (recorded.directory / "holds.bin").exists()


@pytest.mark.parametrize("written", ["before", "after"])
def test_overrides_that_were_never_read_are_never_replaced(tmp_path, written):
    first, second, third = (State(Settings({}, str(tmp_path))) for _ in range(3))
    if written == "before":
        first.save_overrides(OVERRIDES[:2])
    assert second.load_overrides() == OVERRIDES[:2] * (written == "before")
    first.save_overrides(OVERRIDES)
    first.close()
    with closing(second), pytest.raises(CannotSave, match="restart"):
        second.save_overrides(OVERRIDES[:1])
    with closing(third):
        assert third.load_overrides() == OVERRIDES

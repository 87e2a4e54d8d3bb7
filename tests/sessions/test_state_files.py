"""Version 1 is released. If a recorded file fails, mend the code, never the file."""

import shutil
import time
from contextlib import closing
from mmap import mmap
from pathlib import Path

import pytest

from stickylb.cluster.records import Override
from stickylb.cluster.sessions import Sessions
from stickylb.control.state import CannotSave, State
from stickylb.routing.router import token
from stickylb.routing.view import View
from stickylb.settings import Backend, Placement, Settings, Sticky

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


@pytest.fixture
def recorded(tmp_path):
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "lone-127.0.0.1-8080")
    with closing(State(Settings({}, str(tmp_path)))) as state:
        yield state


def test_recorded_overrides_load_whole(recorded):
    assert recorded.load_overrides() == OVERRIDES


def test_recorded_holds_load_whole_less_the_time_since(recorded, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: SAVED + 10.0)
    sessions, view = (
        Sessions(lambda _, size: mmap(-1, size)),
        View(Placement(), Sticky(hold=60), {}),
    )
    sessions.configure({"default": view, "chat": view}, {"default": 9, "chat": 9})
    for holds in recorded.load_holds().batches:
        sessions.merge(holds, 100.0)
    assert {pool: dict(table) for pool, table in sessions.tables.items()} == {
        "default": {
            1: (token("default", "A"), 140.0, 7, 0),
            2**32 - 1: (token("default", "B"), 110.0, 8, 2),
        },
        "chat": {3: (token("chat", "A"), 120.0, 9, 1)},
    }


def test_recorded_leaving_backends_load_whole(recorded):
    assert recorded.load_holds().leaving == {}
    (recorded.directory / "holds-and-leaving.bin").replace(recorded.directory / "holds.bin")
    assert recorded.load_holds().leaving == {"default": (Backend("A", "127.0.0.1:9001", 2.0),)}


@pytest.mark.parametrize("written", ["before", "after"])
def test_overrides_that_were_never_read_are_never_replaced(tmp_path, written):
    first, second, third = (State(Settings({}, str(tmp_path))) for _ in range(3))
    if written == "before":
        first.save_overrides(OVERRIDES)
    assert second.load_overrides() == []
    first.save_overrides(OVERRIDES)
    first.close()
    with closing(second), pytest.raises(CannotSave, match="restart"):
        second.save_overrides(OVERRIDES[:1])
    with closing(third):
        assert third.load_overrides() == OVERRIDES

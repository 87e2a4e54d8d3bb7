"""The files in `state_dir`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from stickylb import logs
from stickylb.cluster import records
from stickylb.control.state import State
from stickylb.settings import Settings

RECORDED = Path(__file__).parents[1] / "sessions" / "version_1"
FILES = [path.read_bytes() for path in sorted(RECORDED.iterdir())]


def files(data):
    """As either file, the bytes load or are set aside, and are never lost."""
    with TemporaryDirectory() as directory, patch.object(logs, "log", lambda *_, **__: None):
        state = State(Settings({}, directory))
        state.directory.mkdir()
        for name in "overrides.json", "holds.bin":
            (state.directory / name).write_bytes(data)
        overrides, batches = state.load_overrides(), state.load_holds().batches
        state.close()
        assert [path.read_bytes() for path in state.directory.iterdir()] == [data, data]
    assert all(records.decode(records.encode(each).raw).record == each for each in overrides)
    assert all(holds.age >= 0 for holds in batches)

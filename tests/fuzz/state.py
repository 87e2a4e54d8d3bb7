"""The files in `state_dir`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from stickylb import logs
from stickylb.cluster import records
from stickylb.control.holds_file import HoldsFile
from stickylb.control.state import State
from stickylb.settings import Settings

RECORDED = Path(__file__).parents[1] / "sessions"
FILES = [path.read_bytes() for path in sorted(RECORDED.glob("version_*/*"))]


def files(data):
    """As either file, the bytes load or are set aside, and are never lost."""
    with TemporaryDirectory() as directory, patch.object(logs, "log", lambda *_, **__: None):
        state = State(Settings({}, directory))
        state.directory.mkdir()
        for name in "overrides.json", "holds.bin":
            (state.directory / name).write_bytes(data)
        overrides = state.load_overrides()
        list(HoldsFile(state).read())
        state.close()
        assert [path.read_bytes() for path in state.directory.iterdir()] == [data, data]
    assert all(records.decode(records.encode(each).raw).record == each for each in overrides)

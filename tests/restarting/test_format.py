"""What one release hands to the next. If a recorded file fails, mend the code, never the file."""

from pathlib import Path

import pytest
from msgspec import msgpack

from stickylb.control.handover import Handover, Plan

RECORDED = Path(__file__).with_name("version_1")


def assert_within(old, new):
    """`new` has all that `old` has, and perhaps more fields."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_within(value, new[key])
    elif isinstance(old, list):
        for each in zip(old, new, strict=True):
            assert_within(*each)
    else:
        assert old == new


@pytest.mark.parametrize(("name", "kind"), [("handover", Handover), ("plan", Plan)])
def test_version_1_is_read_whole_and_a_later_field_is_passed_over(name, kind):
    recorded = msgpack.decode((RECORDED / f"{name}.bin").read_bytes())
    read = msgpack.decode(msgpack.encode(recorded | {"later": 1}), type=kind)
    assert_within(recorded, msgpack.decode(msgpack.encode(read)))

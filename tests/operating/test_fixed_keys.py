"""What a reload keeps as it is until a restart."""

import pytest

from stickylb.control.reloading import keep_fixed
from stickylb.settings import Pool, Settings, Sticky


def file(capacity, hold=60.0):
    return Settings({"p": Pool(sticky=Sticky(hold=hold, capacity=capacity))}, "state")


@pytest.mark.parametrize(
    ("old", "new", "occupied", "in_force", "needs_restart"),
    [
        pytest.param(file(10), file(10), {"p": 10}, 10, False, id="unchanged"),
        pytest.param(file(10), file(20), {}, 10, True, id="both files hold"),
        pytest.param(file(10), file(20), {"p": 10}, 10, True, id="named once"),
        pytest.param(file(10), file(20, None), {"p": 10}, 20, False, id="hold goes"),
        pytest.param(file(10, None), file(20), {}, 20, False, id="hold comes"),
        pytest.param(file(10, None), file(20), {"p": 10}, 20, True, id="holds outlived hold"),
        pytest.param(Settings({}, "state"), file(20), {"p": 10}, 20, True, id="and their pool"),
    ],
)
def test_a_table_keeps_its_size(old, new, occupied, in_force, needs_restart):
    settings, keys = keep_fixed(old, new, occupied)
    assert settings.pools["p"].sticky.capacity == in_force
    assert keys == ["sticky.capacity of pool p"] * needs_restart

import re
from pathlib import Path

from stickylb import Ring

PAGE = (Path(__file__).parents[2] / "docs/reference/routing.md").read_text()


def test_the_python_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(example, {})


def test_the_table_of_keys_is_true():
    ring = Ring([f"web-{i}" for i in range(1, 5)])
    rows = re.findall(r"^\| `(\S+)` \| (\d+) \| (.+) \|$", PAGE, re.MULTILINE)
    assert len(rows) == 3
    for key, position, preference in rows:
        assert (ring.position(key), ring.preference(key)) == (int(position), preference.split(", "))

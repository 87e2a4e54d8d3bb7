"""Whatever a server makes of a path, its reading allows for that."""

import posixpath
import random
import re
from urllib.parse import unquote, urlsplit

import pytest

from stickylb.routing import readings

STEPS = (  # what real servers do, in any order and number
    unquote,
    str.lower,
    posixpath.normpath,
    lambda path: re.sub("/+", "/", path),
    lambda path: re.sub(";[^/]*", "", path),
    lambda path: path.replace("\\", "/"),
    lambda path: re.split("[?#\0]", path)[0],
    lambda path: urlsplit(path).path,
)
PIECES = (
    *("/", "/", "/", "/a", "/b", "/a", "/b", "/x", "/A", "/%61", "/%2562", "/.", "/..", "/%2e%2e"),
    *(";", ";x", "%3b", "%2f", "%252f", "\\", "%5c", "%3f", "#", "%00", ".", "a", "b"),
)


def allows_for(reading, prefix):
    if reading.segments is None or not reading.in_order:
        return set(prefix) <= set(reading.segments or prefix)
    return reading.segments[: len(prefix)] == prefix


@pytest.mark.parametrize("seed", range(4))
def test_no_order_of_a_servers_steps_reaches_a_prefix_unseen(seed):
    rng, reached = random.Random(seed), 0
    for _ in range(20_000):
        path = served = "/" + "".join(rng.choices(PIECES, k=rng.randint(1, 7))).removeprefix("/")
        for step in rng.choices(STEPS, k=rng.randint(0, 6)):
            served = step(served)
        for prefix in ("a",), ("a", "b"):
            if f"{served}/".startswith("/{}/".format("/".join(prefix))):
                reached += 1
                assert allows_for(readings.read(path), prefix), (path, served)
    assert reached > 1000

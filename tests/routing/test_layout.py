from zlib import crc32

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stickylb import Ring
from stickylb.routing.clients import parse_ip
from stickylb.routing.layout import Key, address_key, build, footprints, rebuild
from stickylb.routing.ring import arcs, position
from stickylb.routing.steps import finish
from stickylb.settings import Backend, Placement

NGINX = Placement(layout="nginx")
backends = st.builds(
    Backend, st.sampled_from("ABCD"), st.sampled_from(["a:80", "b:80"]), st.sampled_from([0.1, 1])
)
placements = st.sampled_from([Placement(3), Placement(20), NGINX])
pools = st.builds(footprints, st.lists(backends, max_size=4), placements)


def contents(ring):
    return ring.backends, list(arcs(ring, ring.backends))


@given(pools, pools)
def test_a_rebuild_equals_a_build(had, wanted):
    assert contents(finish(rebuild(build(had), had, wanted))) == contents(build(wanted))


def test_our_layout_is_the_released_ring():
    wanted = footprints([Backend("A", "a:80"), Backend("B", "b:80", 2.5)], Placement(10))
    assert contents(build(wanted)) == contents(Ring({"A": 1, "B": 2.5}, vnodes=10))


def test_a_weight_that_rounds_to_nothing_gets_one_point():
    assert len(build(footprints([Backend("A", "a:80", 0.001)], Placement(10)))) == 1


@pytest.mark.parametrize(
    ("address", "hashed"),
    [
        ("127.0.0.1:9001", b"127.0.0.1\x009001"),
        ("HTTP://Web:81/", b"Web\x0081"),
        ("https://web", b"web\0"),
        ("[::1]:80", b"[::1]\x0080"),
        ("[::1]", b"[::1]\0"),
        ("unix:/run/app:80", b"/run/app:80\0"),
    ],
)
def test_the_nginx_layout_chains_checksums_of_the_address_as_typed(address, hashed):
    points = [0]
    for _ in range(320):
        points.append(crc32(hashed + points[-1].to_bytes(4, "little")))
    ring = build(footprints([Backend("A", address, 2)], NGINX))
    assert contents(ring) == contents(Ring.from_points({"A": points[1:]}))


def test_our_layout_masks_an_address_and_that_of_nginx_does_not():
    address = parse_ip("203.0.113.7")
    assert address_key(address, 32, 64, "stickylb") == Key("203.0.113.7", 2668127088, 2668127088)
    assert address_key(address, 24, 64, "stickylb").position == position("203.0.113.0")
    assert address_key(address, 24, 64, "nginx") == Key(
        "203.0.113.7", crc32(b"203.0.113.7"), 2668127088
    )

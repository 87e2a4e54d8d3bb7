"""Where a pool's backends and keys fall on the ring, by our formula or by nginx's."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple
from zlib import crc32

from msgspec import Struct

from stickylb.routing import ring
from stickylb.routing.clients import format_ip, ip_key
from stickylb.routing.ring import Ring
from stickylb.routing.steps import Steps, finish
from stickylb.settings import Backend, Placement

NGINX_VNODES = 160
FIRST_LEARNED_KEY = 2**32  # the holds of all other keys are filed below this
_NGINX_SERVER = re.compile(r"unix:(.*)|(?:https?://)?(.*?)(?::(\d+))?/?", re.IGNORECASE)


class Key(Struct, frozen=True, gc=False):
    text: str
    position: int  # on the ring
    session: int  # the key of the session's hold, which is the same in every layout


class Footprint(NamedTuple):
    """All that decides one backend's points."""

    layout: str
    label: str
    points: int


def text_key(text: str, layout: str) -> Key:
    position = ring.position(text)
    session = position or 1  # zero marks an empty slot
    if layout == "nginx":
        return Key(text, crc32(text.encode("utf-8", "surrogateescape")), session)
    return Key(text, position, session)


def learned_key(text: str) -> int:
    """The number under which the hold of a key that a backend issued is stored.

    Such a key cannot fall back on the ring, so a collision would misroute it. It is also a
    credential, which must not be recoverable from what is stored and sent.
    """
    digest = sha256(text.encode("utf-8", "surrogateescape")).digest()
    return max(int.from_bytes(digest[:8]), FIRST_LEARNED_KEY)


@lru_cache(maxsize=4096)
def address_key(address: bytes, ipv4_prefix: int, ipv6_prefix: int, layout: str) -> Key:
    if layout == "nginx":
        return text_key(format_ip(address), layout)
    return text_key(ip_key(address, ipv4_prefix, ipv6_prefix), layout)


def footprint(backend: Backend, placement: Placement) -> Footprint:
    nginx = placement.layout == "nginx"
    # One file's weight can meet another file's vnodes, and round to no points at all.
    count = max(1, ring.point_count(backend.weight, NGINX_VNODES if nginx else placement.vnodes))
    return Footprint(placement.layout, backend.address if nginx else backend.name, count)


def footprints(backends: Iterable[Backend], placement: Placement) -> dict[str, Footprint]:
    return {backend.name: footprint(backend, placement) for backend in backends}


def build(wanted: dict[str, Footprint]) -> Ring:
    return finish(rebuild(Ring([]), {}, wanted))


def rebuild(old: Ring, had: dict[str, Footprint], wanted: dict[str, Footprint]) -> Steps[Ring]:
    """The same ring as `build(wanted)`, at the cost of what differs from `old`."""
    return ring.edited(
        old,
        remove=[name for name, each in had.items() if wanted.get(name) != each],
        add={name: _points(each) for name, each in wanted.items() if had.get(name) != each},
    )


def _points(footprint: Footprint) -> Iterator[int]:
    place = _nginx_points if footprint.layout == "nginx" else ring.points
    return place(footprint.label, footprint.points)


def _nginx_points(address: str, count: int) -> Iterator[int]:
    match = _NGINX_SERVER.fullmatch(address)
    assert match is not None
    path, host, port = match.groups("")
    server = crc32(f"{path or host}\0{port}".encode())
    point = 0
    for _ in range(count):
        point = crc32(point.to_bytes(4, "little"), server)
        yield point

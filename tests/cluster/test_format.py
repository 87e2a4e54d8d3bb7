"""Version 1 is released. If a recorded vector fails, mend the code, never the vector."""

import json
from pathlib import Path
from typing import get_args

import msgspec
import pytest
from msgspec import msgpack

from stickylb.cluster import messages, outbox, records, wire
from stickylb.cluster.messages import Envelope, Ping, Rumor
from stickylb.cluster.records import ListedPool, Override
from tests.cluster.samples import ADDITIONS, SAMPLES
from tests.simulator import Cluster
from tests.simulator.cluster import KEYS


def vectors(file):
    recorded = json.loads(Path(__file__).with_name(file).read_text())
    return {name: bytes.fromhex(text) for name, text in recorded.items()}


RECORDED = vectors("version_1.json")
KINDS = records.Record | outbox.Body | messages.Frame


def extended(value, **fields):
    """Encoded as a later release might, with more fields or other values."""
    return msgpack.encode(msgpack.decode(wire.encode(value)) | fields)


def deliver(sender, receiver, plain):
    packet = wire.Datagrams(KEYS, sender.cluster.rng.randbytes(12)).seal(plain)
    receiver.handle(receiver.open, packet)


def envelope(sender, receiver, body):
    return Envelope(sender.node.author.raw, 0, body, receiver.node.author.me.boot)


def test_every_kind_has_a_vector():
    assert set(get_args(KINDS)) == set(map(type, [*SAMPLES.values(), *ADDITIONS.values()]))


@pytest.mark.parametrize("kind", SAMPLES)
def test_each_kind_is_written_and_read_as_recorded(kind):
    assert wire.encode(SAMPLES[kind]) == RECORDED[kind]
    assert msgpack.decode(RECORDED[kind], type=KINDS) == SAMPLES[kind]


@pytest.mark.parametrize("kind", ADDITIONS)
def test_each_addition_is_written_and_read_as_recorded(kind):
    recorded = vectors("additions.json")[kind]
    assert wire.encode(ADDITIONS[kind]) == recorded
    assert msgpack.decode(recorded, type=KINDS) == ADDITIONS[kind]


def test_the_defaults_that_are_left_off_the_wire_are_as_recorded():
    pool = ListedPool()
    assert msgspec.structs.astuple(pool.ring) == (4096, "stickylb")
    health = None, None, ((200, 399),), 1, 1, 2, 3, 3, None, "GET", None, "keep"
    assert msgspec.structs.astuple(pool.health) == health
    assert msgspec.structs.astuple(records.NO_CONDITIONS) == (
        False,
        False,
        False,
        0,
        False,
        100,
        False,
    )
    by, cookie, *rest = msgspec.structs.astuple(pool.sticky)
    assert (by, *rest) == ("ip", 32, 64, None, 1_000_000, 10, False, None, None, None)
    cookie = msgspec.structs.astuple(cookie)
    assert cookie == ("stickylb_POOL", "random", None, "/", None, "lax", True, None)


def test_a_fingerprint_is_as_recorded():
    assert records.decode(RECORDED["member"]).fingerprint == 0xA8528758971FBB60


def test_a_datagram_is_sealed_as_recorded():
    datagrams = wire.Datagrams(KEYS, bytes(range(12)))
    assert datagrams.seal(RECORDED["envelope"]) == RECORDED["sealed datagram"]
    assert datagrams.open(RECORDED["sealed datagram"]) == SAMPLES["envelope"]


def test_a_frame_is_sealed_as_recorded():
    frames = wire.Frames(KEYS, b"\x01" + b"c" * 16, b"\x01" + b"a" * 16, calling=True)
    assert frames.seal(RECORDED["envelope"]) == RECORDED["sealed frame"]


def test_a_record_with_a_later_field_counts_and_is_passed_on_whole():
    cluster = Cluster(3)
    a, b, _ = cluster
    raw = extended(Override("default", "A", "draining", 5, "later", True), why=["deploy"])
    deliver(a, b, extended(envelope(a, b, Rumor((raw,))), hops=2))
    cluster.until_all(lambda each: each.overrides == [raw] and "A" not in each.usable, within=1)


def test_a_record_of_a_later_kind_is_passed_over_and_its_neighbours_are_not():
    a, b = Cluster(2)
    drain = Override("default", "A", "draining", 5, "later", True)
    rumor = Rumor(
        (extended(drain, kind="quota"), extended(drain, field="zone"), wire.encode(drain))
    )
    deliver(a, b, wire.encode(envelope(a, b, rumor)))
    assert (b.overrides, b.rejected) == ([wire.encode(drain)], {})


def test_a_message_of_a_later_kind_is_counted_and_changes_nothing():
    cluster = Cluster(2)
    a, b = cluster
    deliver(a, b, extended(envelope(a, b, Ping(1)), body={"kind": "wave"}))
    assert b.rejected == {"malformed": 1}
    assert cluster.agrees()


def test_an_envelope_cannot_be_replayed_to_another_member_or_a_later_process():
    cluster = Cluster(3)
    a, b, c = cluster
    drain = wire.encode(Override("default", "A", "draining", 5, "lb0", True))
    plain = wire.encode(envelope(a, b, Rumor((drain,))))
    for receiver in (c, cluster.restart(b)):
        deliver(a, receiver, plain)
        assert (receiver.overrides, receiver.rejected) == ([], {"misaddressed": 1})

"""Whatever arrives, it is opened or it is `Rejected`."""

import math
from contextlib import suppress
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack

from stickylb.cluster import records, wire
from stickylb.cluster.messages import Envelope, Rumor
from stickylb.cluster.node import Node
from stickylb.cluster.wire import Datagrams, Frames, Keys, Rejected
from tests.cluster.samples import SAMPLES
from tests.simulator import pool

KEYS = Keys("stickylb", ["old"])
ENVELOPE = SAMPLES["envelope"]
PLAIN = wire.encode(ENVELOPE)
GREETINGS = wire.greeting(b"c" * 16), wire.greeting(b"a" * 16)

oddities = st.recursive(
    st.sampled_from([None, True, -1, 0, 2**62, 2**64 - 1, float("nan"), float("inf"), 1e-300])
    | st.sampled_from(["", "\0", "x" * 300, "dead", "lb", "[::1]:1", b"", b"\xff"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("kind"), inner),
    max_leaves=3,
)


@st.composite
def mangled(draw, kinds=tuple(SAMPLES)):
    """A sample with one value replaced, at any depth, or with one byte changed."""
    raw = wire.encode(SAMPLES[draw(st.sampled_from(kinds))])
    if draw(st.booleans()):
        at = draw(st.integers(0, len(raw) - 1))
        return raw[:at] + draw(st.binary(max_size=1)) + raw[at + 1 :]
    whole = part = msgpack.decode(raw)
    while True:
        key = draw(st.sampled_from(list(part) if isinstance(part, dict) else range(len(part))))
        if not (isinstance(part[key], dict | list) and part[key]):
            part[key] = draw(oddities)
            return msgpack.encode(whole)
        part = part[key]


def pair(sending=KEYS, receiving=KEYS):
    return Datagrams(sending, b"s" * 12), Datagrams(receiving, b"r" * 12)


def stream(calling=KEYS, answering=KEYS):
    return Frames(calling, *GREETINGS, True), Frames(answering, *reversed(GREETINGS), False)


def read(frames, sealed):
    length = frames.open_length(sealed[: Frames.LENGTH_SIZE])
    assert length == len(sealed) - Frames.LENGTH_SIZE
    return frames.open(sealed[Frames.LENGTH_SIZE :])


def outcome(action, *arguments):
    try:
        return action(*arguments)
    except Rejected as rejected:
        return rejected.args[0]


@given(st.binary(max_size=80))
def test_garbage_is_rejected(garbage):
    assert outcome(pair()[1].open, garbage) in ("truncated", "version", "foreign")
    assert outcome(pair()[1].open, b"\x01" + garbage) in ("truncated", "foreign")
    assert outcome(stream()[1].open_length, garbage) == "foreign"


@settings(max_examples=300)
@given(mangled() | st.binary(max_size=40))
def test_sealed_nonsense_decodes_or_is_malformed(plain):
    (sender, receiver), (caller, answerer) = pair(), stream()
    for opened in (
        outcome(receiver.open, sender.seal(plain)),
        outcome(read, answerer, caller.seal(plain)),
    ):
        assert opened == "malformed" or msgpack.decode(wire.encode(opened), type=type(opened))
    entry = records.decode(plain)
    assert entry is None or entry.raw == plain


def test_deep_nesting_in_an_unknown_field_is_malformed():
    nested = b"\x82\xa1x" + b"\x91" * 100_000 + b"\xc0\xa4kind\xa4load"
    caller, answerer = stream()
    assert outcome(read, answerer, caller.seal(nested)) == "malformed"
    assert records.decode(nested) is None


@settings(max_examples=400)
@given(mangled(("member", "vote", "listing", "override")))
def test_no_record_breaks_a_node(raw):
    node = Node("me", "127.0.0.1:1", Random(0), 0.0, 0.0)
    node.configure(pool(), [])
    node.advance(0.0)
    peer = records.encode(SAMPLES["member"])
    node.store.merge(peer)
    rumor = Rumor((raw, wire.encode(SAMPLES["listing"])))
    with suppress(Rejected):
        node.receive(Envelope(peer.raw, 0, rumor, node.author.me.boot), 0.1)
    sent = [envelope for now in (0.1, 1.0) for _, envelope in node.advance(now).envelopes]
    assert all(msgpack.decode(wire.encode(each), type=Envelope) == each for each in sent)
    assert set(node.derived.views["default"].backends) == set("ABCD")


def spoiled(value, number):
    """Copies of `value`, each with `number` in place of one of its floats."""
    if isinstance(value, float):
        yield number
    elif isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for inner in spoiled(value[key], number):
                copy = value.copy()
                copy[key] = inner
                yield copy


@pytest.mark.parametrize("number", [math.nan, math.inf, -1.0])
@pytest.mark.parametrize("kind", ["listing", "override"])
def test_a_record_with_a_senseless_number_anywhere_is_passed_over(kind, number):
    variants = spoiled(msgpack.decode(wire.encode(SAMPLES[kind])), number)
    assert {records.decode(msgpack.encode(each)) for each in variants} == {None}


def test_every_truncation_and_every_flipped_bit_is_rejected_and_spoils_nothing():
    sender, receiver = pair()
    packet = sender.seal(PLAIN)
    assert len(packet) == len(PLAIN) + wire.OVERHEAD
    for size in range(len(packet)):
        expected = "truncated" if size < wire.OVERHEAD else "foreign"
        assert outcome(receiver.open, packet[:size]) == expected
    for bit in range(8 * len(packet)):
        flipped = (int.from_bytes(packet) ^ 1 << bit).to_bytes(len(packet))
        assert outcome(receiver.open, flipped) in ("version", "foreign")
    assert receiver.open(packet) == ENVELOPE


@given(st.lists(st.integers(0, 20), max_size=40))
def test_in_any_order_each_datagram_opens_once(order):
    sender, receiver = pair()
    packets = [sender.seal(PLAIN) for _ in range(21)]
    for turn, number in enumerate(order):
        expected = "replayed" if number in order[:turn] else ENVELOPE
        assert outcome(receiver.open, packets[number]) == expected


def test_a_datagram_from_before_the_window_is_taken_for_a_replay():
    sender, receiver = pair()
    packets = [sender.seal(PLAIN) for _ in range(4097)]
    receiver.open(packets[-1])
    assert [outcome(receiver.open, each) for each in packets[:2]] == ["replayed", ENVELOPE]


@pytest.mark.parametrize(
    ("sending", "receiving", "expected"),
    [
        (Keys("stickylb", ["old", "new"]), KEYS, ENVELOPE),
        (Keys("stickylb", ["new", "old"]), Keys("stickylb", ["old", "new"]), ENVELOPE),
        (Keys("stickylb", []), Keys("stickylb", []), ENVELOPE),
        (Keys("stickylb", ["new", "old"]), KEYS, "foreign"),
        (Keys("another", ["old"]), KEYS, "foreign"),
        (Keys("stickylb", []), KEYS, "foreign"),
    ],
)
def test_the_first_secret_seals_and_all_open(sending, receiving, expected):
    (sender, receiver), (caller, answerer) = pair(sending, receiving), stream(sending, receiving)
    assert outcome(receiver.open, sender.seal(PLAIN)) == expected
    assert outcome(read, answerer, caller.seal(PLAIN)) == expected


def test_new_keys_shut_out_the_old_secret_and_still_refuse_replays():
    sender, receiver = pair()
    packet = sender.seal(PLAIN)
    receiver.open(packet)
    receiver.rekey(Keys("stickylb", ["new", "old"]))
    assert outcome(receiver.open, packet) == "replayed"
    receiver.rekey(Keys("stickylb", ["new"]))
    assert outcome(receiver.open, sender.seal(PLAIN)) == "foreign"


def test_a_frame_is_valid_only_at_its_place_in_its_stream():
    caller, answerer = stream()
    first, second = caller.seal(PLAIN), caller.seal(PLAIN)
    another = Frames(KEYS, wire.greeting(b"x" * 16), GREETINGS[0], False)
    for frames, sealed in ((another, first), (caller, first), (stream()[1], second)):
        assert outcome(read, frames, sealed) == "foreign"
    assert [outcome(read, answerer, each) for each in (first, first)] == [ENVELOPE, "foreign"]


def test_a_greeting_of_another_version_is_rejected():
    assert outcome(Frames, KEYS, GREETINGS[0], b"\x02" + bytes(16), True) == "version"

"""What peers send. Inputs are sealed here, so that they get past the cipher."""

from collections import Counter
from contextlib import suppress
from mmap import mmap
from random import Random

import msgspec

from stickylb.cluster import outbox, records, wire
from stickylb.cluster.messages import Ack, Envelope, Ping, Rumor
from stickylb.cluster.node import Node
from stickylb.cluster.records import ListedPool, Listing, Member, Override, Vote
from stickylb.health.opinion import CLOSED
from stickylb.holds.hold import RETURNED
from stickylb.holds.journal import Batch
from stickylb.holds.store import HoldStore
from stickylb.routing.layout import footprints
from stickylb.routing.view import View, routing_digest
from stickylb.settings import MAX_HOLD, Backend, Placement, Sticky
from tests.cluster.samples import POOL, SAMPLES

KEYS = wire.Keys("stickylb", ["s" * 32])
GREETINGS = wire.greeting(b"c" * 16), wire.greeting(b"a" * 16)
THEN = b"\xc1\xc1"  # between the steps of a script; no MessagePack value begins so
PEER = Member("lb", "127.0.0.1:7946", 7, 2)
WIDE = 2**61  # takes eight bytes, so that a mutation can reach any number

MESSAGES = [wire.encode(each) for each in SAMPLES.values()]
RECORDS = [wire.encode(each) for each in SAMPLES.values() if isinstance(each, records.Record)]
SCRIPTS = [
    THEN.join(MESSAGES),
    *(
        THEN.join(map(wire.encode, steps))
        for steps in [
            [Listing("lb", 7, 2, 4, {"p": POOL}), Listing("lb", 7, 2, 5, {"p": ListedPool()})],
            [Member("me", "127.0.0.1:2", 8, WIDE, 1, "dead"), Vote("me", 8, 9, 1, "p", "A", True)],
            [Member("lb", "127.0.0.1:3", 7, 3, 1, "dead"), Member("lb", "[::1]:3", 8, 4)],
            [Override("p", "N", "address", WIDE, "lb", "unix:/n"), SAMPLES["override"]],
        ]
    ),
]
HOLD = bytes.fromhex("0000000000000001 0c2888eb767655d4 4049000000000000 00000007 00000002 01")
HOLDS = [HOLD, THEN.join([HOLD + HOLD[::-1], HOLD[:5] + bytes(7) + HOLD[12:], HOLD * 9])]


def datagram_and_frame(data):
    with suppress(wire.Rejected):
        wire.Datagrams(KEYS, bytes(12)).open(data)
        raise AssertionError("a datagram that nobody sealed has opened")
    datagrams = wire.Datagrams(KEYS, bytes(12))
    with suppress(wire.Rejected):
        envelope = datagrams.open(datagrams.seal(data))
        assert datagrams.open(datagrams.seal(wire.encode(envelope))) == envelope
    sealed = wire.Frames(KEYS, *GREETINGS, calling=True).seal(data)
    frames = wire.Frames(KEYS, *reversed(GREETINGS), calling=False)
    assert frames.open_length(sealed[: frames.LENGTH_SIZE]) == len(sealed) - frames.LENGTH_SIZE
    with suppress(wire.Rejected):
        frames.open(sealed[frames.LENGTH_SIZE :])


def record(data):
    if entry := records.decode(data):
        again = records.encode(entry.record)
        assert records.encode(records.decode(again.raw).record) == again


def node(data):
    """Each step is a message or else a record, from a live peer."""
    me = Node("me", "127.0.0.1:1", Random(0), 0.0, 1e9)
    pool = ListedPool((Backend("A", "a:80"),), sticky=Sticky(hold=5.0))
    me.configure({"p": pool}, [PEER.address])
    _advance(me, 0.0)
    steps = [b"", b"", b"", *data.split(THEN)[:20], b""]
    for turn, step in enumerate(steps, 1):
        try:
            body = msgspec.msgpack.decode(step, type=outbox.Body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            body = Rumor((step,))
        _receive(me, body, 2.0 * turn)
        _advance(me, 2.0 * turn)
    for view in me.derived.views.values():
        footprints(view.on_ring, view.ring)
    routing_digest(me.derived.views)


def _receive(me, body, now):
    to = None if isinstance(body, Ping) else me.author.me.boot
    me.receive(Envelope(wire.encode(PEER), 0, body, to), now)


def _advance(me, now):
    """Whatever the node has been told, its peers must still understand it."""
    output = me.advance(now)
    for probe in output.probes:
        me.probed(probe, CLOSED, now)
    for address, envelope in output.envelopes:
        assert msgspec.msgpack.decode(wire.encode(envelope), type=Envelope) == envelope
        assert records.decode(envelope.sender)
        if address == PEER.address and isinstance(envelope.body, Ping):
            _receive(me, Ack(envelope.body.serial, 0), now)


def holds(data):
    hold_store = HoldStore(lambda pool, size: mmap(-1, size), Random(0))
    hold_store.configure({"p": View(Placement(), Sticky(hold=40.0), {})}, {"p": 8})
    table = hold_store.tables["p"]
    for turn, packed in enumerate(data.split(THEN)):
        now = 1.0 + 20 * turn
        hold_store.merge(Batch("p", packed), 0.0, now, [hold_store.all])
        hold_store.sweep(now)
        held = list(table)
        assert len({hold.key for hold in held}) == len(held) == table.size <= 8
        assert table.held == Counter(hold.token for hold in held if hold.state <= RETURNED)
        assert all(table.stored(hold.key) == hold for hold in held)
        list(hold_store.dump())
    hold_store.sweep(now + 2 * MAX_HOLD)
    assert table.size == 0

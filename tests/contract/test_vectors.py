"""The contract between control and a worker, against the vectors in docs/internals/workers.md.

The vectors never change. A later release may add to them, and to what a message holds.
"""

import asyncio
import json
import os
import re
import socket
import struct
from mmap import mmap
from pathlib import Path

import msgspec
import pytest

from stickylb.holds.slots import HoldReader
from stickylb.ipc import channel, messages, snapshot
from stickylb.routing import ring
from tests.contract.samples import samples
from tests.harness.waiting import until

RECORDED = json.loads(Path(__file__).with_name("version_1.json").read_text())
PRESENT = json.loads(json.dumps(samples()))
HEADER = struct.Struct("<IIQ")


def within(old, new):
    """Whether `new` is `old`, but for further fields."""
    if isinstance(old, dict):
        return all(name in new and within(value, new[name]) for name, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return old == new


def test_every_kind_of_message_is_recorded():
    assert {each["message"]["kind"] for each in RECORDED["frames"]} == messages.KINDS


@pytest.mark.parametrize(
    ("recorded", "present"),
    list(zip(RECORDED["frames"], PRESENT["frames"], strict=True)),
    ids=lambda frame: frame["message"]["kind"],
)
def test_a_frame_still_holds_all_that_was_recorded(recorded, present):
    old, new = (bytes.fromhex(each["hex"]) for each in (recorded, present))
    assert HEADER.unpack_from(new) == (len(new) - HEADER.size, *HEADER.unpack_from(old)[1:])
    assert within(*(msgspec.msgpack.decode(each[HEADER.size :]) for each in (old, new)))


@pytest.mark.parametrize("layout", ["ring", "holds", "counters"])
def test_shared_memory_is_laid_out_as_recorded(layout):
    assert PRESENT[layout] == RECORDED[layout]


def test_the_recorded_memory_reads_back():
    points = ring.from_buffer(memoryview(bytes.fromhex(RECORDED["ring"]["hex"])))
    for position, preference in RECORDED["ring"]["keys"].values():
        assert points.preference(position) == preference
    memory = mmap(-1, RECORDED["holds"]["size"])
    for at, word in RECORDED["holds"]["words"].items():
        memory[int(at) : int(at) + 8] = bytes.fromhex(word)
    for hold in RECORDED["holds"]["holds"]:
        assert HoldReader(memory).get(hold["key"], now=0)._asdict() == hold


def test_no_field_of_a_snapshot_has_a_default_and_the_manual_names_each():
    page = (Path(__file__).parents[2] / "docs/internals/workers.md").read_text()
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", page))))
    kinds = [x for m in (snapshot, messages) for x in vars(m).values() if isinstance(x, type)]
    for struct_ in (each for each in kinds if issubclass(each, msgspec.Struct)):
        is_in_a_snapshot = struct_ is messages.Snapshot or struct_.__module__ == snapshot.__name__
        assert not (is_in_a_snapshot and struct_.__struct_defaults__)
        assert set(struct_.__struct_fields__) <= named
    assert named >= messages.KINDS


@pytest.fixture
async def link():
    """A channel, the other end's raw sockets, and what the channel has received."""
    ours, theirs = channel.pair()
    received = []
    receiver = channel.Channel(ours, lambda *both: received.append(both))
    receiver.open()
    yield theirs, received
    receiver.close()
    await receiver.closed.wait()
    for sock in theirs:
        sock.close()
    channel.close_all([descriptor for _, descriptors in received for descriptor in descriptors])


async def test_recorded_frames_are_read_a_byte_at_a_time(link):
    end, received = link
    frames = [
        each for each in RECORDED["frames"] if not HEADER.unpack_from(bytes.fromhex(each["hex"]))[1]
    ]
    for byte in bytes.fromhex("".join(each["hex"] for each in frames)):
        end.stream.send(bytes([byte]))
        await asyncio.sleep(0)
    await until(lambda: len(received) == len(frames))
    read = json.loads(json.dumps([msgspec.to_builtins(message) for message, _ in received]))
    assert within([each["message"] for each in frames], read)


async def test_a_later_releases_messages_and_fields_are_passed_over(link):
    end, received = link
    for message in {"kind": "later", "x": 1}, {"kind": "confirm", "ticket": 7, "later": [1]}:
        data = msgspec.msgpack.encode(message)
        end.stream.sendall(HEADER.pack(len(data), 0, 0) + data)
    assert await until(lambda: received) == [(messages.Confirm(7), [])]


async def test_descriptors_whose_message_was_never_sent_go_to_no_other(link, tmp_path):
    end, received = link
    for label in 1, 2:
        with (tmp_path / str(label)).open("w") as file:
            socket.send_fds(end.side, [struct.pack("<Q", label)], [file.fileno()])
    end.stream.sendall(channel.frame(messages.RelayOpened(1), descriptors=1, label=2))
    ((_, (descriptor,)),) = await until(lambda: received)
    assert os.path.samestat(os.fstat(descriptor), (tmp_path / "2").stat())

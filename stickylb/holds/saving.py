"""holds.bin: a header, and then entries that are only ever appended.

An entry is its length, its CRC-32, and a MessagePack body. Holds merge in any order, so to read
the file is to merge every entry, and damage costs only the entries from there on.
Version 1 was one MessagePack document, written at a graceful stop.
"""

import time
import zlib
from collections.abc import Iterator
from struct import Struct
from typing import Annotated, BinaryIO

import msgspec
from msgspec import Meta

from stickylb import address
from stickylb.holds.hold import from_version_1
from stickylb.holds.journal import Batch
from stickylb.settings import MAX_CAPACITY, MAX_WEIGHT, Backend, Sticky, Value

VERSION = 2
_MAGIC = b"stickylb holds\n"
HEADER = _MAGIC + bytes([VERSION])
_ENTRY = Struct("!II")
_LARGEST_ENTRY = 16 << 20


class Damaged(Exception):
    """The entries before the damage are sound."""


class SavedPool(Value, frozen=True):
    """What must be saved about a pool besides its holds, as the configuration may no longer say."""

    leaving: tuple[Backend, ...] = ()  # backends that have holds, and are in no file
    learned_by: str | None = None
    capacity: Annotated[int, Meta(ge=1, le=MAX_CAPACITY)] = Sticky().capacity

    def __post_init__(self) -> None:
        for backend in self.leaving:
            address.parse(backend.address)
            if not 0 < backend.weight <= MAX_WEIGHT:
                raise ValueError("a weight is out of range")


class SavedPools(Value, frozen=True, tag_field="kind", tag="pools"):
    """The last of these in the file is the one that counts."""

    pools: dict[str, SavedPool]


class SavedHolds(Value, frozen=True, tag_field="kind", tag="holds"):
    pool: str
    records: bytes
    clock: float  # the time of saving, on the monotonic clock that the expiries use
    saved: float  # the same time on the wall clock, the only clock that survives a reboot

    @classmethod
    def of(cls, batch: Batch, now: float) -> "SavedHolds":
        return cls(batch.pool, batch.records, now, time.time())

    def clock_now(self) -> float:
        return self.clock + max(0.0, time.time() - self.saved)


Entry = SavedPools | SavedHolds
_entries: msgspec.msgpack.Decoder[Entry] = msgspec.msgpack.Decoder(Entry)


def encode(entry: Entry) -> bytes:
    body = msgspec.msgpack.encode(entry)
    return _ENTRY.pack(len(body), zlib.crc32(body)) + body


class Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.appendable = False  # the file is of this version, and has been read to its end

    def __iter__(self) -> Iterator[Entry]:
        try:
            header = self._file.read(len(HEADER))
            if header == HEADER:
                yield from self._entries()
            elif header[:-1] == _MAGIC:
                raise Damaged(_unreadable(header[-1]))
            else:
                yield from _version_1(header + self._file.read())
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise Damaged(str(error)) from None

    def _entries(self) -> Iterator[Entry]:
        while head := self._file.read(_ENTRY.size):
            length, checksum = _ENTRY.unpack(head.ljust(_ENTRY.size))
            body = self._file.read(min(length, _LARGEST_ENTRY))
            if len(body) < length or zlib.crc32(body) != checksum:
                raise Damaged("an entry is cut short, or its checksum is wrong")
            yield _entries.decode(body)
        self.appendable = True


class _Versioned(msgspec.Struct):
    version: int


class _Packed(msgspec.Struct, tag_field="kind", tag="holds"):
    pool: str
    packed: memoryview  # a view of the file's bytes, as the allocator would not give back copies


class _Version1(_Versioned):
    saved: float
    batches: list[_Packed]
    checksum: int
    pools: dict[str, SavedPool] = msgspec.field(default_factory=dict)


def _version_1(data: bytes) -> Iterator[Entry]:
    if (version := msgspec.msgpack.decode(data, type=_Versioned).version) != 1:
        raise Damaged(_unreadable(version))
    file, checksum = msgspec.msgpack.decode(data, type=_Version1), 0
    for batch in file.batches:
        checksum = zlib.crc32(batch.packed, checksum)
    if checksum != file.checksum:
        raise Damaged("its checksum is wrong")
    yield SavedPools(file.pools)
    for batch in file.batches:
        yield SavedHolds(batch.pool, from_version_1(bytes(batch.packed)), 0.0, file.saved)


def _unreadable(version: int) -> str:
    return f"it is of version {version}, and this release reads 1 and {VERSION}"

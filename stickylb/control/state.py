"""What outlives the process: overrides always, and holds after a graceful stop.

Each balancer has a directory of its own in `state_dir`, which it locks. A file is written whole
beside its place, and then renamed into it. One that cannot be read is set aside, never replaced.
"""

import fcntl
import os
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import quote

import msgspec

from stickylb import dialling, logs
from stickylb.cluster.messages import Holds
from stickylb.cluster.records import ListedPool, Override
from stickylb.settings import Backend, Settings

VERSION = 1
_T = TypeVar("_T")
_Leaving = dict[str, tuple[Backend, ...]]  # by pool: backends that have holds, and are in no file


class CannotSave(Exception):
    pass


class _Versioned(msgspec.Struct):
    version: int


class _Overrides(_Versioned):
    overrides: list[Override]


class _Batch(msgspec.Struct, tag_field="kind", tag="holds"):
    pool: str
    packed: memoryview  # into the file's bytes: a copy of each would stay with the allocator


class _Holds(_Versioned):
    saved: float  # on the wall clock, as no other lasts through a reboot
    batches: list[_Batch]
    checksum: int
    pools: dict[str, ListedPool] = msgspec.field(default_factory=dict)  # with only `leaving`


class SavedHolds(NamedTuple):
    batches: Iterable[Holds]
    leaving: _Leaving


def _checksum(batches: Iterable[_Batch]) -> int:
    checksum = 0
    for holds in batches:
        checksum = zlib.crc32(holds.packed, checksum)
    return checksum


class State:
    def __init__(self, settings: Settings) -> None:
        cluster, first = settings.cluster, settings.listeners[0]
        if cluster is None:
            name = f"lone-{first.host or 'any'}-{first.port}"
        else:
            name = f"{cluster.name}-{cluster.node}-{cluster.listen.port}"
        self.directory = Path(settings.state_dir, quote(name, safe="")[-255:])
        self._lock: int | None = None
        self._knows_overrides = False  # the file, if there is one, has been read or written here

    def load_overrides(self) -> list[Override]:
        def decode(data: bytes) -> list[Override]:
            _check_version(msgspec.json.decode(data, type=_Versioned))
            return msgspec.json.decode(data, type=_Overrides).overrides

        overrides = self._load("overrides.json", decode)
        self._knows_overrides = overrides is not None
        return overrides or []

    def save_overrides(self, overrides: list[Override]) -> None:
        self._claim()
        path = self.directory / "overrides.json"
        if not self._knows_overrides and os.path.lexists(path):
            raise CannotSave(f"{path} was not read when this balancer started; restart it")
        self._knows_overrides = True
        text = msgspec.json.format(msgspec.json.encode(_Overrides(VERSION, overrides)))
        self._save("overrides.json", text + b"\n")

    def load_holds(self) -> SavedHolds:
        def decode(data: bytes) -> SavedHolds:
            _check_version(msgspec.msgpack.decode(data, type=_Versioned))
            file = msgspec.msgpack.decode(data, type=_Holds)
            if file.checksum != _checksum(file.batches):
                raise ValueError("its checksum is wrong")
            age = max(0.0, time.time() - file.saved)
            batches = (Holds(each.pool, bytes(each.packed), age) for each in file.batches)
            return SavedHolds(batches, {name: pool.leaving for name, pool in file.pools.items()})

        return self._load("holds.bin", decode) or SavedHolds([], {})

    def save_holds(self, batches: list[Holds], leaving: _Leaving | None = None) -> None:
        pools = {name: ListedPool(leaving=backends) for name, backends in (leaving or {}).items()}
        stored = [_Batch(each.pool, memoryview(each.packed)) for each in batches]
        file = _Holds(VERSION, time.time(), stored, _checksum(stored), pools)
        self._save("holds.bin", msgspec.msgpack.encode(file))

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _load(self, name: str, decode: Callable[[bytes], _T]) -> _T | None:
        path = self.directory / name
        if not os.path.lexists(path):
            return None
        try:
            self._claim()
            return decode(path.read_bytes())
        except CannotSave as error:
            logs.log("error", "starting without saved state", reason=str(error))
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            self._set_aside(path, dialling.describe(error) if isinstance(error, OSError) else error)
        return None

    def _set_aside(self, path: Path, reason: object) -> None:
        aside = path.with_name(f"{path.name}.damaged-{time.time_ns()}")
        try:
            path.rename(aside)
        except OSError:  # then nothing can be renamed over it either
            aside = path
        message = "a state file cannot be read; it is set aside, and we start without it"
        logs.log("error", message, file=str(aside), reason=str(reason))

    def _save(self, name: str, data: bytes) -> None:
        lock, new = self._claim(), self.directory / f"{name}.new"
        try:
            with new.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            new.replace(self.directory / name)
            os.fsync(lock)
        except OSError as error:
            raise self._cannot(dialling.describe(error)) from None

    def _claim(self) -> int:
        """The directory's descriptor, locked until `close`."""
        if self._lock is None:
            try:
                self.directory.mkdir(0o700, parents=True, exist_ok=True)
                descriptor = os.open(self.directory, os.O_RDONLY)
            except OSError as error:
                raise self._cannot(dialling.describe(error)) from None
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.close(descriptor)
                raise self._cannot("another balancer is using it") from None
            self._lock = descriptor
        return self._lock

    def _cannot(self, reason: str) -> CannotSave:
        return CannotSave(f"cannot keep state in {self.directory}: {reason}; change `state_dir`")


def _check_version(file: _Versioned) -> None:
    if file.version != VERSION:
        raise ValueError(f"it is of version {file.version}, and this release reads {VERSION}")

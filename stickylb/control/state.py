"""The directory of what outlives the process, and the overrides in it.

Each balancer has a directory of its own in `state_dir`, which it locks. A file is written whole
beside its place, and then renamed into it. One that cannot be read is set aside, never replaced.
"""

import fcntl
import os
import threading
import time
from pathlib import Path
from urllib.parse import quote

import msgspec

from stickylb import dialling, logs
from stickylb.cluster.records import Override
from stickylb.settings import Settings

VERSION = 1  # of overrides.json


class CannotSave(Exception):
    pass


class _Versioned(msgspec.Struct):
    version: int


class _Overrides(_Versioned):
    overrides: list[Override]


class State:
    def __init__(self, settings: Settings) -> None:
        cluster, first = settings.cluster, settings.listeners[0]
        if cluster is None:
            name = f"lone-{first.host or 'any'}-{first.port}"
        else:
            name = f"{cluster.name}-{cluster.node}-{cluster.listen.port}"
        self.directory = Path(settings.state_dir, quote(name, safe="")[-255:])
        self._lock: int | None = None
        self._claiming = threading.Lock()  # overrides and holds are each saved on a thread
        self._knows_overrides = False  # the file, if there is one, has been read or written here

    def load_overrides(self) -> list[Override]:
        path = self.directory / "overrides.json"
        if not os.path.lexists(path):
            return []
        try:
            self.claim()
            data = path.read_bytes()
            _check_version(msgspec.json.decode(data, type=_Versioned))
            overrides = msgspec.json.decode(data, type=_Overrides).overrides
        except CannotSave as error:
            logs.log("error", "starting without saved state", reason=str(error))
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            self.set_aside(path, error)
        else:
            self._knows_overrides = True
            return overrides
        return []

    def save_overrides(self, overrides: list[Override]) -> None:
        self.claim()
        path, new = self.directory / "overrides.json", self.directory / "overrides.json.new"
        if not self._knows_overrides and os.path.lexists(path):
            raise CannotSave(f"{path} was not read when this balancer started; restart it")
        self._knows_overrides = True
        text = msgspec.json.format(msgspec.json.encode(_Overrides(VERSION, overrides)))
        try:
            new.write_bytes(text + b"\n")
            self.put_in_place(new, path)
        except OSError as error:
            raise self.cannot(dialling.describe(error)) from None

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def set_aside(self, path: Path, error: Exception, used_in_part: bool = False) -> None:
        aside = path.with_name(f"{path.name}.damaged-{time.time_ns()}")
        try:
            path.rename(aside)
        except OSError:  # then nothing can be renamed over it either
            aside = path
        message = "a state file cannot be read; it is set aside, and we start without it"
        if used_in_part:
            message = "a state file is damaged; it is set aside, and we start with its sound part"
        reason = dialling.describe(error) if isinstance(error, OSError) else str(error)
        logs.log("error", message, file=str(aside), reason=reason)

    def put_in_place(self, new: Path, path: Path) -> None:
        """In such a way that after a crash `path` is the old file or the new, and whole."""
        with new.open("rb") as file:
            os.fsync(file.fileno())
        new.replace(path)
        os.fsync(self.claim())

    def claim(self) -> int:
        """The directory's descriptor, locked until `close`."""
        with self._claiming:
            return self._claim()

    def _claim(self) -> int:
        if self._lock is not None and not os.fstat(self._lock).st_nlink:  # it has been deleted
            self.close()
        if self._lock is None:
            try:
                self.directory.mkdir(0o700, parents=True, exist_ok=True)
                descriptor = os.open(self.directory, os.O_RDONLY)
            except OSError as error:
                raise self.cannot(dialling.describe(error)) from None
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.close(descriptor)
                raise self.cannot("another balancer is using it") from None
            self._lock = descriptor
        return self._lock

    def cannot(self, reason: str) -> CannotSave:
        return CannotSave(f"cannot keep state in {self.directory}: {reason}; change `state_dir`")


def _check_version(file: _Versioned) -> None:
    if file.version != VERSION:
        raise ValueError(f"it is of version {file.version}, and this release reads {VERSION}")

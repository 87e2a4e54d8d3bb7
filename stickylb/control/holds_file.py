"""holds.bin in the state directory: reading it, appending to it, and writing it afresh."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stickylb import dialling
from stickylb.control.state import State
from stickylb.holds import saving

_NAME = "holds.bin"


class HoldsFile:
    """Every method blocks. Those that need the directory raise CannotSave."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.is_read = False  # the file was read under our lock, so nobody has added to it since
        self.appendable = False  # the file is of this version, and ends with a whole entry
        self.size = 0
        self._rewriting = False

    @property
    def _path(self) -> Path:
        return self._state.directory / _NAME

    @property
    def _new(self) -> Path:
        return self._state.directory / f"{_NAME}.new"

    def claim(self) -> None:
        self._state.claim()

    def exists(self) -> bool:
        return os.path.lexists(self._path)

    def length(self) -> int:
        try:
            return self._path.stat().st_size
        except OSError:  # `read` will say why
            return 0

    def read(self) -> Iterator[saving.Entry]:
        """A damaged file gives the entries that come before the damage, and is then set aside."""
        is_ours, used = self._state.claim_to_read(), False
        try:
            with self._path.open("rb") as file:
                reader = saving.Reader(file)
                for entry in reader:
                    used |= isinstance(entry, saving.SavedHolds)
                    yield entry
                self.appendable = reader.appendable and is_ours
        except (OSError, saving.Damaged) as error:
            # If another balancer has the file, its last entry may just be half written.
            if is_ours and self.exists():
                self._state.set_aside(self._path, error, used)
        self.is_read = is_ours

    def append(self, data: bytes) -> None:
        """Append to the file and, during a rewrite, to the new file too."""
        if self._rewriting:
            self.add_to_rewrite(data)
        if self.appendable:
            # Append mode would create a file with no header if this one had been deleted.
            with self._writing(), self._path.open("r+b") as file:
                self.size = file.seek(0, os.SEEK_END) + file.write(data)
                file.flush()
                os.fsync(file.fileno())

    def begin_rewrite(self) -> None:
        self._state.claim()
        with self._writing():
            self._new.write_bytes(saving.HEADER)
        self._rewriting = True

    def add_to_rewrite(self, data: bytes) -> None:
        with self._writing(), self._new.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(data)

    def finish_rewrite(self) -> None:
        with self._writing():
            self.size = self._new.stat().st_size
            self._state.put_in_place(self._new, self._path)
        self._rewriting, self.appendable = False, True

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._state.using:
                yield
        except OSError as error:
            self._rewriting = self.appendable = False
            raise self._state.cannot(dialling.describe(error)) from None

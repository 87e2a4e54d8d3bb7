"""Memory that another process can map. It has no name, so a crash leaves nothing behind."""

import os
import tempfile
import weakref
from mmap import mmap


class _Numbers:
    """Issues the numbers by which snapshots refer to descriptors. No number is used twice."""

    last = 0

    def __next__(self) -> int:
        self.last = number = self.last + 1
        return number


descriptor_numbers = _Numbers()


def _create() -> int:
    if hasattr(os, "memfd_create"):  # not on macOS, nor in builds for an old glibc
        return os.memfd_create("stickylb")
    with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
        return os.dup(file.fileno())


class Memory:
    """Shared memory of `size` zeroed bytes, which take up room only once they are touched."""

    def __init__(self, size: int = 0, inherited: int | None = None) -> None:
        """`inherited` is the descriptor of existing memory, whose size and contents are kept."""
        self.number = next(descriptor_numbers)
        self.descriptor = _create() if inherited is None else inherited
        weakref.finalize(self, os.close, self.descriptor)
        if inherited is None:
            self.resize(size)

    def resize(self, size: int) -> None:
        os.ftruncate(self.descriptor, size)

    def read(self) -> bytes:
        return os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0)

    @classmethod
    def holding(cls, *parts: bytes | memoryview) -> "Memory":
        memory = cls(sum(map(len, parts)))
        # Unlike a copy into a map, a write lets other threads run meanwhile.
        with open(memory.descriptor, "wb", closefd=False) as file:
            file.writelines(parts)
            file.seek(0)  # on macOS, whoever opens `path` shares this offset
        return memory

    @property
    def path(self) -> str:
        """A file name, for a library that reads only files. It is valid while this object lives."""
        return f"/dev/fd/{self.descriptor}"

    def map(self) -> mmap:
        return mmap(self.descriptor, 0)

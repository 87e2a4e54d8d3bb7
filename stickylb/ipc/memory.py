"""Memory that another process can map. It has no name, so a crash leaves nothing behind."""

import os
import tempfile
import weakref
from itertools import count
from mmap import mmap

# What a snapshot calls each descriptor that it names. No number is used twice.
descriptor_numbers = count(1)


class Memory:
    """So many zeroed bytes, which take up room only once they are touched."""

    def __init__(self, size: int) -> None:
        self.number = next(descriptor_numbers)
        if hasattr(os, "memfd_create"):  # not on macOS, nor in builds for an old glibc
            self.descriptor = os.memfd_create("stickylb")
        else:
            in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
            with tempfile.TemporaryFile(dir=in_memory) as file:
                self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, size)

    @classmethod
    def holding(cls, data: bytes) -> "Memory":
        memory = cls(len(data))
        if data:  # nothing empty can be mapped
            with memory.map() as mapped:
                mapped.write(data)
        return memory

    @property
    def path(self) -> str:
        """For a library that reads only files. It is good while this object lives."""
        return f"/dev/fd/{self.descriptor}"

    def map(self) -> mmap:
        return mmap(self.descriptor, 0)

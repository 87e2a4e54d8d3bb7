"""Memory that another process can map. It has no name, so a crash leaves nothing behind."""

import os
import tempfile
import weakref
from itertools import count
from mmap import mmap

_numbers = count(1)


class Memory:
    """So many zeroed bytes, which take up room only once they are touched."""

    def __init__(self, size: int) -> None:
        self.number = next(_numbers)
        if hasattr(os, "memfd_create"):  # not on macOS, nor in builds for an old glibc
            self.descriptor = os.memfd_create("stickylb")
        else:
            in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
            with tempfile.TemporaryFile(dir=in_memory) as file:
                self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, size)

    def map(self) -> mmap:
        return mmap(self.descriptor, 0)

"""What this process can run out of. A shortage is logged and counted, and blamed on no backend."""

import errno
import os
import socket
import ssl

from stickylb import logs

RESOURCES = ("descriptors", "ports", "memory")
_BY_ERRNO: dict[int | None, str] = {
    errno.EMFILE: "descriptors",
    errno.ENFILE: "descriptors",
    errno.ENOBUFS: "memory",
    errno.ENOMEM: "memory",
}

_counts: list[int] | memoryview = [0] * len(RESOURCES)
_complaints = logs.Throttle(10)


class NoPort(OSError):
    """No local port is free for one destination. No error number says that by itself."""


class InControl(OSError):
    """A worker hears of a shortage that control has met, and has already counted."""


def resource_of(error: BaseException) -> str | None:
    """What has run out, if that is the cause of the error."""
    if isinstance(error, MemoryError):
        return "memory"
    if isinstance(error, ssl.SSLError):  # its errno is OpenSSL's, not the system's
        return "memory" if getattr(error, "reason", None) == "MALLOC_FAILURE" else None
    if isinstance(error, NoPort):
        return "ports"
    return _BY_ERRNO.get(error.errno) if isinstance(error, OSError) else None


def note(error: BaseException) -> bool:
    """If the error is a shortage, count it, log it, and return True."""
    resource = resource_of(error)
    if resource is None:
        return isinstance(error, InControl)
    _counts[RESOURCES.index(resource)] += 1
    reason = getattr(error, "strerror", None) or os.strerror(errno.ENOMEM)
    _complaints.log("error", f"out of {resource}", reason=reason.lower(), pid=os.getpid())
    return True


def note_lost_descriptors() -> None:
    """The kernel drops descriptors that their receiver has no room for, and gives it no error."""
    note(OSError(errno.EMFILE, os.strerror(errno.EMFILE)))


def require_descriptor() -> None:
    """Raises OSError if none is free. This is for libraries that would fail without a word."""
    socket.socket(socket.AF_UNIX).close()


def has_two_descriptors() -> bool:
    """Whether two descriptors are free, as a new client needs one for itself and one for its
    backend."""
    try:
        for sock in socket.socketpair():
            sock.close()
    except OSError as error:
        return resource_of(error) != "descriptors"
    return True


def counts() -> dict[str, int]:
    """This process's own, by resource."""
    return dict(zip(RESOURCES, _counts, strict=True))


def count_in(words: memoryview) -> None:
    """From now on count in shared memory, which has a word for each resource."""
    global _counts
    _counts = words

"""Connecting to a backend, in the one way that requests, probes and relays all use."""

import asyncio
import errno
import os
import socket
import ssl
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from stickylb.address import Address, is_ip
from stickylb.settings import Backend

_P = TypeVar("_P", bound=asyncio.Protocol)
_EXHAUSTED = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}


@lru_cache(maxsize=256)
def tls_context(ca: str | None) -> ssl.SSLContext:
    """Clear this cache to have the files read again."""
    context = ssl.create_default_context(cafile=ca)
    context.set_alpn_protocols(["http/1.1"])
    return context


def _tls(backend: Backend, address: Address) -> dict[str, Any]:
    if not address.tls:
        return {}
    return {"ssl": tls_context(backend.ca), "server_hostname": backend.server_name or address.host}


async def connect(
    factory: Callable[[], _P], backend: Backend, address: Address, ips: Sequence[str]
) -> _P:
    """Connect to `address`, whose host, if it is a name, was found to have `ips`."""
    loop = asyncio.get_running_loop()
    if address.path:
        return (await loop.create_unix_connection(factory, address.path))[1]
    error = OSError(f"{address.host} does not resolve")
    for ip in [address.host] if is_ip(address.host) else ips:
        try:
            tls = _tls(backend, address)
            return (await loop.create_connection(factory, ip, address.port, **tls))[1]
        except ssl.SSLError:
            raise
        except OSError as failure:
            error = failure
    raise error


async def connect_over(
    factory: Callable[[], _P], backend: Backend, address: Address, tunnel: socket.socket
) -> _P:
    """Speak to a backend over a socket that a peer has joined to it. TLS is still end to end."""
    loop = asyncio.get_running_loop()
    return (await loop.create_connection(factory, sock=tunnel, **_tls(backend, address)))[1]


def is_our_fault(error: OSError) -> bool:
    """Whether this host ran out of something, which says nothing about the backend."""
    return error.errno in _EXHAUSTED and not isinstance(error, ssl.SSLError)


def describe(error: OSError) -> str:
    """A few words for a log line or a vote."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"certificate not accepted: {error.verify_message}"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {getattr(error, 'reason', None) or error}"
    if isinstance(error, socket.gaierror):
        return str(error.strerror).lower()
    if error.errno:
        return os.strerror(error.errno).lower()
    if isinstance(error, TimeoutError):
        return "connection timed out"
    return str(error) or "connection closed"

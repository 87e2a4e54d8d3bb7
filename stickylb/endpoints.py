"""From a backend's settings to the way of dialling it, for workers and for probes alike."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from stickylb import address, dialling, shortages
from stickylb.ipc.snapshot import Endpoint
from stickylb.settings import Backend


def endpoint_of(backend: Backend, ips: Sequence[str]) -> Endpoint:
    """`ips` are what its host was found to have, if that is a name."""
    where, problem = address.parse(backend.address), None
    found = (where.host,) if address.is_ip(where.host) else tuple(ips)
    ca = backend.ca if where.tls else None
    if not (found or where.path):
        problem = f"{where.host} does not resolve"
    elif ca is not None:
        try:
            authorities(ca)
        except OSError as error:
            if shortages.resource_of(error):  # which is no problem of the backend's
                raise
            ca, problem = None, f"cannot read {ca}: {dialling.describe(error)}"
    # A final dot is for the resolver. No certificate has one, nor may SNI (RFC 6066 3).
    server_name = (backend.server_name or where.host).removesuffix(".") if where.tls else None
    return Endpoint(found, where.port, where.path or None, server_name, ca, problem)


@lru_cache(maxsize=256)
def authorities(path: str) -> bytes:
    return Path(path).read_bytes()


def forget_authorities() -> None:
    """Have their files read again."""
    authorities.cache_clear()
    dialling.tls_context.cache_clear()

"""From a backend's settings to the way of dialling it, for workers and for probes alike."""

import re
import ssl
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from stickylb import address, dialling, shortages
from stickylb.ipc.snapshot import Endpoint
from stickylb.settings import Authorities, Backend

_CERTIFICATE = re.compile(
    rb"^-----BEGIN ((?:TRUSTED |X509 )?CERTIFICATE)-----([A-Za-z0-9+/=\s]+)-----END \1-----",
    re.MULTILINE,
)
_MOST_FILES = 256  # that are remembered; any more are read again when they are needed
_in_use: dict[str, Authorities] = {}


def endpoint_of(backend: Backend, ips: Sequence[str]) -> Endpoint:
    """`ips` are the resolved addresses of the backend's host, if that is a name."""
    where, problem = address.parse(backend.address), None
    found = (where.host,) if address.is_ip(where.host) else tuple(ips)
    ca = name_of_trusted(backend) if where.tls else None
    if not (found or where.path):
        ca, problem = None, f"{where.host} does not resolve"
    elif ca is not None:
        try:
            trusted(backend)
        except OSError as error:
            if shortages.resource_of(error):  # a shortage here is not the backend's problem
                raise
            ca, problem = None, f"cannot read {_path(backend)}: {dialling.describe(error)}"
    # A final dot is for the resolver. No certificate has one, nor may SNI (RFC 6066 3).
    server_name = (backend.server_name or where.host).removesuffix(".") if where.tls else None
    return Endpoint(found, where.port, where.path or None, server_name, ca, problem)


def name_of_trusted(backend: Backend) -> str | None:
    """A name for what `trusted` gives, or None if the system's authorities apply alone."""
    if (known := backend.authorities) is None:
        return backend.ca
    return "system+" * (backend.ca is None) + (known.digest.hex() if known.pem else known.path)


def trusted(backend: Backend) -> bytes:
    """The certificates that verify a backend, in PEM. Raises OSError."""
    known = backend.authorities
    pem = known.pem if known and known.pem else authorities(_path(backend)).pem
    return pem if backend.ca else _with_the_systems(pem)


def _path(backend: Backend) -> str:
    """The file to read if gossip brought no certificates, as the first release's does not."""
    return backend.authorities.path if backend.authorities else backend.ca or ""


def authorities(path: str) -> Authorities:
    """The authorities in use for this file, which is read the first time. Raises OSError."""
    if path not in _in_use:
        use(parse_authorities(path, Path(path).read_bytes()))
    return _in_use[path]


def parse_authorities(path: str, text: bytes) -> Authorities:
    """Raises OSError."""
    if not (pem := _certificates_in(text)):
        raise OSError("it holds no certificate")
    return Authorities.of(path, pem)


def use(found: Authorities) -> None:
    _in_use[found.path] = found
    if len(_in_use) > _MOST_FILES:
        del _in_use[next(iter(_in_use))]


def _certificates_in(text: bytes) -> bytes:
    """Only the certificates in a PEM text, as a private key in the same file must not reach a peer.

    They are sorted and rewrapped, so that files with the same certificates give the same bytes.
    """
    blocks = set()
    for label, body in _CERTIFICATE.findall(text.removeprefix(b"\xef\xbb\xbf")):
        lines = b"\n".join(re.findall(rb".{1,64}", b"".join(body.split())))
        blocks.add(b"-----BEGIN %b-----\n%b\n-----END %b-----\n" % (label, lines, label))
    return b"".join(sorted(blocks))


@lru_cache(maxsize=16)
def _with_the_systems(pem: bytes) -> bytes:
    return _the_systems() + pem


@cache
def _the_systems() -> bytes:
    """The system's certificates, from the file and the directory in which OpenSSL would look."""
    where, texts = ssl.get_default_verify_paths(), []
    shortages.require_descriptor()  # without one, the directory would silently seem empty
    files = list(Path(where.capath).glob("*.[0-9]")) if where.capath else []
    files += [Path(where.cafile)] if where.cafile else []
    for file in files:
        with suppress(FileNotFoundError, PermissionError, IsADirectoryError):
            texts.append(file.read_bytes())
    return _certificates_in(b"\n".join(texts))


def forget_authorities() -> None:
    """Clear the caches, so that every file of authorities is read again."""
    _in_use.clear()
    for remembering in _with_the_systems, _the_systems, dialling.tls_context:
        remembering.cache_clear()

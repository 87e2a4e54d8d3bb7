"""The certificates that we present, by value, so that no worker depends on what is on disk."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from cryptography import x509

from stickylb import dialling
from stickylb.config.faults import ConfigError
from stickylb.ipc import snapshot
from stickylb.proxy import tls
from stickylb.settings import Certificate, Settings
from stickylb.validity import read_first

Loaded = Mapping[Certificate, snapshot.Certificate]
_UNREADABLE = (
    ValueError,
    x509.DuplicateExtension,
    x509.ExtensionNotFound,
    x509.UnsupportedGeneralNameType,
)


def load(settings: Settings) -> Loaded:
    loaded = {}
    for files in settings.certificates:
        loaded[files] = snapshot.Certificate(b"", b"", ())
        with suppress(OSError):
            loaded[files] = read(files)
    return loaded


def load_checked(settings: Settings) -> Loaded:
    """Load the certificates, and raise ConfigError if a pair cannot be used.

    That happens if a pair has changed since the file was checked, as during a renewal. A running
    worker would keep its old pair, but the next worker to start would have none.
    """
    loaded = load(settings)
    for files, certificate in loaded.items():
        try:
            check(certificate)
        except OSError as error:
            raise ConfigError([f"cannot use {files}: {dialling.describe(error)}"]) from None
    return loaded


def read(files: Certificate) -> snapshot.Certificate:
    """Raises OSError."""
    chain, key = Path(files.cert).read_bytes(), Path(files.key).read_bytes()
    return snapshot.Certificate(chain, key, _names(chain))


def check(certificate: snapshot.Certificate) -> None:
    """Raises OSError if a worker could not load it."""
    tls.server_context((certificate,), True)


def _names(chain: bytes) -> tuple[str, ...]:
    """The DNS names and the addresses in the first certificate."""
    if (certificate := read_first(chain)) is None:
        return ()
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except _UNREADABLE:
        return ()  # no client would accept it for any name
    found = (*names.get_values_for_type(x509.DNSName), *names.get_values_for_type(x509.IPAddress))
    return tuple(str(name).lower() for name in found)

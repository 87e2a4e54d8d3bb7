"""Reading certificates that have changed on disk, and judging whether they are fit to use."""

import os
import re
import ssl
from pathlib import Path
from time import time

from stickylb import endpoints
from stickylb.control.compiler import certificates
from stickylb.ipc import snapshot
from stickylb.settings import Authorities, Certificate
from stickylb.validity import Validity

# A copy may stall just after a certificate, and the file then looks whole. So a file that has lost
# its chain or an authority is accepted only once it is this many seconds old.
WHOLE_WITHIN = 10.0
_BEGINS = b"-----BEGIN CERTIFICATE"
Stamp = list[tuple[int, ...] | None]


def stamp(*paths: str) -> Stamp:
    return list(map(_stamp, paths))


def _stamp(path: str) -> tuple[int, ...] | None:
    """os.stat follows links, which matters as certbot and Kubernetes renew by changing a link."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_pair(
    files: Certificate, in_use: snapshot.Certificate, seen: Stamp
) -> snapshot.Certificate | None:
    """None if the files changed meanwhile. Raises OSError if they cannot be used."""
    found = certificates.read(files)
    if stamp(files.cert, files.key) != seen:
        return None
    if found == in_use:
        return found
    _check_end(found.chain)
    if _is_fresh(files.cert) and found.chain.count(_BEGINS) == 1 < in_use.chain.count(_BEGINS):
        raise OSError("the certificate has no chain, which may be yet to come")
    try:
        certificates.check(found)
    except ssl.SSLError as error:
        if error.reason == "KEY_VALUES_MISMATCH":
            raise OSError("the key does not match the certificate") from None
        raise
    new, old = Validity.of(found.chain), Validity.of(in_use.chain)
    if new and old and old.is_current() and not new.is_current():
        raise OSError(f"the certificate is {new.state()}")
    return found


def read_authorities(in_use: Authorities, seen: Stamp) -> Authorities | None:
    """None if the file may be unfinished. Raises OSError if it cannot be used."""
    text = Path(in_use.path).read_bytes()
    found = endpoints.parse_authorities(in_use.path, text)
    _check_end(text)
    try:
        # Check the whole file, as a reload would, since `found` omits damaged certificates.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(in_use.path)
    except ssl.SSLError:
        raise OSError("one of its certificates is damaged") from None
    new, old = _each_of(found), _each_of(in_use)
    if stamp(in_use.path) != seen or (old - new and _is_fresh(in_use.path)):
        return None
    if any(map(_may_be_current, old)) and not any(map(_may_be_current, new)):
        raise OSError("none of its certificates is valid now")
    return found


def _each_of(authorities: Authorities) -> set[bytes]:
    return set(re.split(rb"(?=-----BEGIN )", authorities.pem)[1:])


def _may_be_current(certificate: bytes) -> bool:
    validity = Validity.of(certificate)
    return validity is None or validity.is_current()


def _is_fresh(path: str) -> bool:
    return abs(time() - os.stat(path).st_ctime) < WHOLE_WITHIN


def _check_end(text: bytes) -> None:
    # OpenSSL ignores a file's last certificate if the file ends within its first line.
    rest = text.rpartition(b"-----END ")[2]
    last_line = rest.rpartition(b"\n")[2]
    if b"-----BEGIN" in rest or (last_line and b"-----BEGIN".startswith(last_line)):
        raise OSError("the certificate's file is cut short")

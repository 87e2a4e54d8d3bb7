"""Keeping certificates current: taking renewed files, and telling of those that expire.

A pair is taken once it has stood unchanged from one look to the next, and loads. So one that is
half written, or whose key has yet to follow, harms nothing: the old pair serves meanwhile.
"""

import asyncio
import os
import ssl
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from time import monotonic, time

from stickylb import dialling, shortages
from stickylb.config import key_kinds
from stickylb.control.compiler import certificates
from stickylb.control.history import Event, History
from stickylb.control.report import CertificateReport
from stickylb.ipc import snapshot
from stickylb.settings import Certificate
from stickylb.validity import Validity

LOOK_EVERY = 1.0
# A copy may stall just after the first certificate, and the file then looks whole.
CHAIN_WITHIN = 10.0
REMIND_EVERY = 86_400.0  # of an expiry, in the log
# Whoever steals the keys of session tickets can read the TLS 1.2 sessions that they were used for.
TICKETS_LAST = 43_200.0
_BEGINS = b"-----BEGIN CERTIFICATE"
_Stamp = list[tuple[int, ...] | None]


@dataclass
class _Pair:
    loaded: snapshot.Certificate
    validity: Validity | None
    is_native: bool  # the native engine presents it
    seen: _Stamp | None = None  # the files at the last look,
    judged: _Stamp | None = None  # and when they were last read
    problem: str | None = None  # why the files that are on disk are not in use
    told: str | None = None  # the last warning of expiry that was logged,
    remind_at: float = 0.0  # and when it is due again


class Renewal:
    def __init__(self, history: History) -> None:
        self._history = history
        self._pairs: dict[Certificate, _Pair] = {}
        self.on_change: list[Callable[[], None]] = []
        self._change_ticket_secret()

    @property
    def loaded(self) -> certificates.Loaded:
        return {files: pair.loaded for files, pair in self._pairs.items()}

    def presented(self, files: Certificate | None) -> snapshot.Certificate | None:
        return self._pairs[files].loaded if files in self._pairs else None

    def configure(self, loaded: certificates.Loaded, native: Container[Certificate] = ()) -> None:
        """With what a start or a reload has read, and those that the native engine presents."""
        self._pairs = {
            files: _Pair(each, Validity.of(each.chain), files in native)
            for files, each in loaded.items()
        }

    def report(self) -> list[CertificateReport]:
        return [
            CertificateReport(files.cert, pair.loaded.names, pair.validity, pair.problem)
            for files, pair in self._pairs.items()
        ]

    async def run(self) -> None:
        while True:
            self._tell_of_expiry()
            await asyncio.sleep(LOOK_EVERY)
            if pairs := dict(self._pairs):
                await self._look(pairs)

    async def _look(self, pairs: dict[Certificate, _Pair]) -> None:
        changed = False
        try:
            stamps = await asyncio.to_thread(_stamps, pairs)
            for (files, pair), stamp in zip(pairs.items(), stamps, strict=True):
                has_settled, pair.seen = stamp == pair.seen, stamp
                # What kept a pair from being read may pass with no change to its files.
                if has_settled and (stamp != pair.judged or pair.problem):
                    changed |= await self._take(files, pair, stamp)
            if monotonic() >= self._tickets_end:
                self._change_ticket_secret()
                changed = True
        finally:
            for callback in self.on_change if changed else ():
                callback()

    async def _take(self, files: Certificate, pair: _Pair, stamp: _Stamp) -> bool:
        """Says whether a new pair is now in use."""
        try:
            found = await asyncio.to_thread(_read, files, pair.loaded, stamp)
        except OSError as error:
            if not shortages.resource_of(error):
                self._refuse(files, pair, dialling.describe(error))
            return False
        if found is None or self._pairs.get(files) is not pair:  # or a reload has read it since
            return False
        if pair.is_native and (refusal := key_kinds.native_refusal(found.chain)):
            self._refuse(files, pair, refusal)
            return False
        pair.judged, pair.problem = stamp, None
        if found == pair.loaded:
            return False
        pair.loaded, pair.validity = found, Validity.of(found.chain)
        expires = {"expires": pair.validity.ends.isoformat()} if pair.validity else {}
        self._history.note(Event("info", "renewed a certificate", {"file": files.cert, **expires}))
        return True

    def _refuse(self, files: Certificate, pair: _Pair, reason: str) -> None:
        if reason != pair.problem:
            pair.problem = reason
            message = "a certificate's files have changed and cannot be used; the old ones serve"
            fields: dict[str, object] = {"file": files.cert, "key": files.key, "reason": reason}
            self._history.note(Event("warning", message, fields))

    def _tell_of_expiry(self) -> None:
        now = monotonic()
        for files, pair in self._pairs.items():
            warning = pair.validity.warning(files.cert) if pair.validity else None
            if pair.validity and warning and (warning != pair.told or now >= pair.remind_at):
                pair.told, pair.remind_at = warning, now + REMIND_EVERY
                level = "warning" if pair.validity.state() == "expiring" else "error"
                self._history.note(Event(level, warning, {"file": files.cert}))

    def _change_ticket_secret(self) -> None:
        self.ticket_secret, self._tickets_end = os.urandom(32), monotonic() + TICKETS_LAST


def _stamps(pairs: Iterable[Certificate]) -> list[_Stamp]:
    return [[_stamp(files.cert), _stamp(files.key)] for files in pairs]


def _stamp(path: str) -> tuple[int, ...] | None:
    """It follows links, which is how certbot and Kubernetes replace a file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read(
    files: Certificate, in_use: snapshot.Certificate, stamp: _Stamp
) -> snapshot.Certificate | None:
    """None if the files changed meanwhile. Raises OSError if they cannot be used."""
    found = certificates.read(files)
    if _stamps([files]) != [stamp]:
        return None
    if found != in_use:
        _check(found, in_use, is_fresh=abs(time() - os.stat(files.cert).st_ctime) < CHAIN_WITHIN)
    return found


def _check(found: snapshot.Certificate, in_use: snapshot.Certificate, is_fresh: bool) -> None:
    # OpenSSL passes over a chain's last certificate if the file ends within its first line.
    if b"\n-" in found.chain.rpartition(b"-----END ")[2]:
        raise OSError("the certificate's file is cut short")
    if is_fresh and found.chain.count(_BEGINS) == 1 < in_use.chain.count(_BEGINS):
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

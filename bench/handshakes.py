"""Proof that a load's TLS handshakes are of the kind named, and on the same terms everywhere."""

from collections import Counter
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256

from bench.compiler import compiled
from bench.instance import Instance

# These are all that handshakes.cnf lets a load offer.
VERSION, GROUP, CIPHER = "TLSv1.3", "X25519", "TLS_AES_128_GCM_SHA256"


class Handshakes:
    """The record of one load process, which must be given `env`. Without TLS it does nothing."""

    def __init__(self, instance: Instance, resume: bool = True) -> None:
        self._certificate, self._resume = instance.setup.certificate, resume
        self.env: dict[str, str] = {}
        if not self._certificate:
            return
        self._file = instance.rig.directory() / "handshakes"
        self._file.touch()
        recorder = compiled(instance.rig, "handshakes", "-shared", "-fPIC", "-lssl", "-lcrypto")
        self.env = {
            "OPENSSL_CONF": str(Path(__file__).with_suffix(".cnf")),
            "LD_PRELOAD": str(recorder),
            "HANDSHAKES_FILE": str(self._file),
        }
        if not resume:
            self.env["HANDSHAKES_FULL"] = "1"

    def faults(self, least: int, most_full: int | None = None) -> list[str]:
        """What is wrong with the handshakes, once the load has exited."""
        if not self._certificate:
            return []
        certificate = x509.load_pem_x509_certificate(self._certificate.read_bytes())
        expected = f"{VERSION} {GROUP} {CIPHER} {certificate.fingerprint(SHA256()).hex()}"
        lines = [line.partition(" ") for line in self._file.read_text().splitlines()]
        kinds = Counter(kind for kind, _, _ in lines)
        others = {terms for _, _, terms in lines} - {expected}
        faults = [f"a handshake agreed on {terms}, and not on {expected}" for terms in others]
        if len(lines) < least:
            faults.append(f"there were {len(lines)} handshakes, and not {least}")
        if most_full is not None and kinds["full"] > most_full:
            faults.append(f"{kinds['full']} of {len(lines)} handshakes were not resumed")
        if not self._resume and kinds["resumed"]:
            faults.append(f"{kinds['resumed']} of {len(lines)} handshakes were resumed")
        return faults

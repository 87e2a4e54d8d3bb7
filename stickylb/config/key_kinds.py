"""The kinds of private key that the native engine can sign with. OpenSSL has more."""

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import dsa, ec, ed448, ed25519, rsa
from cryptography.x509.oid import PublicKeyAlgorithmOID

from stickylb.validity import read_first

_NATIVE = "RSA of 2048 to 8192 bits, P-256, P-384, P-521 or Ed25519"
_RSA_BITS = range(2048, 8192 + 1)
_CURVES = "secp256r1", "secp384r1", "secp521r1"


def native_refusal(chain: bytes) -> str | None:
    """Why the native engine cannot present the first certificate of a chain."""
    kind = _other_kind(chain)
    return kind and f"its key is {kind}, and the native engine takes only {_NATIVE}"


def _other_kind(chain: bytes) -> str | None:
    if (certificate := read_first(chain)) is None:
        return None  # an unreadable certificate is not refused here
    if certificate.public_key_algorithm_oid == PublicKeyAlgorithmOID.RSASSA_PSS:
        return "RSA-PSS"
    try:
        key = certificate.public_key()
    except (UnsupportedAlgorithm, ValueError):
        key = None
    match key:
        case ed25519.Ed25519PublicKey():
            return None
        case rsa.RSAPublicKey():
            return None if key.key_size in _RSA_BITS else f"RSA of {key.key_size} bits"
        case ec.EllipticCurvePublicKey():
            return None if key.curve.name in _CURVES else f"on the curve {key.curve.name}"
        case ed448.Ed448PublicKey():
            return "Ed448"
        case dsa.DSAPublicKey():
            return "DSA"
    return "of a rare kind"

"""Giving every worker the same keys for TLS session tickets, so that any can resume a session.

The ssl module has no call for this, so OpenSSL's own is used. Where that is out of reach, each
worker keeps the random keys that it has, and a client that reaches another does a full handshake.
"""

import _ssl
import ssl
import sys
from hashlib import shake_256

_SET_TICKET_KEYS = 59  # SSL_CTRL_SET_TLSEXT_TICKET_KEYS
_KEYS_SIZE = 80  # a name of 16 bytes, and 32 each for the HMAC and for AES
# In these, the SSL_CTX is the first member of an SSLContext (Modules/_ssl.c). To follow a pointer
# that was anything else would crash the worker, so a release is added only once it is checked.
_KNOWN = sys.implementation.name == "cpython" and sys.version_info[:2] <= (3, 14)


def set_keys(context: ssl.SSLContext, secret: bytes) -> bool:
    """Says whether it could."""
    if not _KNOWN:
        return False
    try:
        import ctypes  # which only a worker with a TLS listener needs

        # The module's own handle leads to the very OpenSSL that it is linked with.
        control = ctypes.PyDLL(getattr(_ssl, "__file__", None)).SSL_CTX_ctrl
    except (ImportError, OSError, AttributeError):
        return False
    control.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_long, ctypes.c_char_p
    control.restype = ctypes.c_long
    pointer = ctypes.c_void_p.from_address(id(context) + object.__basicsize__)
    keys = shake_256(secret).digest(_KEYS_SIZE)
    return bool(control(pointer, _SET_TICKET_KEYS, _KEYS_SIZE, keys) == 1)

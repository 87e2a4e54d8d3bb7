"""Giving every worker the same keys for TLS session tickets, so that any can resume a session.

The ssl module has no call for this, so OpenSSL is called directly. Where that is not possible, each
worker keeps its own random keys, and a client that reaches another worker does a full handshake.
"""

import _ssl
import ssl
import sys
from hashlib import shake_256

_SET_TICKET_KEYS = 59  # SSL_CTRL_SET_TLSEXT_TICKET_KEYS
_KEYS_SIZE = 80  # a name of 16 bytes, and 32 each for the HMAC and for AES
# In these releases of Python, the SSL_CTX pointer is the first member of an SSLContext
# (Modules/_ssl.c). Following any other pointer would crash the worker, so a release is added only
# once it has been checked.
_KNOWN = sys.implementation.name == "cpython" and sys.version_info[:2] <= (3, 14)


def set_keys(context: ssl.SSLContext, secret: bytes) -> bool:
    """Derive the context's ticket keys from `secret`. Return whether that was possible."""
    if not _KNOWN:
        return False
    try:
        import ctypes  # imported late, as only a worker with a TLS listener needs it

        # Loading the _ssl module as a library finds the same OpenSSL that it is linked with.
        control = ctypes.PyDLL(getattr(_ssl, "__file__", None)).SSL_CTX_ctrl
    except (ImportError, OSError, AttributeError):
        return False
    control.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_long, ctypes.c_char_p
    control.restype = ctypes.c_long
    pointer = ctypes.c_void_p.from_address(id(context) + object.__basicsize__)
    keys = shake_256(secret).digest(_KEYS_SIZE)
    return bool(control(pointer, _SET_TICKET_KEYS, _KEYS_SIZE, keys) == 1)

"""Reading a client's ALPN offers, which the ssl module hides (RFC 8446 4.1.2, RFC 7301)."""

SPOKE_HTTP2 = "a client spoke HTTP/2, which needs the native engine and http2 on its listener"
MOST_READ = 4096  # bytes, which is room for a hello with a post-quantum key
_HANDSHAKE, _ALPN = b"\x16", b"\x00\x10"
_SESSION_ID = 43  # the session id's offset, after two headers, a version and 32 random bytes


def needs_http2(hello: bytes) -> bool:
    """Whether a client offers HTTP/2 but not HTTP/1.1, as gRPC clients do. `hello` may be truncated
    or malformed."""
    offers = _protocols(hello)
    return b"h2" in offers and b"http/1.1" not in offers


def _protocols(hello: bytes) -> list[bytes]:
    if not hello.startswith(_HANDSHAKE):
        return []
    rest = hello[_SESSION_ID:]
    # Skip the session id, the ciphers and the compression methods. Each begins with a length of
    # this many bytes.
    for width in 1, 2, 1:
        _, rest = _split(rest, width)
    extensions, protocols = rest[2:], []
    while extensions and not extensions.startswith(_ALPN):
        _, extensions = _split(extensions[2:], 2)
    names = _split(extensions[2:], 2)[0][2:]
    while names:
        name, names = _split(names, 1)
        protocols.append(name)
    return protocols


def _split(data: bytes, width: int) -> tuple[bytes, bytes]:
    """Split off a field that begins with a length of `width` bytes. Return the field and the rest,
    or two empty strings if it is truncated."""
    end = width + int.from_bytes(data[:width])
    return (data[width:end], data[end:]) if end <= len(data) else (b"", b"")

import ssl
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from stickylb.proxy.client_hello import needs_http2


def hello(*offers):
    context, sent = ssl.create_default_context(), ssl.MemoryBIO()
    context.set_alpn_protocols(offers)
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="app.test").do_handshake()
    return sent.read()


def test_only_a_client_with_nothing_else_needs_http2():
    assert needs_http2(hello("h2"))
    assert not needs_http2(hello())
    browsers = hello("h2", "http/1.1")
    assert not any(needs_http2(browsers[:end]) for end in range(len(browsers) + 1))


@given(st.binary())
def test_any_bytes_are_taken(rest):
    assert needs_http2(b"\x16" + bytes(42) + rest) in (True, False)

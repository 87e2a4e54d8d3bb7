"""What clients and the proxies in front of us send."""

import ipaddress

from stickylb import proxy_protocol
from stickylb.control.compiler.pools import compile_cookie
from stickylb.proxy.sticky import caching
from stickylb.proxy.sticky.cookies import MANGLED, OwnCookie, token_in
from stickylb.proxy.sticky.set_cookie import SetCookies
from stickylb.proxy.sticky.withholding import SecureHosts
from stickylb.routing.clients import Networks, format_ip, forwarded_client, parse_ip, parse_network
from stickylb.settings import Cookie

V2 = b"\r\n\r\n\x00\r\nQUIT\n"
PROXY_HEADERS = [
    b"PROXY TCP4 203.0.113.7 192.0.2.1 1 80\r\nGET",
    b"PROXY TCP6 2001:db8::1 ::ffff:192.0.2.1 65535 80\r\n",
    b"PROXY UNKNOWN\r\n",
    V2 + b"\x21\x11\x00\x0c" + bytes(range(12)),
    V2 + b"\x21\x21\x00\x28" + bytes(range(40)),
    V2 + b"\x20\x00\x00\x00",
]
FORWARDED = [
    b"203.0.113.7, 10.0.0.1",
    b'unknown,"[2001:db8::1%eth0]:443" ,\t::ffff:10.0.0.2',
    b"fe80::1%1, 10.0.0.1:80,,",
]
COOKIES = [b"a=b; id=0123456789abcdef", b'id="0123456789abcdef" , id=x\nxid=0123456789abcdef']
RESPONSE_HEADERS = [
    b'Set-Cookie: id="a"; Path=/; Expires=Thu, 01-Jan-1970 00:00:01 GMT\nset-cookie: id=;Max-Age=0',
    b'Cache-Control: public, s-maxage=5, no-cache="a, b"\nCDN-Cache-Control: max-age=9',
]
TRUSTED, PROXY = Networks(map(parse_network, ["10.0.0.0/8", "fd00::/8"])), bytes([10, 0, 0, 9])
RULES = OwnCookie(compile_cookie("default", Cookie("id")), SecureHosts(), print)


def proxy_header(data):
    try:
        length = proxy_protocol.length(data)
        if length is None or length > len(data):
            return
        ends = proxy_protocol.parse(data[:length])
    except ValueError:
        return
    assert all(proxy_protocol.length(data[:cut]) in (None, length) for cut in range(length)[:120])
    if ends is not None:
        source = ends.source[0]
        address = ipaddress.ip_address(source)
        assert parse_ip(source) == (getattr(address, "ipv4_mapped", None) or address).packed


def forwarded(data):
    text = data.decode("latin-1")
    client = forwarded_client(text, PROXY, TRUSTED)
    assert parse_ip(format_ip(client)) == client
    # Nothing that a client writes counts, once a proxy has added the client's own address.
    behind = forwarded_client(f"{text}, 203.0.113.7, 10.0.0.1", PROXY, TRUSTED)
    assert format_ip(behind) == "203.0.113.7"


def cookies(data):
    text = data.decode(errors="surrogateescape")
    for token in map(token_in, RULES.values(text.split("\n"))[1]):
        assert token == MANGLED or f"{token:016x}" in text
    assert token_in(RULES.values([f"{text}; stickylb_default_2={7:016x}"])[1][-1]) == 7


def response_headers(data):
    head = b"\r\n".join([b"HTTP/1.1 200 OK", *data.replace(b"\r", b"").split(b"\n")])
    assert all(cookie.value or cookie.deletes for cookie in SetCookies("id").of(head))
    assert not caching.is_worth_sharing(caching.private(head))

"""A request's head, as a backend gets it.

The target and the end-to-end headers cross as they came. Hop-by-hop headers stop here (RFC 9110
7.6.1). Who the client is, only a trusted proxy may say.
"""

import re
from collections.abc import Mapping

from aiohttp.http import RawRequestMessage

from stickylb.proxy.refusal import Refusal
from stickylb.routing.clients import Networks, format_ip, forwarded_client, parse_ip

Header = tuple[bytes, bytes]

HOP_BY_HOP = (
    b"connection",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"transfer-encoding",
    b"upgrade",
)
# What frameworks take for a proxy's word on the client and the URL that it asked for.
_CLAIMS = (
    b"forwarded",
    b"x-forwarded-for",
    b"x-forwarded-host",
    b"x-forwarded-port",
    b"x-forwarded-proto",
    b"x-forwarded-protocol",
    b"x-forwarded-scheme",
    b"x-forwarded-ssl",
    b"x-real-ip",
)
# CGI and WSGI read an underscore as a dash, so these would pass for the real thing.
_NO_UNDERSCORES = (*_CLAIMS, b"content-length", b"transfer-encoding")
_NEVER_OPTIONS = {b"host", b"content-length", b"close", b"keep-alive"}
_ABSOLUTE_FORM = re.compile(r"[^/]*//(?:[^/?#]*@)?([^/?#]*)(.*)", re.DOTALL)
_HOST = re.compile(rb"[\w.~%!$&'()*+,;=:\[\]-]*")  # the characters of RFC 3986 3.2.2
_MOST_PLAIN_NAMES = 1024
_LONGEST_PLAIN_NAME = 64
_join_header = b": ".join


def fixed_lines(headers: Mapping[str, str | None]) -> bytes:
    """The headers that are set, each after a CRLF."""
    return "".join(f"\r\n{n}: {v}" for n, v in headers.items() if v is not None).encode()


def authority_and_target(request: RawRequestMessage) -> tuple[str, str]:
    """An absolute-form target overrules the Host header (RFC 9112 3.2.2)."""
    if request.path[0] not in "/*" and (match := _ABSOLUTE_FORM.match(request.path)):
        return match[1], match[2] if match[2].startswith("/") else "/" + match[2]
    return request.headers.get("Host", ""), request.path


class Sender:
    """The other end of a client connection, which may be a proxy for many clients."""

    __slots__ = ("address", "forwarded", "host", "https", "local", "text")

    def __init__(self, ip: str, https: bool, local: str) -> None:
        self.address = parse_ip(ip) or bytes(4)
        self.text = format_ip(self.address).encode()
        self.https = https
        self.local = local  # our own HOST:PORT, for an HTTP/1.0 request that names none
        self.host: bytes | None = None  # of its latest request
        self.forwarded: tuple[Header, ...] = ()  # what we say of such a request

    def ask_for(self, host: bytes) -> None:
        if not _HOST.fullmatch(host):
            raise Refusal(400, "the request's Host is not a host")  # RFC 9112 3.2
        self.host = host
        self.forwarded = (
            (b"X-Forwarded-For", self.text),
            (b"X-Forwarded-Proto", b"https" if self.https else b"http"),
            (b"X-Forwarded-Host", host),
        )


class RequestRules:
    def __init__(self, trusted: Networks, fixed: Mapping[str, str | None]) -> None:
        self.trusted = trusted
        self._fixed_names = {name.lower().encode() for name in fixed}
        self._fixed = [(n.encode(), v.encode()) for n, v in fixed.items() if v is not None]
        # Request trailers are dropped, so their announcement is too.
        self._dropped = {*HOP_BY_HOP, b"trailer"}
        self._guarded = {*_NO_UNDERSCORES, *self._fixed_names}
        self._plain: set[bytes] = set()  # names, as they are spelled, that no rule concerns

    def forward(
        self, request: RawRequestMessage, sender: Sender, trusted: bool, upgrade: bool
    ) -> tuple[bytes, bytes, bool]:
        """The head to send, the client's address, and whether the client used HTTPS."""
        plain, host = self._plain, None
        headers: list[Header] = []
        claims: list[Header] = []
        options = b""
        for header in request.raw_headers:
            if header[0] in plain:
                headers.append(header)
                continue
            name = header[0].lower()
            if name == b"host":
                host = header[1]
                headers.append(header)
            elif name == b"connection":
                options += b"," + header[1]
            elif name in _CLAIMS:
                claims.append(header)
            elif name == b"transfer-encoding":
                _check_coding(request, header[1])
            elif name not in self._dropped and not self._is_disguised(name):
                headers.append(header)
                if len(plain) < _MOST_PLAIN_NAMES and len(name) <= _LONGEST_PLAIN_NAME:
                    plain.add(header[0])
        if options and options != b",keep-alive" and options != b",close":
            named = {option.strip() for option in options.lower().split(b",")} - _NEVER_OPTIONS
            headers = [header for header in headers if header[0].lower() not in named]

        if host is None or request.path[0] != "/":
            host = _repair_host(request, sender, headers)
        if host != sender.host:
            sender.ask_for(host)
        address, https = sender.address, sender.https
        if claims and trusted:
            address, https = self._believe(claims, sender, host, headers)
        else:
            headers += sender.forwarded
        if self._fixed_names:
            headers = [h for h in headers if h[0].lower() not in self._fixed_names] + self._fixed
        if upgrade:
            headers += (b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")
        elif request.chunked:
            headers.append((b"Transfer-Encoding", b"chunked"))
        line = f"{request.method} {request.path} HTTP/1.1".encode("utf-8", "surrogateescape")
        return b"\r\n".join((line, *map(_join_header, headers), b"\r\n")), address, https

    def _is_disguised(self, name: bytes) -> bool:
        return b"_" in name and name.replace(b"_", b"-") in self._guarded

    def _believe(
        self, claims: list[Header], sender: Sender, host: bytes, headers: list[Header]
    ) -> tuple[bytes, bool]:
        """Pass on a trusted proxy's claims, and add our own where it made none."""
        chain, proto, has_host = [], None, False
        for header in claims:
            name = header[0].lower()
            if name == b"x-forwarded-for":
                chain += [header[1]] if header[1] else []
                continue
            headers.append(header)
            if name == b"x-forwarded-proto":
                proto = proto or header[1]
            elif name == b"x-forwarded-host":
                has_host = True
        client = forwarded_client(b",".join(chain).decode("latin-1"), sender.address, self.trusted)
        headers.append((b"X-Forwarded-For", b", ".join((*chain, sender.text))))
        if proto is None:
            proto = b"https" if sender.https else b"http"
            headers.append((b"X-Forwarded-Proto", proto))
        if not has_host:
            headers.append((b"X-Forwarded-Host", host))
        return client, proto.lower().startswith((b"https", b"wss"))


def _check_coding(request: RawRequestMessage, coding: bytes) -> None:
    if request.version != (1, 1) or not request.chunked:
        raise Refusal(400, "the request's framing is ambiguous")  # RFC 9112 6.1
    if coding.lower() != b"chunked":
        raise Refusal(501, "chunked is the only transfer coding that is supported")


def _repair_host(request: RawRequestMessage, sender: Sender, headers: list[Header]) -> bytes:
    """Give the request the one Host that HTTP/1.1 requires."""
    authority = authority_and_target(request)[0] or sender.local
    host = authority.encode("utf-8", "surrogateescape")
    if request.headers.get("Host") != authority:
        headers[:] = [(b"Host", host), *(each for each in headers if each[0].lower() != b"host")]
    return host

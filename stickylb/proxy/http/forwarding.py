"""A request's head, as a backend gets it.

The target and the end-to-end headers are passed on as they came. Hop-by-hop headers stop here
(RFC 9110 7.6.1). Only a trusted proxy may say who the client is.
"""

import re
from collections.abc import Container, Iterable, Sequence

from msgspec import Struct

from stickylb import logs
from stickylb.http1 import syntax
from stickylb.http1.request import Request
from stickylb.http1.syntax import CHUNKED, HOP_BY_HOP, Field
from stickylb.ipc.snapshot import Claims, HeaderEdits
from stickylb.proxy.refusal import Refusal
from stickylb.routing.clients import (
    Networks,
    format_ip,
    forwarded_client,
    forwarded_nodes,
    parse_ip,
)

# A request's trailers are dropped, so the Trailer header that announces them is dropped too.
_DROPPED = HOP_BY_HOP | {b"trailer"}
_OURS = _FOR, _PROTO, _HOST = b"x-forwarded-for", b"x-forwarded-proto", b"x-forwarded-host"
_BODY_FRAMING = b"content-length", b"transfer-encoding"
_NEVER_OPTIONS = {b"host", b"content-length", b"close", *HOP_BY_HOP}
# With one of these characters, a URL that a backend builds from the Host would name another host or
# path.
_NOT_IN_HOST = re.compile(r"[\x00-\x20\x7f/?#@\\]").search
# NTLM, Negotiate and Kerberos authenticate a whole connection, and not one request (RFC 4559 6).
_LOGS_CONNECTION_IN = re.compile(rb"(?i)ntlm|negotiate|kerberos").match
_DASHED = re.sub(rb"[^a-z0-9]", b"-", bytes(range(256)))  # a table for `translate`
_LEFT_OUT = b"%.0b"  # a format that consumes a value and writes nothing
_MOST_PLANS = 256
_LARGEST_PLAN = 2048  # bytes of names
_USUAL_CLIENT_HEADERS = {b"x-real-ip": "X-Real-IP", _FOR: "X-Forwarded-For"}
_OTHER_HEADER = (
    "a trusted proxy does not send client_ip_header, so its clients count as one; "
    "it does send {0}, so set `client_ip_header: {0}`"
)
_complaints = logs.Throttle(3600)


class Sender:
    """The other end of a client connection, which may be a proxy for many clients."""

    __slots__ = (
        "address", "host", "host_bytes", "https", "local", "port", "scheme", "text", "trusted",
    )  # fmt: skip

    def __init__(self, ip: str, https: bool, local: str, port: int, trusted: Networks) -> None:
        self.port = port  # the port that the client connected to
        self.address = parse_ip(ip) or bytes(4)
        self.text = format_ip(self.address).encode()
        self.https, self.scheme = https, b"https" if https else b"http"
        self.trusted = self.address in trusted
        self.local = local  # our own HOST:PORT, for an HTTP/1.0 request that names none
        self.host: str | None = None  # the Host of its latest request
        self.host_bytes = b""

    def ask_for(self, host: str) -> None:
        if _NOT_IN_HOST(host):
            raise Refusal(400, "the request's Host is not a host")  # RFC 9112 3.2
        self.host, self.host_bytes = host, host.encode("utf-8", "surrogateescape")


class Forwarded(Struct, gc=False):
    head: bytes  # the head for the backend
    address: bytes  # the client's
    https: bool  # whether the client used HTTPS
    logs_connection_in: bool


class _Plan(Struct, gc=False):
    """How to forward a request that has a given sequence of header names. Plans are cached, because
    each kind of client sends the same few sequences."""

    # A format for the head. Its arguments are the request line, each header's value, our three
    # X-Forwarded- values, and our own framing headers.
    template: bytes
    # The positions of these headers among the request's:
    options: list[int]  # Connection
    credentials: list[int]  # Authorization
    chain: list[int]  # a trusted X-Forwarded-For
    clients: list[int]  # a trusted client_ip_header, unless that is X-Forwarded-For
    schemes: list[int]  # a trusted X-Forwarded-Proto


class Forwarder:
    def __init__(self, claims: Claims, edits: HeaderEdits, trusted: Networks) -> None:
        self._claims, self._edits, self._trusted = claims, edits, trusted
        self._chain_names_client = claims.client == _FOR
        self._removed = set(map(_plain, self._edits.remove))
        # The cached plans: first for untrusted senders, then for trusted ones.
        self._plans: tuple[dict[tuple[bytes, ...], _Plan], ...] = {}, {}

    def forward(self, request: Request, fields: Sequence[Field], sender: Sender) -> Forwarded:
        host = request.host
        if not host and request.header("Host") is None:
            fields = [(b"Host", (host := sender.local).encode()), *fields]
        if host != sender.host:
            sender.ask_for(host)
        names, values = zip(*fields)  # noqa: B905  # a keyword makes zip much the slower
        plan = self._plans[sender.trusted].get(names) or self._remember(names, sender.trusted)
        for at in plan.options:
            if values[at] != b"keep-alive" and values[at] != b"close":
                options = b",".join([values[each] for each in plan.options]).lower()
                if named := set(syntax.members(options)) - _NEVER_OPTIONS:
                    plan = self._plan(names, sender.trusted, named)
                break

        address, https, chain, logs_in = sender.address, sender.https, sender.text, False
        if plan.chain and (theirs := b", ".join(filter(None, map(values.__getitem__, plan.chain)))):
            if self._chain_names_client:
                address = forwarded_client(theirs.decode("latin-1"), address, self._trusted)
            chain = b"%b, %b" % (theirs, chain)
        if plan.clients:
            address = self._named_client(map(values.__getitem__, plan.clients), address)
            if chain == sender.text and address != sender.address:
                chain = b"%b, %b" % (format_ip(address).encode(), chain)
        if plan.schemes:
            scheme = next(filter(None, map(values.__getitem__, plan.schemes)), b"")
            https = scheme.lower().startswith((b"https", b"wss"))
        if plan.credentials:
            logs_in = any(_LOGS_CONNECTION_IN(values[at]) for at in plan.credentials)
        framing = b"\r\nTransfer-Encoding: chunked" if request.length == CHUNKED else b""
        if request.upgrade:
            framing += b"\r\nConnection: Upgrade\r\nUpgrade: " + request.upgrade
        line = f"{request.method} {request.target}".encode("utf-8", "surrogateescape")
        head = plan.template % (line, *values, chain, sender.scheme, sender.host_bytes, framing)
        return Forwarded(head, address, https, logs_in)

    def _named_client(self, values: Iterable[bytes], proxy: bytes) -> bytes:
        entries = b",".join(values).decode("latin-1")
        if self._claims.client == b"forwarded":
            entries = forwarded_nodes(entries)
        return forwarded_client(entries, proxy, self._trusted)

    def _remember(self, names: tuple[bytes, ...], trusted: bool) -> _Plan:
        plan, plans = self._plan(names, trusted, ()), self._plans[trusted]
        if len(plan.template) + sum(map(len, names)) <= _LARGEST_PLAN:
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            plans[names] = plan
        return plan

    def _plan(self, names: Sequence[bytes], trusted: bool, options: Container[bytes]) -> _Plan:
        """`options` are the further headers that the request's Connection names."""
        lowered, removed = [name.lower() for name in names], self._edits.remove
        believed = {_PROTO, _HOST}.intersection(lowered) if trusted else set()
        parts = [b"%b HTTP/1.1"]
        for name, lower in zip(names, lowered, strict=True):
            if lower in _OURS:
                crosses = lower in believed
            else:
                crosses = lower not in options and self._crosses(lower, trusted)
            parts.append(_line(name) + b"%b" if crosses and lower not in removed else _LEFT_OUT)
        for name in _OURS:
            is_due = name not in believed and name not in removed
            parts.append(_line(name.title()) + b"%b" if is_due else _LEFT_OUT)
        parts += [_line(name) + value.replace(b"%", b"%%") for name, value in self._edits.add]

        def where(wanted: bytes) -> list[int]:
            return [at for at, name in enumerate(lowered) if name == wanted]

        chain, schemes = (where(_FOR), where(_PROTO)) if trusted else ([], [])
        clients = where(self._claims.client) if trusted and not self._chain_names_client else []
        if trusted and self._claims.client not in lowered:
            for name in _USUAL_CLIENT_HEADERS.keys() & lowered:
                _complaints.log("warning", _OTHER_HEADER.format(_USUAL_CLIENT_HEADERS[name]))
        template = b"".join([*parts, b"%b\r\n\r\n"])
        credentials = where(b"authorization")
        return _Plan(template, where(b"connection"), credentials, chain, clients, schemes)

    def _crosses(self, name: bytes, trusted: bool) -> bool:
        claims, plain = self._claims, _plain(name)
        if name in _DROPPED or plain in self._removed:
            return False
        if name == claims.exempt:
            return True
        if name == claims.client:
            return trusted
        if plain in claims.names or plain.startswith(claims.prefixes):
            return trusted and plain == name
        return plain not in claims.forbidden and (plain == name or plain not in _BODY_FRAMING)


def _plain(name: bytes) -> bytes:
    """Replace a name's punctuation with dashes. CGI, WSGI and PHP treat all punctuation alike, so
    one spelling of a header could pass for another."""
    return name.translate(_DASHED)


def _line(name: bytes) -> bytes:
    """A header's line in a template, up to its value."""
    return b"\r\n%b: " % name.replace(b"%", b"%%")

"""A request's head, as a backend gets it.

The target and the end-to-end headers cross as they came. Hop-by-hop headers stop here (RFC 9110
7.6.1). Who the client is, only a trusted proxy may say.
"""

import re
from collections.abc import Sequence

from msgspec import Struct

from stickylb.http1 import syntax
from stickylb.http1.request import Request
from stickylb.http1.syntax import (
    CHUNKED,
    HOP_BY_HOP,
    LONGEST_NAME_REMEMBERED,
    MOST_NAMES_REMEMBERED,
    Field,
)
from stickylb.ipc.snapshot import Policy
from stickylb.proxy.refusal import Refusal
from stickylb.routing.clients import Networks, format_ip, forwarded_client, parse_ip

# What a header's name calls for.
_PASS, _DROP, _OPTIONS, _CREDENTIALS, _CLAIM, _FOR, _PROTO, _HOST = range(1, 9)
_ACTIONS = {
    **dict.fromkeys(HOP_BY_HOP, _DROP),
    b"trailer": _DROP,  # a request's trailers are dropped, so their announcement is too
    b"connection": _OPTIONS,
    b"authorization": _CREDENTIALS,
    b"x-forwarded-for": _FOR,
    b"x-forwarded-proto": _PROTO,
    b"x-forwarded-host": _HOST,
}
_NEVER_OPTIONS = {b"host", b"content-length", b"close", b"keep-alive"}
# With one of these, a URL that a backend builds from the Host would name another host or path.
_NOT_IN_HOST = re.compile(r"[\x00-\x20\x7f/?#@\\]").search
# These schemes log a connection in, and not a request (RFC 4559 6).
_LOGS_CONNECTION_IN = re.compile(rb"(?i)ntlm|negotiate|kerberos").match
_NOT_ALPHANUMERIC = re.compile(rb"[^a-z0-9]")
_join_field = b": ".join


class Sender:
    """The other end of a client connection, which may be a proxy for many clients."""

    __slots__ = ("address", "fields", "host", "https", "local", "text", "trusted")

    def __init__(self, ip: str, https: bool, local: str, trusted: Networks) -> None:
        self.address = parse_ip(ip) or bytes(4)
        self.text = format_ip(self.address).encode()
        self.https, self.trusted = https, self.address in trusted
        self.local = local  # our own HOST:PORT, for an HTTP/1.0 request that names none
        self.host: str | None = None  # of its latest request
        self.fields: tuple[Field, ...] = ()  # what we say of such a request

    def ask_for(self, host: str) -> None:
        if _NOT_IN_HOST(host):
            raise Refusal(400, "the request's Host is not a host")  # RFC 9112 3.2
        self.host = host
        self.fields = (
            (b"X-Forwarded-For", self.text),
            (b"X-Forwarded-Proto", b"https" if self.https else b"http"),
            (b"X-Forwarded-Host", host.encode("utf-8", "surrogateescape")),
        )


class Forwarded(Struct, gc=False):
    head: bytes  # for the backend
    address: bytes  # the client's
    https: bool  # whether the client used it
    logs_connection_in: bool


class Forwarder:
    def __init__(self, policy: Policy, trusted: Networks) -> None:
        self._claims, self._edits, self._trusted = policy.claims, policy.request_headers, trusted
        self._actions: dict[bytes, int] = {}  # by names as they are spelled

    def forward(self, request: Request, fields: Sequence[Field], sender: Sender) -> Forwarded:
        actions, host, logs_in = self._actions, request.host, False
        kept: list[Field] = []
        claims: list[Field] = []
        chain, proto, has_host, options = b"", None, False, b""
        for field in fields:
            action = actions.get(field[0]) or self._action(field[0])
            if action == _PASS:
                kept.append(field)
            elif action == _OPTIONS:
                options += b"," + field[1]
            elif action == _CREDENTIALS:
                logs_in |= bool(_LOGS_CONNECTION_IN(field[1]))
                kept.append(field)
            elif action == _DROP or not sender.trusted:
                continue
            elif action == _FOR:
                chain += field[1] and field[1] + b", "
            else:
                claims.append(field)
                proto = proto or field[1] if action == _PROTO else proto
                has_host |= action == _HOST
        if options and options != b",keep-alive" and options != b",close":
            named = set(syntax.members(options.lower())) - _NEVER_OPTIONS
            kept = [field for field in kept if field[0].lower() not in named]
        if not host and request.header("Host") is None:
            kept.insert(0, (b"Host", (host := sender.local).encode()))
        if host != sender.host:
            sender.ask_for(host)

        address, https = sender.address, sender.https
        if chain or claims:  # we add our own where the proxy made none
            kept += claims
            kept.append((b"X-Forwarded-For", chain + sender.text))
            address = forwarded_client(chain[:-2].decode("latin-1"), address, self._trusted)
            if proto is None:
                kept.append(sender.fields[1])
            else:
                https = proto.lower().startswith((b"https", b"wss"))
            if not has_host:
                kept.append(sender.fields[2])
        else:
            kept += sender.fields
        if removed := self._edits.remove:
            kept = [field for field in kept if field[0].lower() not in removed]
            kept += self._edits.add
        if request.upgrade:
            kept += (b"Connection", b"Upgrade"), (b"Upgrade", request.upgrade)
        if request.length == CHUNKED:
            kept.append((b"Transfer-Encoding", b"chunked"))
        line = f"{request.method} {request.target} HTTP/1.1".encode("utf-8", "surrogateescape")
        head = b"\r\n".join((line, *map(_join_field, kept), b"\r\n"))
        return Forwarded(head, address, https, logs_in)

    def _action(self, name: bytes) -> int:
        action = _ACTIONS.get(name.lower()) or self._judge(name.lower())
        if len(self._actions) < MOST_NAMES_REMEMBERED and len(name) <= LONGEST_NAME_REMEMBERED:
            self._actions[name] = action
        return action

    def _judge(self, name: bytes) -> int:
        claims = self._claims
        if name == claims.exempt:
            return _PASS
        # CGI, WSGI and PHP read other punctuation as a dash, so it would pass for the real thing.
        plain = _NOT_ALPHANUMERIC.sub(b"-", name)
        if plain in claims.forbidden:
            return _DROP
        if plain in claims.names or plain.startswith(claims.prefixes):
            return _CLAIM if plain == name else _DROP
        guarded = (b"content-length", b"transfer-encoding", *self._edits.remove)
        return _DROP if plain != name and plain in guarded else _PASS

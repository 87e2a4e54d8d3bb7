"""The edits to heads that differ for each request: computed headers, and a stripped prefix.

A route that has neither, and gives no request id, makes no `Rewrite` for the requests that it
forwards.
"""

import re
from random import getrandbits

from stickylb.http1.request import Request
from stickylb.http1.syntax import Field
from stickylb.ipc.snapshot import Policy, Source
from stickylb.proxy.http import locations
from stickylb.proxy.http.forwarding import Sender
from stickylb.routing.clients import format_ip

# A trusted proxy may have passed these values on from its client, so each is used only if it is
# well formed.
_is_request_id = re.compile(r"[!-~]{1,200}").fullmatch
_is_prefix = re.compile(r"(?:/(?:(?![/\\?#,])[!-~])+)*").fullmatch
_is_host = re.compile(r"[\w.:\[\]-]{1,260}", re.ASCII).fullmatch
_is_port = re.compile(r"[0-9]{1,5}").fullmatch
_LOCATION = re.compile(rb"(\r\n(?i:location):[ \t]*)([^\r]*)")
_HOST = re.compile(rb"\r\n(?i:host):[ \t]*([^\r]*)")


def whole_prefix(prefix: str, request: Request | None, sender: Sender) -> str:
    """The whole prefix that the client used: any that a trusted proxy in front has stripped, and
    then the route's."""
    outer = _claimed("X-Forwarded-Prefix", request, sender).removesuffix("/")
    return outer + prefix if _is_prefix(outer) else prefix


def _claimed(name: str, request: Request | None, sender: Sender) -> str:
    """The first value of a header, if the sender is trusted."""
    value = request.header(name) if request and sender.trusted else None
    return value.partition(",")[0].rstrip(" \t") if value else ""


class Rewrite:
    __slots__ = ("_address", "_https", "_policy", "_prefix", "_request", "_sender", "request_id")

    def __init__(
        self,
        policy: Policy,
        prefix: str,
        request: Request | None,
        sender: Sender,
        address: bytes,
        https: bool,
    ) -> None:
        """`request` is None if the request was refused before it could be forwarded, as when it is
        malformed."""
        self._policy, self._prefix, self._request, self._sender = policy, prefix, request, sender
        self._address, self._https = address, https
        self.request_id = ""
        if policy.request_id:
            theirs = (request.header("X-Request-Id") if request and sender.trusted else "") or ""
            self.request_id = theirs if _is_request_id(theirs) else f"{getrandbits(128):032x}"

    def request_head(self, head: bytes, backend: str) -> bytes:
        """`head` ends with its blank line."""
        if self._prefix:
            method, _, target = head.partition(b" ")
            rest = target[len(self._prefix) :]
            head = b"%b %b" % (method, rest if rest.startswith(b"/") else b"/" + rest)
        computed = self._policy.request_headers.computed
        lines = [b"%b: %b\r\n" % (name, self._value(of, backend)) for name, of in computed]
        return b"".join((head[:-2], *lines, b"\r\n"))

    def response_head(self, head: bytes, sent: bytes, backend: str) -> bytes:
        """`sent` is the head of the request, as it was given to `request_head`."""
        if self._prefix:
            head = _LOCATION.sub(lambda line: line[1] + self._located(line[2], sent, backend), head)
        return b"\r\n".join((head, *map(b": ".join, self.response_fields(backend))))

    def response_fields(self, backend: str) -> list[Field]:
        """The computed response headers. One with no value is left out, as the backend's name is if
        no backend was chosen."""
        computed = self._policy.response_headers.computed
        return [(name, value) for name, of in computed if (value := self._value(of, backend))]

    def _located(self, location: bytes, sent: bytes, backend: str) -> bytes:
        assert self._request is not None
        host = _HOST.search(self.request_head(sent, backend))
        return locations.restored(
            location.decode("latin-1").rstrip(" \t"),
            whole_prefix(self._prefix, self._request, self._sender),
            public=self._host(),
            internal=host[1].decode("latin-1") if host else "",
            https=self._https,
            is_at_prefix=self._request.path == self._prefix,
        ).encode("latin-1")

    def _value(self, source: Source, backend: str) -> bytes:
        match source:
            case "request_id":
                text = self.request_id
            case "client":
                text = format_ip(self._address)
            case "scheme":
                text = self._scheme()
            case "host":
                text = self._host()
            case "port":
                port = _claimed("X-Forwarded-Port", self._request, self._sender)
                text = port if _is_port(port) else str(self._sender.port)
            case "backend":
                text = backend
            case "prefix":
                text = whole_prefix(self._prefix, self._request, self._sender)
            case "forwarded":
                text = self._forwarded()
        return text.encode("utf-8", "surrogateescape")

    def _scheme(self) -> str:
        return "https" if self._https else "http"

    def _host(self) -> str:
        theirs = _claimed("X-Forwarded-Host", self._request, self._sender)
        own = self._sender.host if self._request else None
        return theirs if _is_host(theirs) else own or ""

    def _forwarded(self) -> str:
        """A Forwarded header with one element, for the client (RFC 7239 4). A value that may have a
        colon is quoted."""
        ip, host = format_ip(self._address), self._host()
        node = f'"[{ip}]"' if ":" in ip else ip
        named = f';host="{host}"' if _is_host(host) else ""
        return f"for={node}{named};proto={self._scheme()}"

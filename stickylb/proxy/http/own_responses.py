"""The responses that we make ourselves. Each ends its connection."""

import re
from email.utils import formatdate
from http import HTTPStatus

from stickylb.http1.request import AUTHORITY, Request
from stickylb.ipc.snapshot import HeaderEdits
from stickylb.proxy.refusal import Overload, Refusal

_ACME_CHALLENGE = re.compile(r"/\.well-known/acme-challenge/(?![^?]*(\.\.|%|\\))")


def render(refusal: Refusal, edits: HeaderEdits, with_body: bool) -> bytes:
    body = f"{refusal.reason}\n".encode()
    headers = [
        (b"Date", formatdate(usegmt=True).encode()),
        (b"Content-Type", b"text/plain; charset=utf-8"),
        (b"Content-Length", b"%d" % len(body)),
        (b"Connection", b"close"),
    ]
    if isinstance(refusal, Overload):
        headers.append((b"Retry-After", b"%d" % refusal.retry_after))
    if refusal.location:
        headers.append((b"Location", refusal.location.encode("utf-8", "surrogateescape")))
    headers = [each for each in headers if each[0].lower() not in edits.remove] + list(edits.add)
    first = f"HTTP/1.1 {refusal.status} {HTTPStatus(refusal.status).phrase}".encode()
    return b"\r\n".join((first, *map(b": ".join, headers), b"", body * with_body))


def require_https(request: Request, https_port: int | None) -> None:
    """Raises the redirect, unless the request is a certificate authority's challenge."""
    if _ACME_CHALLENGE.match(request.target):
        return
    match = AUTHORITY.fullmatch(request.host)
    if match is None or not request.target.startswith("/"):
        raise Refusal(400, "this server needs HTTPS, and the request names no valid host")
    # A client that came to the default port is sent to the default port, which may well be
    # mapped to a different one of ours.
    port = f":{https_port}" if https_port and match[2] not in (None, "", "80") else ""
    raise Refusal(308, "this server needs HTTPS", f"https://{match[1]}{port}{request.target}")

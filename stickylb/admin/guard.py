"""Who may use /api.

With a token, whoever has it may. Without one, only callers on loopback may, and their Host must be
a loopback name or an IP address. That is because a web page whose own name is rebound to 127.0.0.1
also calls from loopback. Either way, a browser must say that the page is our own.
"""

import hmac
import re
from urllib.parse import urlsplit

from aiohttp import web

from stickylb.address import is_ip, is_loopback

_HOST = re.compile(r"\[(.*)\](?::\d*)?|([^:]*)(?::\d*)?")


class Problem(Exception):
    """An error reply."""

    def __init__(self, status: int, message: str, **details: object) -> None:
        super().__init__(message)
        self.status, self.details = status, details


def check(request: web.Request, caller: str, token: str | None) -> None:
    headers = request.headers
    origin = headers.get("Origin")
    site = headers.get("Sec-Fetch-Site")
    # Sec-Fetch-Site is preferred to Origin, as it stays right behind a proxy that rewrites Host.
    # Browsers send it only to HTTPS and to localhost.
    if site not in ("same-origin", "none") and (site or not _is_ours(origin, request.host)):
        raise Problem(403, "requests from other web pages are refused")
    if token is not None:
        scheme, _, given = headers.get("Authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())
        if scheme.lower() != "bearer" or not matches:
            raise Problem(401, "this needs the admin token" if not given else "the token is wrong")
        return
    if not is_loopback(caller) or "X-Forwarded-For" in headers or "Forwarded" in headers:
        raise Problem(403, "without `admin.token`, the API answers loopback callers only")
    match = _HOST.fullmatch(headers.get("Host", "localhost").lower())
    host = (match[1] or match[2] or "") if match else ""
    if not (is_ip(host) or is_loopback(host)):
        raise Problem(403, "without `admin.token`, the API answers to localhost or an IP only")


def _is_ours(origin: str | None, host: str) -> bool:
    try:
        return origin is None or urlsplit(origin).netloc.lower() == host.lower()
    except ValueError:
        return False

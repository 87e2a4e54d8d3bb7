"""Whether a client that has our cookie would have left it out of a request.

Such a request looks like a new client's. Answering it with a new cookie would move the client to
another backend for good, so it gets none.
"""

import re
from collections.abc import Collection

from stickylb.http1.request import Request
from stickylb.routing.clients import parse_ip

_SAFE = frozenset({"GET", "HEAD", "OPTIONS", "TRACE"})
_MOST_HOSTS = 1024
_LONGEST_HOST = 253
_AUTHORITY = re.compile(r"(?:[A-Za-z][A-Za-z0-9+.-]*:)?//([^/?#]*)")  # RFC 3986 3


def host_of(request: Request) -> str:
    return _host(f"//{request.host}")


def _host(url: str) -> str:
    """A URL's host in lower case, with no brackets, port or final dot. Empty if it is not a URL."""
    address = match[1].rpartition("@")[2] if (match := _AUTHORITY.match(url)) else ""
    if "[" in address:
        host, closed, _ = address.partition("[")[2].partition("]")
        return host.removesuffix(".").lower() if closed else ""
    return address.partition(":")[0].removesuffix(".").lower()


def comes_from_a_page(request: Request) -> bool:
    """Whether a page made the request, rather than a typed address, a bookmark or a program."""
    said = request.header("Sec-Fetch-Site")
    if said is not None and said.lower() != "none":
        return True
    return _has(request, "Referer") or _has(request, "Origin")


def _has(request: Request, name: str) -> bool:
    return request.header(name) is not None


def by_same_site(same_site: str, request: Request) -> bool:
    if same_site == "none":
        return False
    if same_site == "strict":
        # A link from an HTTPS page to a plain HTTP one sends no header that says where it came
        # from. The only sign is a browser that opens a page with the site's other cookies, but
        # without ours.
        untold = not _has(request, "Sec-Fetch-Site") and not comes_from_a_page(request)
        returning = _has(request, "Cookie") and _has(request, "Upgrade-Insecure-Requests")
        return (untold and returning) or _is_cross_site(request)
    # Lax lets a cookie go with a page that a link opens.
    destination = request.header("Sec-Fetch-Dest")
    if destination is None:
        destination = "" if _has(request, "Origin") else "document"
    opens_page = request.method in _SAFE and destination.lower() == "document"
    return not opens_page and _is_cross_site(request)


def _is_cross_site(request: Request) -> bool:
    """Browsers send Sec-Fetch-Site only over HTTPS and to localhost. Elsewhere we judge by Origin
    or Referer."""
    if (said := request.header("Sec-Fetch-Site")) is not None:
        return said.lower() == "cross-site"
    origin = request.header("Origin") or request.header("Referer")
    if not origin:
        return False
    # A proxy in front may have replaced the Host that the client asked for.
    forwarded = (request.header("X-Forwarded-Host") or "").partition(",")[0]
    hosts = host_of(request), _host(f"//{forwarded}")
    return _site(_host(origin)) not in map(_site, filter(None, hosts))


def _site(host: str) -> str:
    """The host's last two labels. This mistakes two sites under co.uk for one, but never one site
    for two."""
    return host if parse_ip(host) else ".".join(host.split(".")[-2:])


class SecureHosts:
    """The hosts whose clients may have a Secure cookie of ours, which they do not send over plain
    HTTP."""

    def __init__(self) -> None:
        self.certified: Collection[str] = ()  # the names in our certificates
        self._seen: dict[str, None] = {}

    def add(self, host: str) -> None:
        if len(host) <= _LONGEST_HOST:
            self._seen[host] = None
        if len(self._seen) > _MOST_HOSTS:
            del self._seen[next(iter(self._seen))]

    def __bool__(self) -> bool:
        return bool(self._seen or self.certified)

    def __contains__(self, host: str) -> bool:
        wildcard = "*." + host.partition(".")[2]
        return host in self._seen or host in self.certified or wildcard in self.certified

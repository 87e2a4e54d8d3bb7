"""What is refused or redirected before any backend is chosen, in the order of the checks."""

import re

from stickylb.http1.request import AUTHORITY, Request
from stickylb.proxy.http.client import ClientConnection
from stickylb.proxy.http.forwarding import Forwarded
from stickylb.proxy.http.rewriting import whole_prefix
from stickylb.proxy.refusal import Forbidden, Overload, Refusal
from stickylb.proxy.routes import Route

MAINTENANCE_RETRY = 30  # seconds
_ACME_CHALLENGE = re.compile(r"/\.well-known/acme-challenge/(?![^?]*(\.\.|%|\\))")


def screen(
    route: Route, client: ClientConnection, request: Request, forwarded: Forwarded, now: float
) -> None:
    """Raise a Refusal if any check fails."""
    policy, address, path = route.policy, forwarded.address, request.path
    if policy.client_rate:
        client.clients.limits.check_rate(address, policy, now)
    if client.listener.redirect and not forwarded.https:
        _require_https(request, client.listener.https_port)
    if route.guards is not None:
        allows, rates = route.guards.applying(route.spec, client.sender.host or "", path)
        for allow in allows:
            if address not in allow.networks:
                raise Forbidden(allow.name)
        for other in rates:
            if other.rate_scope != policy.rate_scope:
                client.clients.limits.check_rate(address, other, now)
    if policy.maintenance:
        raise Overload("maintenance", MAINTENANCE_RETRY)
    # Redirect to add the slash, or a browser would resolve the page's relative links outside the
    # prefix.
    if path == route.spec.prefix and _opens_a_page(request):
        _, mark, query = request.target.partition("?")
        prefix = whole_prefix(route.spec.prefix, request, client.sender)
        raise Refusal(307, "this page's path ends with a slash", f"{prefix}/{mark}{query}")


def _require_https(request: Request, https_port: int | None) -> None:
    """Raise a redirect to HTTPS, unless the request is a certificate authority's ACME challenge."""
    if _ACME_CHALLENGE.match(request.target):
        return
    match = AUTHORITY.fullmatch(request.host)
    if match is None or not request.target.startswith("/"):
        raise Refusal(400, "this server needs HTTPS, and the request names no valid host")
    # A client that came to the default port is sent to the default port, which may well be
    # mapped to a different one of ours.
    port = f":{https_port}" if https_port and match[2] not in (None, "", "80") else ""
    raise Refusal(308, "this server needs HTTPS", f"https://{match[1]}{port}{request.target}")


def _opens_a_page(request: Request) -> bool:
    """Whether a browser is navigating to a page. Sec-Fetch-Mode is sent only to secure sites, so
    Upgrade-Insecure-Requests counts too."""
    navigates = request.header("Upgrade-Insecure-Requests") is not None
    return request.method == "GET" and (navigates or request.header("Sec-Fetch-Mode") == "navigate")

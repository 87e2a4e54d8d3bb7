"""A route's policy: what the top level, its pool and the route itself say, merged key by key."""

from collections.abc import Iterable
from typing import get_args

from msgspec import UNSET

from stickylb.ipc.snapshot import Claims, HeaderEdits, Policy, Source
from stickylb.settings import Computed, HeaderValues, Pool, Route, Settings

# The headers that frameworks trust as a proxy's statement of the client and its original URL.
_CLAIMS = """
    forwarded forwarded-for x-forwarded x-forwarded-for x-original-forwarded-for
    x-real-ip client-ip x-client-ip x-cluster-client-ip
    x-forwarded-host x-forwarded-server x-forwarded-port x-original-host
    x-forwarded-proto x-forwarded-protocol x-forwarded-scheme x-forwarded-ssl
    x-forwarded-prefix x-forwarded-uri x-original-url x-original-uri x-rewrite-url
    x-forwarded-client-cert x-forwarded-tls-client-cert
"""
# Without trusted_proxies these are passed on, as there may be a CDN or a login proxy in front that
# the file does not name.
_CLAIMS_OF_CDNS = """
    cf-connecting-ip cf-connecting-ipv6 cf-pseudo-ipv4 true-client-ip fastly-client-ip
    fly-client-ip cloudfront-viewer-address x-azure-clientip x-azure-socketip
    x-appengine-user-ip x-envoy-external-address x-vercel-forwarded-for
"""
# CGI turns a Proxy header into HTTP_PROXY, which tells HTTP clients where to send their requests.
_FORBIDDEN = (b"proxy",)
_SOURCES: dict[str, Source] = {each: each for each in get_args(Source)}
_REQUEST_ID: HeaderValues = {"X-Request-Id": Computed("request_id")}
_PREFIX: HeaderValues = {"X-Forwarded-Prefix": Computed("prefix")}


def compile_policy(settings: Settings, route: Route, key_header: str | None) -> Policy:
    """`key_header` is the header that the route's pool is sticky by, if there is one."""
    pool = own_pool(settings, route.pool)
    timeouts, body = settings.timeouts, settings.limits.body
    rate, scope = settings.limits.client_rate, ""
    for limits, name in (pool.limits, f"pool {route.pool}"), (route.limits, f"route {route}"):
        body = body if limits.body is UNSET else limits.body
        rate, scope = (rate, scope) if limits.client_rate is UNSET else (limits.client_rate, name)
    ours, prefix = _REQUEST_ID if settings.request_id else {}, _PREFIX if route.prefix else {}
    headers = settings.headers, pool.headers, route.headers
    request = _edits([ours, prefix, *(each.request for each in headers)])
    response = _edits([ours, *(each.response for each in headers)])
    sources = {source for _, source in (*request.computed, *response.computed)}
    return Policy(
        response_timeout=route.timeouts.response or pool.timeouts.response or timeouts.response,
        acknowledgement_timeout=2 * connect_timeout(settings, route.pool),
        tunnel_timeout=route.timeouts.tunnel or pool.timeouts.tunnel or timeouts.tunnel,
        body_limit=body,
        client_rate=rate,
        claims=_claims(settings, key_header),
        request_headers=request,
        response_headers=response,
        access_log=settings.log.access,
        rate_scope=scope.encode(),
        page=list(settings.pages).index(pool.error_page) if pool.error_page else None,
        maintenance=pool.maintenance,
        request_id=settings.request_id or "request_id" in sources,
    )


def own_pool(settings: Settings, name: str) -> Pool:
    """The pool as this balancer's file has it. A pool that only a peer's file has takes the top
    level's settings."""
    inherited = Pool(error_page=settings.error_page, maintenance=settings.maintenance)
    return settings.pools.get(name, inherited)


def connect_timeout(settings: Settings, pool: str) -> float:
    return own_pool(settings, pool).timeouts.connect or settings.timeouts.connect


def _claims(settings: Settings, key_header: str | None) -> Claims:
    names_proxies, client = bool(settings.trusted_proxies), settings.client_ip_header.encode()
    names = (_CLAIMS + _CLAIMS_OF_CDNS * names_proxies).encode().split()
    return Claims(
        names=tuple(dict.fromkeys([*names, client])),
        prefixes=(b"x-forwarded-",) * names_proxies,
        forbidden=_FORBIDDEN,
        exempt=key_header.encode() if key_header else None,
        client=client,
    )


def _edits(levels: Iterable[HeaderValues]) -> HeaderEdits:
    """Of several levels that name one header, in whatever letter case, the last wins."""
    merged = {name.lower(): (name, value) for level in levels for name, value in level.items()}
    pairs = [(name.encode(), value) for name, value in merged.values()]
    return HeaderEdits(
        remove=tuple(name.encode() for name in merged),
        add=tuple((name, value.encode()) for name, value in pairs if isinstance(value, str)),
        computed=tuple((n, _SOURCES[v.source]) for n, v in pairs if isinstance(v, Computed)),
    )

"""The part of a snapshot that follows from the file: listeners, routes and their policies."""

from collections.abc import Mapping

from stickylb.control.compiler import certificates
from stickylb.ipc import snapshot
from stickylb.ipc.snapshot import Claims, HeaderEdits, Network, Policy, Setup
from stickylb.routing.clients import parse_network
from stickylb.settings import DEFAULT_POOL, Listener, Settings

# What frameworks take for a proxy's word on the client and on the URL that it asked for.
_CLAIMS = """
    forwarded forwarded-for x-forwarded x-forwarded-for x-original-forwarded-for
    x-real-ip client-ip x-client-ip x-cluster-client-ip
    x-forwarded-host x-forwarded-server x-forwarded-port x-original-host
    x-forwarded-proto x-forwarded-protocol x-forwarded-scheme x-forwarded-ssl
    x-forwarded-prefix x-forwarded-uri x-original-url x-original-uri x-rewrite-url
    x-forwarded-client-cert x-forwarded-tls-client-cert
"""
# Without trusted_proxies these cross, as there may be a CDN or a login proxy in front that the
# file does not name.
_CLAIMS_OF_CDNS = """
    cf-connecting-ip cf-connecting-ipv6 cf-pseudo-ipv4 true-client-ip fastly-client-ip
    fly-client-ip cloudfront-viewer-address x-azure-clientip x-azure-socketip
    x-appengine-user-ip x-envoy-external-address x-vercel-forwarded-for
"""
# CGI makes this one HTTP_PROXY, which tells HTTP clients where to send their requests.
_FORBIDDEN = (b"proxy",)


def compile_setup(
    settings: Settings,
    loaded: certificates.Loaded,
    pools: Mapping[str, snapshot.Pool],
) -> Setup:
    """Of the pools, only their `key_headers` matter."""
    headers = key_headers(pools)
    policies: dict[str | None, int] = {None: 0}  # by the header that is the key

    def route_to(pool: str) -> snapshot.Route:
        return snapshot.Route(pool, policies.setdefault(headers.get(pool), len(policies)))

    routes = [*(route_to(route.pool) for route in settings.routes), route_to(DEFAULT_POOL)]
    index: dict[str, dict[str, int]] = {}
    for number, route in enumerate(settings.routes):
        paths = index.setdefault((route.host or "").removeprefix("*"), {})
        paths.setdefault(route.path or "", number)
    index.setdefault("", {}).setdefault("", len(settings.routes))

    listeners = []
    for listener in settings.listeners:
        tcp = None if listener.tcp is None else len(routes)
        routes += [route_to(listener.tcp)] if listener.tcp else []
        listeners.append(compile_listener(listener, settings, loaded, tcp))
    served = (c for each in listeners if each.tcp is None for c in each.certificates)
    return Setup(
        listeners=tuple(listeners),
        trusted=_trusted(settings),
        secure_hosts=tuple(name for certificate in served for name in certificate.names),
        policies=tuple(_policy(settings, header) for header in policies),
        routes=tuple(routes),
        index=index,
        depth=max(path.count("/") for paths in index.values() for path in paths),
        connections=-(-settings.limits.connections // settings.workers),
        total_connections=settings.limits.connections,
        client_connections=settings.limits.client_connections,
        client_prefix=settings.limits.ipv6_prefix,
        head_limit=settings.limits.head,
        head_timeout=settings.timeouts.request_head,
        idle_timeout=settings.timeouts.idle,
        shutdown_timeout=settings.timeouts.shutdown,
        log_level=settings.log.level,
        log_format=settings.log.format,
    )


def key_headers(pools: Mapping[str, snapshot.Pool]) -> dict[str, str]:
    return {name: p.key.name for name, p in pools.items() if p.key and p.key.kind == "header"}


def compile_listener(
    listener: Listener,
    settings: Settings,
    loaded: certificates.Loaded,
    tcp: int | None = None,
) -> snapshot.Listener:
    secure = [each.port for each in settings.listeners if each.certificates and not each.tcp]
    return snapshot.Listener(
        name=str(listener),
        certificates=tuple(loaded[each] for each in listener.certificates),
        proxies=_trusted(settings) if listener.proxy_protocol else None,
        handshake_timeout=settings.timeouts.request_head,
        closing_timeout=settings.timeouts.tunnel,
        redirect=listener.redirect,
        https_port=secure[0] if listener.redirect and secure and 443 not in secure else None,
        tcp=tcp,
    )


def _trusted(settings: Settings) -> tuple[Network, ...]:
    return tuple(Network(*parse_network(each)) for each in settings.trusted_proxies)


def _policy(settings: Settings, key_header: str | None) -> Policy:
    timeouts, names_proxies = settings.timeouts, bool(settings.trusted_proxies)
    return Policy(
        response_timeout=timeouts.response,
        acknowledgement_timeout=2 * timeouts.connect,
        tunnel_timeout=timeouts.tunnel,
        body_limit=settings.limits.body,
        client_rate=settings.limits.client_rate,
        claims=Claims(
            names=tuple((_CLAIMS + _CLAIMS_OF_CDNS * names_proxies).encode().split()),
            prefixes=(b"x-forwarded-",) * names_proxies,
            forbidden=_FORBIDDEN,
            exempt=key_header.encode() if key_header else None,
        ),
        request_headers=_edits(settings.headers.request),
        response_headers=_edits(settings.headers.response),
        access_log=settings.log.access,
    )


def _edits(headers: Mapping[str, str | None]) -> HeaderEdits:
    return HeaderEdits(
        remove=tuple(name.lower().encode() for name in headers),
        add=tuple(
            (n.encode(), value.encode()) for n, value in headers.items() if value is not None
        ),
    )

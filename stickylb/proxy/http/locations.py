"""Putting a stripped prefix back on a Location header, for a backend that does not know of the
prefix."""

import re

# RFC 3986, appendix B: a scheme, an authority, a path, and the query with the fragment.
_REFERENCE = re.compile(r"(?:([A-Za-z][A-Za-z0-9+.-]*):)?(?://([^/?#]*))?([^?#]*)(.*)", re.DOTALL)
_DEFAULT_PORT = re.compile(r":(?:80|443|)\Z")


def restored(
    location: str,
    prefix: str,
    *,
    public: str,
    internal: str,
    https: bool,
    is_at_prefix: bool,
) -> str:
    """`public` is the host that the client asked for, and `internal` is the Host that the
    backend was sent. `is_at_prefix` says that the client asked for the prefix with no slash."""
    match = _REFERENCE.fullmatch(location)
    assert match is not None
    scheme, authority, path, rest = match.groups()
    if (scheme or "http").lower() not in ("http", "https") or (scheme and authority is None):
        return location
    if authority is None:
        if path.startswith("/"):
            return _under(prefix, path) + rest
        # A relative path is resolved against the client's URL. If that URL is the prefix with no
        # final slash, the prefix would be lost.
        return f"{prefix}/{location}" if path and is_at_prefix else location
    path = _under(prefix, path or "/")
    if _site(authority) == _site(public):
        # A backend that does not know of the prefix does not know of our TLS either.
        scheme = "https" if scheme and https else scheme
        return f"{scheme + ':' if scheme else ''}//{authority}{path}{rest}"
    return path + rest if _site(authority) == _site(internal) else location


def _under(prefix: str, path: str) -> str:
    return path if f"{path}/".startswith(f"{prefix}/") else prefix + path


def _site(authority: str) -> str:
    return _DEFAULT_PORT.sub("", authority.lower()).removesuffix(".")

"""Keeping our cookie out of shared caches, which would hand one client's cookie to all."""

import re

_CACHE_CONTROL = re.compile(rb"\r\n(?i:cache-control):([^\r]*)")
# These headers overrule Cache-Control at a CDN (RFC 9213, and the older Surrogate-Control), and in
# nginx.
_FOR_CDNS = re.compile(
    rb"\r\n(?i:[^:\r]*cdn-cache-control|surrogate-control|x-accel-expires):[^\r]*"
)
_DIRECTIVE = re.compile(rb'[^ \t,="]+(?:=(?:"[^"]*"|[^ \t,]*))?')
_FOR_SHARING = re.compile(rb"(?i)public$|s-maxage=|private=")
_INVITES_CACHING = re.compile(rb"(?i)public$|(?:max-age|s-maxage)=0*[1-9]")
_DATED = re.compile(rb"\r\n(?i:expires|last-modified):")


def _directives(head: bytes) -> list[bytes]:
    """Each header is read alone, so that a quote left open in one hides nothing in the next."""
    return [each for value in _CACHE_CONTROL.findall(head) for each in _DIRECTIVE.findall(value)]


def _forbids_sharing(directives: list[bytes]) -> bool:
    return any(each.lower() in (b"private", b"no-store") for each in directives)


def is_worth_sharing(head: bytes) -> bool:
    """Whether a shared cache would keep this response, so that making it private has a cost."""
    directives = _directives(head)
    invites = any(map(_INVITES_CACHING.match, directives)) or bool(_DATED.search(head))
    return invites and not _forbids_sharing(directives)


def private(head: bytes) -> bytes:
    """The head, changed so that only the client's own cache may store it (RFC 9111 5.2.2.7)."""
    head, directives = _FOR_CDNS.sub(b"", head), _directives(head)
    kept = [each for each in directives if not _FOR_SHARING.match(each)]
    if not _forbids_sharing(kept):
        kept.insert(0, b"private")
    if kept == directives:
        return head
    return _CACHE_CONTROL.sub(b"", head) + b"\r\nCache-Control: " + b", ".join(kept)

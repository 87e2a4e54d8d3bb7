"""Keeping our cookie out of shared caches, which would hand one client's cookie to all."""

import re

_CACHE_CONTROL = re.compile(rb"\r\n(?i:cache-control):([^\r]*)")
# These overrule Cache-Control at a CDN (RFC 9213, and its forerunner), and in nginx.
_FOR_CDNS = re.compile(
    rb"\r\n(?i:[\w-]*cdn-cache-control|surrogate-control|x-accel-expires):[^\r]*"
)
_DIRECTIVE = re.compile(rb'[^\s,="]+(?:=(?:"[^"]*"|[^\s,]*))?')
_FOR_SHARING = re.compile(rb"(?i)public$|s-maxage=|private=")
_INVITES_CACHING = re.compile(
    rb"\r\n(?i:cache-control:[^\r]*(?:public|max-?age=0*[1-9])|expires:|last-modified:)"
)


def _directives(head: bytes) -> list[bytes]:
    return _DIRECTIVE.findall(b",".join(_CACHE_CONTROL.findall(head)))


def _forbids_sharing(directives: list[bytes]) -> bool:
    return any(each.lower() in (b"private", b"no-store") for each in directives)


def is_worth_sharing(head: bytes) -> bool:
    """Whether a shared cache would keep this response, and so has something to lose."""
    return bool(_INVITES_CACHING.search(head)) and not _forbids_sharing(_directives(head))


def private(head: bytes) -> bytes:
    """The head, changed so that only the client's own cache may store it (RFC 9111 5.2.2.7)."""
    head, directives = _FOR_CDNS.sub(b"", head), _directives(head)
    kept = [each for each in directives if not _FOR_SHARING.match(each)]
    if not _forbids_sharing(kept):
        kept.insert(0, b"private")
    if kept == directives:
        return head
    return _CACHE_CONTROL.sub(b"", head) + b"\r\nCache-Control: " + b", ".join(kept)

"""A backend's Set-Cookie headers, read as a browser reads them (RFC 6265 5.2)."""

import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from stickylb.http1.request import Request
from stickylb.routing.sources import unquoted


class SetCookie(NamedTuple):
    value: str
    domain: str  # empty if the cookie is for the request's host alone
    path: str  # empty if the cookie takes the request's
    deletes: bool

    def scope(self, request: Request) -> tuple[str, str]:
        """With its name, this is what makes it one cookie and not another (RFC 6265 5.3)."""
        directory = request.path.rpartition("/")[0]
        return self.domain, self.path or directory or "/"


class SetCookies:
    """Those of one name."""

    def __init__(self, name: str) -> None:
        pattern = rb"\r\n(?i:set-cookie):[ \t]*%b[ \t]*=([^\r]*)" % re.escape(name.encode())
        self._find = re.compile(pattern).findall

    def of(self, head: bytes) -> list[SetCookie]:
        return [_parse(found.decode("utf-8", "surrogateescape")) for found in self._find(head)]


def _parse(text: str) -> SetCookie:
    value, *rest = text.split(";")
    pairs = (attribute.partition("=") for attribute in rest)
    attributes = {name.strip().lower(): given.strip() for name, _, given in pairs}
    path, max_age = attributes.get("path", ""), attributes.get("max-age", "")
    if re.fullmatch(r"-?[0-9]+", max_age):  # it overrules Expires
        expired = max_age[0] == "-" or not max_age.strip("0")
    else:
        expired = "expires" in attributes and _is_past(attributes["expires"])
    value, domain = unquoted(value), attributes.get("domain", "").lower().removeprefix(".")
    return SetCookie(value, domain, path if path.startswith("/") else "", expired or not value)


def _is_past(date: str) -> bool:
    try:
        return parsedate_to_datetime(date).replace(tzinfo=UTC) <= datetime.now(UTC)
    except (ValueError, OverflowError):
        return False


def path_matches(cookie_path: str, request: Request) -> bool:
    """Whether a cookie with this Path goes with the request (RFC 6265 5.1.4).

    A proxy in front may have taken a prefix off the path that the client saw.
    """
    path = request.path
    prefix = (request.header("X-Forwarded-Prefix") or "").rstrip("/")
    within = cookie_path if cookie_path.endswith("/") else cookie_path + "/"
    return any(each == cookie_path or each.startswith(within) for each in (path, prefix + path))

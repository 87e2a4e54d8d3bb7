"""A backend's Set-Cookie headers, read as a browser reads them (RFC 6265 5.2)."""

import re
from datetime import UTC, datetime
from typing import NamedTuple

from stickylb.http1.request import Request
from stickylb.routing.sources import unquoted

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DATE_DELIMITERS = re.compile(r"[\t -/;-@\[-`{-~]+")
# Each word of a date fills the first of these parts that it matches, among those that are still
# missing.
_DATE_PARTS = {
    "time": re.compile(r"\d\d?:\d\d?:\d\d?(?!\d)", re.ASCII),
    "day": re.compile(r"\d\d?(?!\d)", re.ASCII),
    "month": re.compile("|".join(_MONTHS), re.ASCII | re.IGNORECASE),
    "year": re.compile(r"\d{2,4}(?!\d)", re.ASCII),
}


class SetCookie(NamedTuple):
    value: str
    domain: str  # empty if the cookie is for the request's host alone
    path: str  # empty if the cookie takes its path from the request
    deletes: bool

    def scope(self, request: Request) -> tuple[str, str]:
        """The cookie's domain and path, which together with its name identify it (RFC 6265 5.3)."""
        directory = request.path.rpartition("/")[0]
        return self.domain, self.path or directory or "/"


class SetCookies:
    """Finds the Set-Cookie headers for one cookie name."""

    def __init__(self, name: str) -> None:
        pattern = rb"\r\n(?i:set-cookie):[ \t]*%b[ \t]*=([^\r]*)" % re.escape(name.encode())
        self._find = re.compile(pattern).findall

    def of(self, head: bytes) -> list[SetCookie]:
        return [_parse(found.decode("utf-8", "surrogateescape")) for found in self._find(head)]


def _parse(text: str) -> SetCookie:
    value, *rest = text.split(";")
    pairs = (attribute.partition("=") for attribute in rest)
    attributes = {name.strip(" \t").lower(): given.strip(" \t") for name, _, given in pairs}
    path, max_age = attributes.get("path", ""), attributes.get("max-age", "")
    if re.fullmatch(r"-?[0-9]+", max_age):  # Max-Age overrules Expires
        expired = max_age[0] == "-" or not max_age.strip("0")
    else:
        expired = "expires" in attributes and _is_past(attributes["expires"])
    value, domain = unquoted(value), attributes.get("domain", "").lower().removeprefix(".")
    return SetCookie(value, domain, path if path.startswith("/") else "", expired or not value)


def _is_past(date: str) -> bool:
    """Whether an Expires date has passed. A browser ignores a date that it cannot read
    (RFC 6265 5.1.1)."""
    found: dict[str, str] = {}
    for word in _DATE_DELIMITERS.split(date):
        for part, pattern in _DATE_PARTS.items():
            if part not in found and (match := pattern.match(word)):
                found[part] = match[0]
                break
    if len(found) < len(_DATE_PARTS):
        return False
    year, month = int(found["year"]), _MONTHS.index(found["month"].lower()) + 1
    year += 2000 if year < 70 else 1900 if year < 100 else 0
    hour, minute, second = map(int, found["time"].split(":"))
    try:
        moment = datetime(year, month, int(found["day"]), hour, minute, second, tzinfo=UTC)
    except ValueError:
        return False
    return year > 1600 and moment <= datetime.now(UTC)


def path_matches(cookie_path: str, request: Request) -> bool:
    """Whether a cookie with this Path goes with the request (RFC 6265 5.1.4).

    A proxy in front may have taken a prefix off the path that the client saw.
    """
    path = request.path
    prefix = (request.header("X-Forwarded-Prefix") or "").rstrip("/")
    within = cookie_path if cookie_path.endswith("/") else cookie_path + "/"
    return any(each == cookie_path or each.startswith(within) for each in (path, prefix + path))

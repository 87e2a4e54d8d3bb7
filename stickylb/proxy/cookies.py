"""Our own cookie, whose value is the token of the client's backend."""

import re
from collections.abc import Callable, Iterable
from time import monotonic

from aiohttp.http import RawRequestMessage

from stickylb.ipc.messages import Trouble
from stickylb.proxy import caching, withholding
from stickylb.proxy.session import Session
from stickylb.proxy.set_cookie import SetCookies, path_matches
from stickylb.proxy.withholding import SecureHosts
from stickylb.routing.router import Router
from stickylb.settings import Cookie

MANGLED = -1  # in place of a token
CLASH_LASTS = 3600.0  # after a backend last set a cookie of our name
_TOKEN = re.compile(r'("?)([0-9a-f]{16})\1[ \t]*')
_RENEWALS = 4  # per max_age, where a renewal takes a response from shared caches
_MOST_RENEWALS_REMEMBERED = 16_384


def token_in(value: str) -> int:
    return int(match[2], 16) if (match := _TOKEN.fullmatch(value)) else MANGLED


class OwnCookie:
    def __init__(
        self, pool: str, cookie: Cookie, secure_hosts: SecureHosts, warn: Callable[[Trouble], None]
    ) -> None:
        self.settings, self._secure_hosts, self._warn = cookie, secure_hosts, warn
        name = cookie.name_in(pool)
        self._find = re.compile(rf"(?:^|[;,])[ \t]*{re.escape(name)}=([^;,]*)").findall
        self._set_by_backend = SetCookies(name)
        attributes = [f"Path={cookie.path}", f"SameSite={cookie.same_site.title()}"]
        if cookie.domain:
            attributes.append(f"Domain={cookie.domain}")
        if cookie.max_age:
            attributes.append(f"Max-Age={max(1, round(cookie.max_age))}")
        if cookie.http_only:
            attributes.append("HttpOnly")
        self._before, self._after = f"\r\nSet-Cookie: {name}=", "; ".join(("", *attributes))
        # Browsers ignore these kinds of cookie unless they are Secure.
        must = cookie.same_site == "none" or name.lower().startswith(("__secure-", "__host-"))
        self._secure = True if must else cookie.secure
        # Whether a client's ordinary requests include some that can get no cookie.
        self._has_gaps = cookie.same_site == "strict" or cookie.path != "/"
        self._may_be_an_apps = cookie.name != Cookie().name
        self._clashes_until = 0.0
        self._renewed: dict[tuple[bytes, int], float] = {}  # by address and token

    # The request.

    def values(self, headers: Iterable[str]) -> list[str]:
        """From the Cookie headers. A browser may have several, for different paths or domains."""
        return [value for header in headers for value in self._find(header)]

    def find(
        self, request: RawRequestMessage, https: bool, router: Router, now: float
    ) -> tuple[Session, bool]:
        """The request's session, and whether it is surely a newcomer's, and so may go anywhere.

        All others go by their address, so that a page's parallel requests land together.
        """
        headers = request.headers.getall("Cookie", ())
        tokens = list(map(token_in, values := self.values(headers)))
        for token in tokens:
            if pinned := router.pinned.get(token):
                session = Session(0, token, pinned)
                session.may_set_cookie = True
                return session, False
        clashing = now < self._clashes_until
        if tokens:
            session = Session(0, tokens[0])
            foreign = self._may_be_an_apps and tokens[0] == MANGLED and bool(values[0].strip('" '))
            session.may_set_cookie = not (foreign or (clashing and tokens[0] not in router.named))
            return session, False
        session, cross_site = Session(), withholding.is_cross_site(request)
        session.may_set_cookie = not self._is_withheld(request, https, cross_site)
        # An earlier request that could get no cookie of ours went by its address, and the app may
        # have begun a session there.
        begun = bool(headers) and (cross_site or self._has_gaps)
        return session, session.may_set_cookie and not begun and not clashing

    def _is_withheld(self, request: RawRequestMessage, https: bool, cross_site: bool) -> bool:
        cookie = self.settings
        if cross_site and withholding.by_same_site(cookie.same_site, request):
            return True
        if cookie.path != "/" and not path_matches(cookie.path, request):
            return True
        return not https and self._may_be_secure(request)

    def _may_be_secure(self, request: RawRequestMessage) -> bool:
        """With `secure: true` a cookie that is set in clear is ignored, and so does no harm."""
        hosts = self._secure_hosts
        return self._secure is None and bool(hosts) and withholding.host_of(request) in hosts

    # The response.

    def token_due(
        self, session: Session, backend: str, token: int, tunnel: bool, head: bytes, address: bytes
    ) -> int | None:
        """The token to set on a response from `backend`, whose own is `token`, if any."""
        if self._clashes(session, head) or not session.may_set_cookie:
            return None
        if not session.stays(backend, tunnel):
            return token
        assert session.pin is not None
        return session.pin if self._needs_renewing(head, (address, session.pin)) else None

    def _clashes(self, session: Session, head: bytes) -> bool:
        """A backend's cookie wins over ours. Some apps send back every cookie that they get."""
        for cookie in self._set_by_backend.of(head):
            token = token_in(cookie.value)
            if cookie.deletes or (session.pinned and token == session.pin):
                continue
            self._clashes_until = monotonic() + CLASH_LASTS
            self._warn("clash" if token == MANGLED else "nested")
            return True
        return False

    def _needs_renewing(self, head: bytes, client: tuple[bytes, int]) -> bool:
        """The cookie does not say how old it is, so it is renewed wherever that costs nothing."""
        max_age, now = self.settings.max_age, monotonic()
        if not max_age:
            return False
        if caching.is_worth_sharing(head) and now < self._renewed.get(client, 0.0):
            return False
        if len(self._renewed) >= _MOST_RENEWALS_REMEMBERED:
            self._renewed.clear()
        self._renewed[client] = now + max_age / _RENEWALS
        return True

    def set(self, head: bytes, token: int, request: RawRequestMessage, https: bool) -> bytes:
        secure = https if self._secure is None else self._secure
        if secure and self._secure is None:
            self._secure_hosts.add(withholding.host_of(request))
        if not head.startswith(b"101", len(b"HTTP/1.1 ")):
            head = caching.private(head)
        return head + f"{self._before}{token:016x}{self._after}{'; Secure' * secure}".encode()

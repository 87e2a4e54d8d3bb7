"""Our own cookie, whose value is the token of the client's backend.

If a backend sets a cookie of the same name, the backend's wins, and that client gets ours under a
second name. Every balancer reads both names, so none needs to know of the clash.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from time import monotonic

from stickylb.http1.request import Request
from stickylb.ipc.messages import Trouble
from stickylb.ipc.snapshot import Backend, Cookie
from stickylb.proxy.sticky import caching, withholding
from stickylb.proxy.sticky.session import Session
from stickylb.proxy.sticky.set_cookie import SetCookies, path_matches
from stickylb.proxy.sticky.withholding import SecureHosts

MANGLED = -1  # in place of a token, for a value that is not one
_TOKEN = re.compile(r'("?)([0-9a-f]{16})\1[ \t]*')
_COOKIE_HEADER = re.compile(rb"(\r\n(?i:cookie):)([^\r]*)")
# Renewals in each max_age, for responses that a renewal would keep out of shared caches.
_RENEWALS = 4
_MOST_RENEWALS_REMEMBERED = 16_384


def token_in(value: str) -> int:
    return int(match[2], 16) if (match := _TOKEN.fullmatch(value)) else MANGLED


class OwnCookie:
    def __init__(
        self, cookie: Cookie, secure_hosts: SecureHosts, warn: Callable[[Trouble], None]
    ) -> None:
        self._spec, self._secure_hosts, self._warn = cookie, secure_hosts, warn
        self._name, self._second_name, self._secure = cookie.name, cookie.second_name, cookie.secure
        names = f"{re.escape(cookie.name)}|{re.escape(cookie.second_name)}"
        self._find = re.compile(rf"(?:^|[;,])[ \t]*({names})=([^;,]*)").findall
        self._set_by_backend = SetCookies(cookie.name)
        # When the next renewal is due, by address and token.
        self._renewed: dict[tuple[bytes, int], float] = {}

    # The request.

    def values(self, headers: Iterable[str]) -> tuple[str, list[str]]:
        """From the Cookie headers, the name that our cookie has for this client, and the values
        under that name. A browser may have several, for different paths or domains."""
        found = [pair for header in headers for pair in self._find(header)]
        if second := [value for name, value in found if name == self._second_name]:
            return self._second_name, second
        return self._name, [value for _, value in found]

    def find(self, request: Request, https: bool, pinned: Mapping[int, str]) -> Session:
        """The request's session, which is unbound only if the client is certainly new.

        Any other request with no usable cookie goes by its address, so that a page's parallel
        requests reach the same backend.
        """
        headers = request.headers("Cookie")
        name, values = self.values(headers)
        tokens = list(map(token_in, values))
        pin = next((t for t in tokens if t in pinned), tokens[0] if tokens else None)
        session = Session(0, pin, None if pin is None else pinned.get(pin))
        session.has_second_cookie = name == self._second_name
        if pin == MANGLED and self._spec.may_be_an_apps and values[0].strip('" '):
            # The value may be the app's own cookie, so ours takes the second name. A browser may
            # send the app's cookie with a request that it leaves ours out of.
            name = self._second_name
        elif pin is not None:
            session.cookie = name
            return session
        if not self._is_withheld(request, https):
            session.cookie = name
        # An earlier request that could get no cookie of ours went by its address, and the app may
        # have begun a session there.
        begun = bool(headers) and (self._spec.has_gaps or withholding.comes_from_a_page(request))
        session.unbound = session.cookie is not None and pin is None and not begun
        return session

    def without_second(self, head: bytes) -> bytes:
        """Remove our cookie's second name from a request's head, because another stickylb behind
        this one would take the cookie for its own."""
        prefix = f"{self._second_name}=".encode()

        def kept(header: re.Match[bytes]) -> bytes:
            pairs = [x for x in header[2].split(b";") if not x.lstrip(b" \t").startswith(prefix)]
            return header[1] + b";".join(pairs) if pairs else b""

        return _COOKIE_HEADER.sub(kept, head)

    def _is_withheld(self, request: Request, https: bool) -> bool:
        cookie, hosts = self._spec, self._secure_hosts
        if withholding.by_same_site(cookie.same_site, request):
            return True
        if cookie.path != "/" and not path_matches(cookie.path, request):
            return True
        # With `secure: true` a cookie that is set in clear is ignored, and so does no harm.
        in_clear = not https and self._secure is None
        return in_clear and bool(hosts) and withholding.host_of(request) in hosts

    # The response.

    def token_due(
        self, session: Session, backend: Backend, tunnel: bool, head: bytes, address: bytes
    ) -> int | None:
        """The token to set on a response from `backend`, if any."""
        displaced = self._clashes(session, head) and session.cookie == self._name
        if session.cookie is None:
            return None
        if displaced:
            session.cookie = self._second_name
        if not session.stays(backend.name, tunnel):
            return backend.token
        assert session.pin is not None
        due = displaced or self._needs_renewing(head, (address, session.pin))
        return session.pin if due else None

    def _clashes(self, session: Session, head: bytes) -> bool:
        """Whether the backend sets a cookie with our name. It is no clash if an app merely echoes
        every cookie that it gets, or deletes them all."""
        for cookie in self._set_by_backend.of(head):
            token = token_in(cookie.value)
            if not (cookie.deletes or (session.pinned and token == session.pin)):
                self._warn("clash" if token == MANGLED else "nested")
                return True
        return False

    def _needs_renewing(self, head: bytes, client: tuple[bytes, int]) -> bool:
        """A request does not say how old its cookie is. So every response renews the cookie, except
        that one which a shared cache would keep does so only occasionally."""
        max_age, now = self._spec.max_age, monotonic()
        if not max_age:
            return False
        if caching.is_worth_sharing(head) and now < self._renewed.get(client, 0.0):
            return False
        if len(self._renewed) >= _MOST_RENEWALS_REMEMBERED:
            self._renewed.clear()
        self._renewed[client] = now + max_age / _RENEWALS
        return True

    def set(
        self, session: Session, token: int, head: bytes, request: Request, https: bool
    ) -> bytes:
        secure = https if self._secure is None else self._secure
        if secure and self._secure is None:
            self._secure_hosts.add(withholding.host_of(request))
        if not head.startswith(b"101", len(b"HTTP/1.1 ")):
            head = caching.private(head)
        cookie = f"{session.cookie}={token:016x}{self._spec.attributes}{'; Secure' * secure}"
        return head + b"\r\nSet-Cookie: " + cookie.encode()

"""A pool as one worker knows it: what a request's key is, and what pins it to a backend."""

from random import getrandbits
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl

from aiohttp.http import RawRequestMessage

from stickylb.ipc.messages import PoolSnapshot
from stickylb.proxy.backend import LiveBackend
from stickylb.proxy.cookies import MANGLED, CookieRules
from stickylb.routing.holds import HoldReader
from stickylb.routing.layout import Key, address_key, text_key
from stickylb.routing.ring import Ring
from stickylb.routing.router import Router

if TYPE_CHECKING:
    from stickylb.proxy.server import Proxy


class Session:
    """What a hold or a cookie said when a request came."""

    __slots__ = ("fresh", "number", "pin", "pinned")

    def __init__(self, number: int, pin: int | None, pinned: str | None, fresh: bool) -> None:
        self.number = number
        self.pin = pin  # the token, if there was one
        self.pinned = pinned  # the backend, if the token still reaches it
        self.fresh = fresh  # the hold needs no refreshing yet


class LivePool:
    router: Router

    def __init__(self, proxy: "Proxy", name: str, series: int) -> None:
        self._proxy, self.name, self.series = proxy, name, series
        self.row = proxy.rows.take(series)
        self.backends: dict[str, LiveBackend] = {}

    def update(
        self, snapshot: PoolSnapshot, ring: Ring, table: HoldReader | None
    ) -> list[LiveBackend]:
        """Returns the backends that are gone."""
        view = snapshot.view
        self.router = Router(self.name, view, ring)
        self._table, self._hold = table, view.holds or 0.0
        self._by, _, self._field = view.sticky.by.partition(":")
        self._prefixes = view.sticky.ipv4_prefix, view.sticky.ipv6_prefix, view.ring.layout
        self._cookies = CookieRules(self.name, view.sticky.cookie) if self._by == "cookie" else None
        old, self.backends = self.backends, {}
        for name, standing in view.backends.items():
            if name in old and old[name].series == snapshot.series[name]:
                backend = old.pop(name)
            else:
                backend = LiveBackend(self._proxy, self.name, standing, snapshot.series[name])
            backend.update(standing, snapshot.ips.get(name, ()), name in snapshot.unreachable)
            self.backends[name] = backend
        return list(old.values())

    def place(
        self, request: RawRequestMessage, address: bytes, now: float
    ) -> tuple[int, Session | None]:
        """The request's position on the ring and, if anything may pin it, its session."""
        key = (self._field and self._named_key(request)) or address_key(address, *self._prefixes)
        if self._table is not None:
            hold = self._table.get(key[2], now)
            if hold is None:
                return key[1], Session(key[2], None, None, False)
            pinned = self.router.pinned.get(hold[0])
            return key[1], Session(key[2], hold[0], pinned, hold[1] - now > self._hold)
        if self._cookies is None:
            # A tunnel may still be open when `hold` is turned on.
            return key[1], Session(key[2], None, None, False) if request.upgrade else None
        # Failover goes by address, so that a page's parallel requests all land together.
        tokens = self._cookies.tokens(request.headers.getall("Cookie", ()))
        for token in tokens:
            if pinned := self.router.pinned.get(token):
                return key[1], Session(key[2], token, pinned, True)
        if tokens:
            return key[1], Session(key[2], tokens[0], None, False)
        at_random = self.router.view.sticky.cookie.place == "random"
        return getrandbits(32) if at_random else key[1], Session(key[2], None, None, False)

    def _named_key(self, request: RawRequestMessage) -> Key | None:
        if self._by == "header":
            value = request.headers.get(self._field)
        else:
            pairs = parse_qsl(request.path.partition("?")[2], errors="surrogateescape")
            value = next((value for name, value in pairs if name == self._field), None)
        return text_key(value, self._prefixes[2]) if value else None

    def served(self, session: Session, backend: LiveBackend, https: bool, tunnel: bool) -> bytes:
        """Pin the session where it was served, if that is due. Returns a header to add, if any.

        A session that is pinned elsewhere stays so, as that backend may be merely busy. But a
        tunnel stays where it opens, so its session must follow it.
        """
        stays = session.pinned == backend.name or (session.pinned is not None and not tunnel)
        if self._cookies is None:
            if not (stays and session.fresh) and self._table is not None:
                self._proxy.control.visit(self.name, session.number, backend.token, tunnel)
            return b""
        if stays:
            return b""
        if session.pin is not None and session.pin != MANGLED and session.pin != backend.token:
            self.row.count_move(self.router.cause(session.pin))
        return self._cookies.header(backend.token, https)

    def keep_alive(self, session: Session, backend: LiveBackend, now: float) -> None:
        """An open tunnel or a long request counts as activity."""
        if self._table is not None:
            hold = self._table.get(session.number, now)
            if hold is None or hold[1] - now <= self._hold:
                self._proxy.control.visit(self.name, session.number, backend.token, False)

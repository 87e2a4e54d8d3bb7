"""A pool as one worker knows it: where a request goes first, and what its response pins."""

from random import getrandbits
from typing import TYPE_CHECKING

from aiohttp.http import RawRequestMessage

from stickylb.holds.slots import HoldReader
from stickylb.ipc.counters import UNKNOWN
from stickylb.ipc.messages import PoolSnapshot, Trouble
from stickylb.proxy import keys, placing
from stickylb.proxy.backend import LiveBackend
from stickylb.proxy.cookies import MANGLED, OwnCookie, token_in
from stickylb.proxy.holding import Holding
from stickylb.proxy.session import Session
from stickylb.routing.layout import address_key, text_key
from stickylb.routing.ring import Ring
from stickylb.routing.router import Router
from stickylb.settings import Sticky

if TYPE_CHECKING:
    from stickylb.proxy.server import Proxy

# Unknown keys abound when, within one period, this many differ and they are this share of all.
_PERIOD = 60.0
_MANY_UNKNOWN = 10
_SHARE_UNKNOWN = 0.2

# A request's position on the ring, the backend to try first, and its session if it can have one.
Placement = tuple[int, str | None, Session | None]


class LivePool:
    router: Router

    def __init__(self, proxy: "Proxy", name: str, series: int) -> None:
        self._proxy, self.name, self.series = proxy, name, series
        self.row = proxy.rows.take(series)
        self.backends: dict[str, LiveBackend] = {}
        self._ours: OwnCookie | None = None  # also where clients only still have it
        self._sticky = Sticky()
        self._keys, self.issues = keys.reader(self._sticky.by), keys.issues(self._sticky.by)
        self._period_ends = 0.0
        self._keyed = self._unknown = 0  # requests in this period
        self._unknown_keys: set[int] = set()

    def update(
        self, snapshot: PoolSnapshot, ring: Ring, table: HoldReader | None
    ) -> list[LiveBackend]:
        """Returns the backends that are gone."""
        view, proxy = snapshot.view, self._proxy
        old, self.backends = self.backends, {}
        for name, standing in view.backends.items():
            if name in old and old[name].series == snapshot.series[name]:
                backend = old.pop(name)
            else:
                backend = LiveBackend(proxy, self.name, standing, snapshot.series[name])
            backend.update(standing, snapshot.ips.get(name, ()), name in snapshot.unreachable)
            self.backends[name] = backend

        sticky = view.sticky
        if sticky.by != self._sticky.by:
            self._keys, self.issues = keys.reader(sticky.by), keys.issues(sticky.by)
        self._sticky = sticky
        self.router = Router(self.name, view, ring)
        self._prefixes = sticky.ipv4_prefix, sticky.ipv6_prefix, view.ring.layout
        self.holding = None if table is None else Holding(self.router, table, proxy.control)
        self._chooses = sticky.chooses
        if self._ours is None or self._ours.settings != sticky.cookie:
            self._ours = OwnCookie(self.name, sticky.cookie, proxy.secure_hosts, self._warn)
        self.cookie = self._ours if sticky.by == "cookie" else None
        self._least = None
        if sticky.placement in placing.LOADS and self.router.eligible:
            eligible = [self.backends[name] for name in self.router.eligible]
            self._least = placing.LeastLoaded(sticky.placement, eligible, proxy.rows)
        return list(old.values())

    def _warn(self, trouble: Trouble) -> None:
        self._proxy.control.warn(self.name, trouble)

    # The request.

    def place(
        self, request: RawRequestMessage, address: bytes, https: bool, now: float
    ) -> Placement:
        holding, texts = self.holding, self._keys(request) if self._keys else None
        key = text_key(texts[0], self._prefixes[2]) if texts else None
        _, position, number = key or address_key(address, *self._prefixes)
        session, unbound = None, False
        if holding is not None and holding.learned_keys is not None:
            sent = texts if self._sticky.learn else holding.learned_keys(request)
            session = holding.find_learned(sent, now) if sent else None
        if self.cookie is not None:
            learned, (session, unbound) = session, self.cookie.find(request, https, self.router)
            if learned and learned.pinned and not session.pinned:  # before our cookie was in use
                return position, learned.pinned, session
        elif session is not None:
            self._keyed += 1
        elif self._chooses and not texts:
            session, unbound = Session(), True
        elif holding is not None:
            session = holding.find(number, now)
            # A hold from before `learn` was turned on still counts, but no such hold is made.
            if self._chooses and session.pin is None:
                session = self._unknown_session(request, address, now)
        elif request.upgrade or self.issues:  # a tunnel may be open when `hold` is turned on
            session = Session(number)
        if session is None:
            return position, self.router.first(position), None
        if texts and session.text is None:
            session.text = texts[0]
        if unbound:
            return self._choose(position, session)
        return position, session.pinned or self.router.first(position), session

    def _unknown_session(self, request: RawRequestMessage, address: bytes, now: float) -> Session:
        """It may have begun before `learn`, and be pinned by its address's hold or our cookie."""
        assert self.holding is not None and self._ours is not None
        cookies = map(token_in, self._ours.values(request.headers.getall("Cookie", ()))[1])
        by_address = self.holding.find(address_key(address, *self._prefixes).session, now).pin
        pin = next((each for each in (*cookies, by_address) if each in self.router.pinned), None)
        session = Session(0, pin, None if pin is None else self.router.pinned[pin])
        session.unknown = True
        return session

    def _choose(self, by_address: int, session: Session) -> Placement:
        position = by_address if self._sticky.placement == "ip" else getrandbits(32)
        if self._least is None:
            return position, self.router.first(position), session
        backend = self._least.choose()
        if self._least.counts_sessions:
            session.place_on(backend)
        return position, backend.name, session

    def count_unknown(self, position: int, now: float) -> None:
        """A request has a key that no balancer knows."""
        self.row.words[UNKNOWN] += 1
        if now >= self._period_ends:
            self._period_ends, self._keyed, self._unknown = now + _PERIOD, 0, 0
            self._unknown_keys.clear()
        self._keyed, self._unknown = self._keyed + 1, self._unknown + 1
        if len(self._unknown_keys) < _MANY_UNKNOWN:
            self._unknown_keys.add(position)
        if len(self._unknown_keys) == _MANY_UNKNOWN and (
            self._unknown >= _SHARE_UNKNOWN * self._keyed
        ):
            self._warn("unknown")

    # The response.

    def learn(
        self,
        session: Session,
        backend: LiveBackend,
        request: RawRequestMessage,
        status: int,
        head: bytes,
    ) -> bool:
        """Says whether the response must wait until the hold for a key in it is confirmed."""
        issued = self.issues.read(request, status, head) if self.issues else None
        if issued is None or not (issued.keys or issued.ended or session.unknown):
            return False
        if self._sticky.learn and self.holding is not None:
            return self.holding.learn(session, backend, status, issued)
        repeats = (session.text or "").lower() in map(str.lower, issued.keys)
        if issued.keys and not repeats and len(self.backends) > 1:
            self._warn("unlearned")
        return False

    def pin(
        self,
        session: Session,
        backend: LiveBackend,
        request: RawRequestMessage,
        client: tuple[bytes, bool],
        head: bytes,
        tunnel: bool,
    ) -> bytes:
        """Pin the session where it was served, if that is due. Returns the head to send.

        `client` is its address, and whether it used HTTPS.
        """
        if self.holding is not None and session.key:
            self.holding.served(session, backend, tunnel)
        if self.cookie is None:
            return head
        address, https = client
        token = self.cookie.token_due(session, backend.name, backend.token, tunnel, head, address)
        if token is None:
            return head
        if session.pin is not None and session.pin not in (MANGLED, token):
            self.row.count_move(self.router.cause(session.pin))
        return self.cookie.set(session, token, head, request, https)

    def keep_alive(self, session: Session, backend: LiveBackend, now: float) -> None:
        if self.holding is not None:
            self.holding.keep_alive(session, backend, now)

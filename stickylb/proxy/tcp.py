"""The life of one connection to a TCP listener, until it is a tunnel to its backend."""

import asyncio

from stickylb import logs, proxy_protocol
from stickylb.ipc.counters import TCP
from stickylb.proxy.admission import Admission
from stickylb.proxy.backend import LiveBackend
from stickylb.proxy.control import ControlLink
from stickylb.proxy.dialler import Dialler
from stickylb.proxy.dispatch import Dispatch
from stickylb.proxy.refusal import Refusal
from stickylb.proxy.routes import Route
from stickylb.proxy.tunnel import Side, Tunnels
from stickylb.proxy_protocol import Ends
from stickylb.routing.clients import format_ip, parse_ip

_UNKNOWN = ("0.0.0.0", 0)  # the ends of a socket that has been reset already


class TcpConnection(Dispatch, asyncio.Protocol):
    """A client that leaves while its backend is dialled is still joined to it, as it may have
    left a message: that is how some protocols are used."""

    def __init__(
        self,
        control: ControlLink,
        dialler: Dialler,
        tunnels: Tunnels,
        admission: Admission,
        route: Route,
        ends: Ends | None,
    ) -> None:
        """`ends` is what a PROXY header said, if there was one."""
        super().__init__(control, dialler, None)
        self._tunnels, self._admission, self._route = tunnels, admission, route
        self._claimed, self._near, self._https = ends, Side(), False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        info = transport.get_extra_info
        peer, local = info("peername") or _UNKNOWN, info("sockname") or _UNKNOWN
        self._ends = self._claimed or Ends(peer[:2], local[:2])
        self._address = parse_ip(self._ends.source[0]) or bytes(4)
        self._near.connection_made(transport)
        transport.set_protocol(self._near)
        admitted = self._admission.admits()
        self._admission.opened()
        if not admitted:
            self.fail(Refusal(503, "the balancer has too many connections"))
        elif self._route.pool is None:
            self.fail(Refusal(503, "there is no backend"))
        else:
            self.pool = self._route.pool
            self.dispatch()

    async def _connect(self, backend: LiveBackend) -> None:
        preamble = proxy_protocol.header_for(self._ends) if backend.spec.send_proxy else b""
        timeout = self.pool.spec.connect_timeout
        far, _ = await self._dialler.dial(backend, Side, timeout, http=False, preamble=preamble)
        self._task = None
        if self.session is not None:
            self.pool.served(self.session, backend, tunnel=True)
        silence = self._route.policy.tunnel_timeout  # a half-closed client may await a slow answer
        tunnel = self._tunnels.join(self._near, far, silence, half_closed=silence)
        tunnel.attribute(self.pool, backend, self.session)
        self._account(TCP, backend=backend.name)
        tunnel.begin()

    def fail(self, refusal: Refusal) -> None:
        """There is no way to tell the client why."""
        self._give_up()
        self._account(refusal.status, backend="", reason=refusal.reason)
        self._near.transport.abort()

    def _account(self, code: int, **fields: str) -> None:
        pool = self._route.pool
        (self.backend or pool or self._route).row.count_request(code, None)
        self._release()
        self._admission.closed()
        if self._route.policy.access_log:
            client = format_ip(self._address)
            logs.access("connection", client=client, pool=pool.name if pool else "", **fields)

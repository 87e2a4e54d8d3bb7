"""The life of one connection to a TCP listener, until it is a tunnel to its backend."""

import asyncio
from time import monotonic

from stickylb import logs, proxy_protocol
from stickylb.ipc.counters import TCP
from stickylb.proxy.access_log import Fields, TunnelRecord
from stickylb.proxy.admission import Admission
from stickylb.proxy.backend import LiveBackend
from stickylb.proxy.client_limits import Claim, ClientLimits
from stickylb.proxy.control import ControlLink
from stickylb.proxy.dialler import Dialler
from stickylb.proxy.dispatch import Dispatch
from stickylb.proxy.refusal import Overload, Refusal
from stickylb.proxy.routes import Route
from stickylb.proxy.tunnel import Side, Tunnels
from stickylb.proxy_protocol import Ends
from stickylb.routing.clients import parse_ip


class TcpConnection(Dispatch, asyncio.Protocol):
    """A client that closes while its backend is being dialled is still joined to the backend,
    because some protocols send a message and close at once."""

    def __init__(
        self,
        control: ControlLink,
        dialler: Dialler,
        tunnels: Tunnels,
        admission: Admission,
        limits: ClientLimits,
        route: Route,
        ends: Ends | None,
        claim: Claim | None,
        proxied: bool,
    ) -> None:
        """`proxied` says that the listener takes a PROXY header, and `ends` is what the header
        said. A proxy's own health check has no `ends`."""
        super().__init__(control, dialler, None)
        self._tunnels, self._admission, self._route = tunnels, admission, route
        self._claimed, self._near, self._https = ends, Side(), False
        self._limits, self._claim = limits, claim
        self._is_health_check = proxied and ends is None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        peer, local = transport.get_extra_info("peername"), transport.get_extra_info("sockname")
        if not (peer and local):
            # The connection has been reset already, as a health check's often is.
            self._release_claim()
            return transport.close()
        self._ends = self._claimed or Ends(peer[:2], local[:2])
        self._address = parse_ip(self._ends.source[0]) or bytes(4)
        self._near.connection_made(transport)
        transport.set_protocol(self._near)
        claim = self._claim = self._claim or self._limits.claim(self._address)
        is_greedy = claim is not None and not claim.granted
        admitted = not is_greedy and self._admission.admits()
        self._admission.opened()
        if not admitted:  # the refusal has been counted already
            return self._close(Overload("client_connections" if is_greedy else "connections"))
        try:
            if self._route.policy.client_rate:
                self._limits.check_rate(self._address, self._route.policy, self._started)
            if self._route.policy.maintenance:
                raise Overload("maintenance")
            if self._route.pool is None:
                raise Overload("no_backend")
        except Overload as refusal:
            return self.fail(refusal)
        self.pool = self._route.pool
        return self.dispatch()

    async def _connect(self, backend: LiveBackend) -> None:
        preamble = proxy_protocol.header_for(self._ends) if backend.spec.send_proxy else b""
        timeout = self.pool.spec.connect_timeout
        dial = self._dialler.dial(backend, Side, timeout, http=False, preamble=preamble)
        far, _ = await self._timed(dial)
        self._task = None
        if self._is_health_check:
            # A health check gets no hold, because the hold would never expire, and so no drain
            # could finish.
            self.session = None
        if self.session is not None:
            self.pool.served(self.session, backend, tunnel=True)
        tunnel = self._tunnels.join(self._near, far, backend, self._route.spec.name, raw=True)
        tunnel.attribute(self.pool, backend, self.session, self._claim)
        if line := self._account(TCP):
            tunnel.record = TunnelRecord(line)
        tunnel.begin()
        self._admission.closed()  # the tunnel now counts as the open connection

    def fail(self, refusal: Refusal) -> None:
        if isinstance(refusal, Overload):
            self._admission.count_refusal(refusal.cause)
        self._close(refusal)

    def _release_claim(self) -> None:
        if self._claim is not None:
            self._claim.release()

    def _close(self, refusal: Refusal) -> None:
        """Count and log a refusal, and close. Plain TCP has no way to tell the client why."""
        self._give_up()
        self._release_claim()
        self._account(refusal.status, reason=refusal.reason)
        self._admission.closed()
        self._near.transport.abort()

    def _account(self, code: int, **fields: str) -> Fields | None:
        """Count the connection, and log it if the access log is on. Return the line's fields."""
        pool, line = self._route.pool, None
        (self.backend or pool or self._route).row.count_request(code, None)
        if self._route.policy.access_log:
            line = self._trace(pool, monotonic()) | fields
            logs.access("connection", **line)
        self._release()
        return line

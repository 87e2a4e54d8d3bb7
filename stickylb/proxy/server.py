"""One worker's share of the traffic: its connections, and the snapshot that it serves them by.

Timeouts are deadlines, which one periodic sweep checks.
"""

import asyncio
import logging
import socket
from collections.abc import Mapping, Sequence
from functools import partial
from math import ceil
from mmap import mmap
from time import monotonic

from aiohttp import web
from aiohttp.http import RawRequestMessage

from stickylb import dialling, logs
from stickylb.holds.slots import HoldReader
from stickylb.ipc import counters
from stickylb.ipc.messages import Snapshot
from stickylb.proxy import relay, routes, tls
from stickylb.proxy.backend import IDLE_FOR, LiveBackend
from stickylb.proxy.client import Client
from stickylb.proxy.control import ControlLink
from stickylb.proxy.exchange import CATCH_UP
from stickylb.proxy.listener import Acceptor
from stickylb.proxy.pool import LivePool
from stickylb.proxy.refusal import Refusal
from stickylb.proxy.request import RequestRules
from stickylb.proxy.response import ResponseRules
from stickylb.proxy.tunnel import Tunnel
from stickylb.proxy.withholding import SecureHosts
from stickylb.routing.clients import Networks
from stickylb.routing.ring import Ring, from_buffer
from stickylb.settings import DEFAULT_POOL, Settings

SWEEP = 0.1
STALL = 1.0  # a longer gap between sweeps means that this process was not running
SWEEPS_PER_CHORE = 4  # sessions and idle backend connections need less care than deadlines
# Tunnels are swept in turns, as there may be very many that are idle: each at least this often,
TUNNELS_WITHIN = 2.0
TUNNELS_AT_LEAST = 200  # and at least this many in one sweep
MOST_BEING_REFUSED = 256  # over the limit, with a 503; further connections are just closed
# At a stop, a client that was heard from this recently may have a request on the way.
STOPPING_IDLE = 0.5


class Proxy:
    settings: Settings

    def __init__(
        self, sockets: Sequence[socket.socket], rows: counters.Rows, control: ControlLink
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.server = web.Server(None)  # type: ignore[arg-type]  # Client calls no handler
        self.rows, self.control = rows, control
        self.row = rows.take(counters.BALANCER)
        self.pools: dict[str, LivePool] = {}
        self.clients: set[Client] = set()
        self.tunnels: set[Tunnel] = set()
        self._unswept: list[Tunnel] = []  # in this round
        self._tunnels_within = TUNNELS_WITHIN
        self.secure_hosts = SecureHosts()
        self.stopping = self.has_peers = False
        self._sockets = sockets
        self._acceptors: list[Acceptor] = []
        self._being_refused: set[Client] = set()
        self._reloads = -1
        self._retired: list[LiveBackend] = []  # until their last requests end
        self._relays: set[asyncio.Task[None]] = set()
        self._complaints = logs.Throttle(10)
        logging.getLogger("asyncio").addFilter(tls.is_worth_logging)
        self._sweeps = 0
        self._swept, self._caught_up = float("inf"), 0.0
        self.informed_until = float("inf")  # any later, and peers may have news that we lack

    # Snapshots.

    def apply(self, snapshot: Snapshot, memories: Mapping[int, mmap]) -> None:
        if snapshot.reloads != self._reloads:
            self._reloads = snapshot.reloads
            self._configure(snapshot.settings, snapshot.server_names)
        self.has_peers = snapshot.has_peers
        old, self.pools = self.pools, {}
        for name, new in snapshot.pools.items():
            kept = name in old and old[name].series == new.series[""]
            pool = self.pools[name] = (
                old.pop(name) if kept else LivePool(self, name, new.series[""])
            )
            ring = from_buffer(memoryview(memories[new.ring])) if new.ring else Ring([])
            table = HoldReader(memories[new.table]) if new.table else None
            self._retire(pool.update(new, ring, table))
        for pool in old.values():
            self._retire(list(pool.backends.values()))
            pool.backends = {}
            self.rows.give_back(pool.row)
            pool.row = self.row
        views = [pool.view for pool in snapshot.pools.values()]
        times = [self.timeouts.idle, self.timeouts.tunnel, *filter(None, (v.holds for v in views))]
        self._tunnels_within = min(TUNNELS_WITHIN, min(times) / 4)
        if any(each.evicted for view in views for each in view.backends.values()):
            for tunnel in list(self.tunnels):
                tunnel.sweep(monotonic())

    def _configure(self, settings: Settings, server_names: Mapping[str, Sequence[str]]) -> None:
        self.settings, self.timeouts = settings, settings.timeouts
        self.access_log = settings.log.access
        self._most_connections = -(-settings.limits.connections // settings.workers)
        trusted = Networks(settings.trusted_proxies)
        self.request_rules = RequestRules(trusted, settings.headers.request)
        self.response_rules = ResponseRules(settings.headers.response, settings.limits.head)
        self.secure_hosts.certified = {
            name
            for listener in settings.listeners
            for certificate in listener.certificates
            for name in server_names.get(certificate.cert, ())
        }
        dialling.tls_context.cache_clear()
        logs.configure(settings.log)
        for client in self.clients:
            client.trusted = client.sender.address in trusted
        self._acceptors = self._acceptors or [
            Acceptor(listener, sock, partial(Client, self, listener), self._has_room)
            for listener, sock in zip(settings.listeners, self._sockets, strict=True)
        ]
        for acceptor, listener in zip(self._acceptors, settings.listeners, strict=True):
            acceptor.configure(listener, settings, server_names)

    def _retire(self, backends: list[LiveBackend]) -> None:
        for backend in backends:
            backend.retire()
        self._retired += backends

    # Serving.

    async def start(self) -> None:
        for acceptor in self._acceptors:
            await acceptor.start()
        self._sweep()

    def _open(self) -> int:
        return len(self.clients) + len(self.tunnels) + len(self._relays)

    def _has_room(self) -> bool:
        """For a connection that has a handshake to go through, which is too dear to refuse it."""
        greeting = sum(len(acceptor.greeting) for acceptor in self._acceptors)
        room = self._open() - len(self._being_refused) + greeting < self._most_connections
        if not room:
            self._count_refusal()
        return room

    def _count_refusal(self) -> None:
        self.row.words[counters.REFUSED] += 1
        limit = self.settings.limits.connections
        self._complaints.log("warning", "refusing connections past limits.connections", limit=limit)

    def admit(self, client: Client) -> None:
        has_room = self._open() - len(self._being_refused) < self._most_connections
        self.clients.add(client)
        self.row.words[counters.CONNECTIONS] += 1
        if has_room:
            return
        self._count_refusal()
        if len(self._being_refused) < MOST_BEING_REFUSED:
            self._being_refused.add(client)
            client.reject(Refusal(503, "the balancer has too many connections"))
        else:
            client.abort()

    def dismiss(self, client: Client) -> None:
        self.clients.remove(client)
        self._being_refused.discard(client)
        self.row.words[counters.CONNECTIONS] -= 1

    def pool_for(self, request: RawRequestMessage) -> LivePool:
        name = routes.pool_name(self.settings.routes, request) if self.settings.routes else None
        pool = self.pools.get(name or DEFAULT_POOL)
        if pool is None:
            raise Refusal(404, "no route matches this request")
        return pool

    def relay(self, pool: str, name: str, peer: socket.socket) -> None:
        backend = self.pools[pool].backends.get(name) if pool in self.pools else None
        if backend is None or backend.unreachable or self.stopping or not self._has_room():
            peer.close()
            return
        task = self.loop.create_task(relay.serve(self, backend, peer))
        self._relays.add(task)
        task.add_done_callback(self._relays.discard)

    def report(self, backend: LiveBackend, message: str, reason: str) -> None:
        self._complaints.log(
            "warning", message, pool=backend.pool, backend=backend.name, reason=reason
        )

    def shed(self, error: OSError) -> None:
        """This process has run out of descriptors or memory. Free what can be spared."""
        self._complaints.log("error", "refusing requests", reason=dialling.describe(error))
        self._close_idle(float("inf"))

    # Deadlines.

    def _sweep(self) -> None:
        self.loop.call_later(SWEEP, self._sweep)
        now = monotonic()
        self.rows.beat()
        self._notice_stall(now)
        for client in [client for client in self.clients if client.deadline <= now]:
            try:
                client.expire(now)
            except Exception:  # it would be due again at each sweep, and stop all that follows
                logging.getLogger("stickylb").exception("closing a connection on an internal error")
                client.abort(reset=True)
        self._sweep_tunnels(now)
        self._sweeps += 1
        if self._sweeps % SWEEPS_PER_CHORE == 0:
            self._keep_sessions(now)
            self._close_idle(now - IDLE_FOR)
            for backend in [backend for backend in self._retired if not backend.row.busy]:
                self._retired.remove(backend)
                self.rows.give_back(backend.row)

    def _sweep_tunnels(self, now: float) -> None:
        unswept = self._unswept = self._unswept or list(self.tunnels)
        turn = max(TUNNELS_AT_LEAST, ceil(len(self.tunnels) * SWEEP / self._tunnels_within))
        for tunnel in unswept[-turn:]:
            if tunnel in self.tunnels:
                tunnel.sweep(now)
        del unswept[-turn:]

    def _notice_stall(self, now: float) -> None:
        if now - self._swept > STALL:
            self._caught_up = now + CATCH_UP
        self._swept = now
        informed_until = now + STALL if now >= self._caught_up else 0.0
        self.informed_until = informed_until if self.has_peers else float("inf")

    def _keep_sessions(self, now: float) -> None:
        if not any(pool.router.view.holds for pool in self.pools.values()):
            return
        for client in self.clients:
            if client.exchange is not None:
                client.exchange.keep_session(now)

    def _close_idle(self, since: float) -> None:
        for pool in self.pools.values():
            for backend in pool.backends.values():
                backend.close_idle(since)

    async def stop(self) -> None:
        """Finish what is in flight, for at most `timeouts.shutdown`."""
        self.stopping = True
        for acceptor in self._acceptors:
            acceptor.stop()
        deadline = monotonic() + self.timeouts.shutdown
        if busy := len(self.tunnels) + sum(client.exchange is not None for client in self.clients):
            message = "waiting for requests and WebSockets to finish"
            logs.log("info", message, open=busy, seconds_at_most=self.timeouts.shutdown)
        while self._open() or any(acceptor.greeting for acceptor in self._acceptors):
            if monotonic() >= deadline:
                logs.log("warning", "closing connections at timeouts.shutdown", open=self._open())
                break
            for client in list(self.clients):
                if client.is_idle and monotonic() - client.idle_since > STOPPING_IDLE:
                    client.hang_up()
            await asyncio.sleep(SWEEP / 4)
        for client in list(self.clients):
            client.abort(reset=True)
        for tunnel in list(self.tunnels):
            tunnel.abort()
        self.control.flush()

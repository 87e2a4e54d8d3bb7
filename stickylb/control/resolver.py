"""The host names that this balancer depends on, looked up again and again.

A failed or empty lookup keeps the last answer. Answers are sorted, as servers shuffle them.
"""

import asyncio
import socket
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from stickylb import address, dialling, logs
from stickylb.control.tasks import Tasks
from stickylb.routing.clients import parse_ip
from stickylb.settings import MAX_BACKENDS, Backend, Discovery

REFRESH = 5.0
FIRST_ANSWER_WITHIN = 5.0
_RETRY = 1.0  # until there is a first answer
_MOST_AT_ONCE = 64  # lookups


class _Name:
    def __init__(self, refresh: float) -> None:
        self.refresh = refresh
        self.ips: tuple[str, ...] = ()
        self.fresh = False
        self.tried = asyncio.Event()
        self.task: asyncio.Task[object] | None = None
        self.warned_of_many = False


class Resolver:
    def __init__(self, changed: Callable[[], None], tasks: Tasks) -> None:
        self._changed, self._tasks = changed, tasks
        self._names: dict[str, _Name] = {}
        self._wanted: dict[str, Mapping[str, float]] = {}
        # Not the loop's getaddrinfo: libuv runs two at a time, so two that hang would stop all.
        self._threads = ThreadPoolExecutor(_MOST_AT_ONCE, "resolver")

    def want(self, purpose: str, refreshes: Mapping[str, float]) -> None:
        """Replace the hosts that are kept for one purpose, each with the time between lookups."""
        self._wanted[purpose] = {h: r for h, r in refreshes.items() if h and not address.is_ip(h)}
        hosts = {host for wanted in self._wanted.values() for host in wanted}
        for host in self._names.keys() - hosts:
            name = self._names.pop(host)
            name.tried.set()
            if name.task is not None:
                name.task.cancel()
        for host in hosts:
            name = self._names.setdefault(host, _Name(REFRESH))
            refresh = min(each[host] for each in self._wanted.values() if host in each)
            if name.task is not None and refresh < name.refresh:  # it may be asleep for a day
                name.task.cancel()
                name.task = None
            name.refresh = refresh
            name.task = name.task or self._tasks.keep("resolver", partial(self._keep, host, name))

    def hand_over(self) -> dict[str, tuple[tuple[str, ...], bool]]:
        return {host: (name.ips, name.fresh) for host, name in self._names.items()}

    def resume(self, answers: Mapping[str, tuple[tuple[str, ...], bool]]) -> None:
        """Begin with a former process's answers. They are kept until `want` gives them up."""
        self.want("inherited", dict.fromkeys(answers, REFRESH))
        for host, name in self._names.items():
            name.ips, name.fresh = answers[host]
            name.tried.set()

    async def tried(self, hosts: Iterable[str] | None = None) -> None:
        """Wait, though not for long, until each host has been looked up once."""
        names = [self._names.get(host) for host in (self._names if hosts is None else hosts)]
        if untried := [name for name in names if name and not name.tried.is_set()]:
            with suppress(TimeoutError):
                async with asyncio.timeout(FIRST_ANSWER_WITHIN):
                    for name in untried:
                        await name.tried.wait()

    def unresolved(self) -> list[str]:
        return sorted(host for host, name in self._names.items() if not name.ips)

    def all(self, host: str) -> tuple[str, ...]:
        if address.is_ip(host):
            return (host,)
        return self._names[host].ips if host in self._names else ()

    def one_of_each_family(self, host: str) -> tuple[str, ...]:
        """A backend is one server: were we to try each address, its clients would wander."""
        name = self._names.get(host)
        if name is None:
            return ()
        firsts = tuple(sorted({":" in ip: ip for ip in reversed(name.ips)}.values(), key=_order))
        if len(firsts) < len(name.ips) and not name.warned_of_many:
            name.warned_of_many = True
            message = "a backend's name has several addresses; write `dns:` to use them all"
            logs.log("warning", message, host=host, using=firsts[0], addresses=len(name.ips))
        return firsts

    def discover(self, discovery: Discovery) -> tuple[list[Backend], bool]:
        """A backend for each address, and whether the last lookup succeeded."""
        entry = address.parse(discovery.dns)
        backends = [
            Backend(
                name=address.join(ip, entry.port),
                address="https://" * entry.tls + address.join(ip, entry.port),
                weight=discovery.weight,
                ca=discovery.ca,
                server_name=(discovery.server_name or entry.host) if entry.tls else None,
                source=discovery.dns,
                send_proxy=discovery.send_proxy,
            )
            for ip in self.all(entry.host)
        ]
        name = self._names.get(entry.host)
        return backends, name is None or name.fresh

    async def _keep(self, host: str, name: _Name) -> None:
        while True:
            before = name.ips, name.fresh
            try:
                name.ips, name.fresh = await self._look_up(host), True
                if name.ips != before[0] or not before[1]:
                    logs.log("info", "a name resolves", host=host, addresses=len(name.ips))
            except OSError as error:
                if name.fresh or not name.tried.is_set():
                    kept = "; keeping its last answer" if name.ips else ""
                    message = f"a name does not resolve{kept}"
                    logs.log("warning", message, host=host, reason=dialling.describe(error))
                name.fresh = False
            name.tried.set()
            if (name.ips, name.fresh) != before:
                self._changed()
            await asyncio.sleep(name.refresh if name.ips else min(name.refresh, _RETRY))

    async def _look_up(self, host: str) -> tuple[str, ...]:
        ask = partial(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
        found = await asyncio.get_running_loop().run_in_executor(self._threads, ask)
        ips = {ip for *_, (ip, *_) in found if isinstance(ip, str) and address.is_ip(ip)}
        if not ips:
            raise OSError("the answer has no usable address")
        return tuple(sorted(ips, key=_order)[:MAX_BACKENDS])


def _order(ip: str) -> tuple[bool, bytes]:
    return ":" in ip, parse_ip(ip) or b""

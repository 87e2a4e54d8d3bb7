"""Three balancers in front of backends that issue session ids, and clients that use them."""

import asyncio
import json
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count

from bench.origin import get, nginx_command
from bench.provenance import check_code
from bench.rig import Process, Proxy, Rig

STICKY = {"by": "header:Mcp-Session-Id", "learn": True, "hold": "30m", "place": "least_sessions"}

_KEY = re.compile(rb"(?i)\r\nmcp-session-id: ([^\r]+)")


@contextmanager
def issuing_origin(rig: Rig) -> Iterator[list[str]]:
    """Four backends. An id begins with its backend's port, and any other backend answers 404."""
    ports = [rig.free_port() for _ in range(4)]
    servers = "".join(
        f"""
        server {{
            listen 127.0.0.1:{port} backlog=4096;
            location = /plain {{ return 204; }}
            location = /issue {{ add_header Mcp-Session-Id {port}-$request_id; return 204; }}
            location = /use {{
                if ($http_mcp_session_id !~ ^{port}-) {{ return 404; }}
                return 204;
            }}
            location = /health {{ return 200 ok; }}
        }}"""
        for port in ports
    )
    with rig.start(nginx_command("nginx", rig.directory(), servers), rig.load_core) as process:
        process.wait_until(lambda: get(f"127.0.0.1:{ports[-1]}", "/health"), "the origin")
        yield [f"127.0.0.1:{port}" for port in ports]


class Trio:
    """The first balancer has the proxy's core. Its peers share the other with the load."""

    def __init__(self, rig: Rig, proxy: Proxy, backends: list[str], stack: ExitStack) -> None:
        self._rig, self._proxy, self._backends, self._stack = rig, proxy, backends, stack
        self.listen, self.admin, self._peers = (
            [f"127.0.0.1:{rig.free_port()}" for _ in range(3)] for _ in range(3)
        )
        self.thread = stack.enter_context(ThreadPoolExecutor(1))  # it outlives every balancer
        write = self._stickylb if proxy.kind == "stickylb" else self._haproxy
        self._commands = [write(number) for number in range(3)]
        self.processes = [self._launch(number) for number in range(3)]
        for number in range(3):
            self._wait_for(number)

    def _stickylb(self, number: int) -> list[object]:
        file = self._rig.directory() / "lb.yaml"
        config = {
            **self._proxy.settings,
            "listen": self.listen[number],
            "admin": {"listen": self.admin[number]},
            "cluster": {"node": f"lb{number}", "listen": self._peers[number], "peers": self._peers},
            "workers": 2,
            "backends": self._backends,
            "sticky": STICKY,
            "state_dir": "state",
        }
        file.write_text(json.dumps(config))
        return [self._proxy.program, "-m", "stickylb", "run", "-c", file]

    def _haproxy(self, number: int) -> list[object]:
        file = self._rig.directory() / "haproxy.cfg"
        lines = [
            *("global", "nbthread 2", "maxconn 1000", "peers all"),
            *(f"peer lb{each} {address}" for each, address in enumerate(self._peers)),
            *("listen app", f"bind {self.listen[number]}", "mode http", "http-reuse always"),
            *(f"timeout {side} 30s" for side in ("connect", "client", "server")),
            "balance random",
            "stick-table type string len 64 size 1m expire 30m peers all",
            "stick store-response res.hdr(mcp-session-id)",
            "stick match req.hdr(mcp-session-id)",
            *(f"server s{each} {address} check" for each, address in enumerate(self._backends)),
        ]
        file.write_text("\n".join(lines) + "\n")
        return [self._proxy.program, "-db", "-L", f"lb{number}", "-f", file]

    def _launch(self, number: int) -> Process:
        core = self._rig.load_core if number else self._rig.proxy_core
        started = self._rig.start(self._commands[number], core, self._proxy.env)
        return self._stack.enter_context(started)

    def _wait_for(self, number: int) -> None:
        process = self.processes[number]
        if self._proxy.kind == "stickylb":
            process.wait_until(lambda: get(self.admin[number], "/readyz"), "/readyz")
            check_code(self._proxy, process.popen.pid)
        process.wait_until(lambda: get(self.listen[number], "/health"), "a response")

    def restart(self, number: int) -> None:
        self.processes[number] = self._launch(number)
        self._wait_for(number)

    def unconfirmed(self) -> float:
        """On the first balancer, so far."""
        text = get(self.admin[0], "/metrics").decode()
        return float(re.findall(r"\nstickylb_sessions_unconfirmed_total\S+ (\S+)", text)[0])


class Users:
    """Each request goes to the next balancer that is in service, on a kept-alive connection."""

    def __init__(self, addresses: list[str]) -> None:
        self.addresses = addresses
        self.keys: list[bytes] = []
        self.lost: set[bytes] = set()

    @property
    def spread(self) -> Counter[bytes]:
        return Counter(key.partition(b"-")[0] for key in self.keys)

    async def arrive(self, sessions: int) -> None:
        """Each session is used twice, as soon as its key has come."""

        async def work(user: _User) -> None:
            for _ in remaining:
                key = _KEY.findall(await user.ask(b"/issue"))[0]
                self.keys.append(key)
                await self._use(user, key)
                await self._use(user, key)

        remaining = iter(range(sessions))
        await asyncio.gather(*(_User(self).run(work) for _ in range(16)))

    async def come_back(self) -> None:
        async def work(user: _User) -> None:
            for key in remaining:
                await self._use(user, key)

        remaining = iter(self.keys)
        await asyncio.gather(*(_User(self).run(work) for _ in range(16)))

    async def _use(self, user: "_User", key: bytes) -> None:
        head = await user.ask(b"/use", b"Mcp-Session-Id: %b\r\n" % key)
        if not head.startswith(b"HTTP/1.1 204"):
            self.lost.add(key)


class _User:
    def __init__(self, users: Users) -> None:
        self._users, self._turns = users, count()
        self._open: dict[str, tuple[asyncio.StreamReader, asyncio.StreamWriter]] = {}

    async def run(self, work: Callable[["_User"], Awaitable[None]]) -> None:
        try:
            await work(self)
        finally:
            for _, writer in self._open.values():
                writer.close()

    async def ask(self, path: bytes, headers: bytes = b"") -> bytes:
        """The response's head. A request that meets a killed balancer goes to the next."""
        for _ in range(3):
            addresses = self._users.addresses
            address = addresses[next(self._turns) % len(addresses)]
            try:
                if address not in self._open:
                    self._open[address] = await asyncio.open_connection(*address.split(":"))
                reader, writer = self._open[address]
                writer.write(b"GET %b HTTP/1.1\r\nHost: localhost\r\n%b\r\n" % (path, headers))
                head = await reader.readuntil(b"\r\n\r\n")
                if length := re.search(rb"(?i)\r\ncontent-length: (\d+)", head):
                    await reader.readexactly(int(length[1]))
                return head
            except (OSError, asyncio.IncompleteReadError):
                if broken := self._open.pop(address, None):
                    broken[1].close()
        raise ConnectionError("no balancer answers")

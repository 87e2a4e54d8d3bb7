"""Backends with a few slots each, and a client for them. Run as a module, it is the backends.

/work/SECONDS takes a slot for that long, or gets 503 if none is free. A reply's body is its port.
"""

import asyncio
import re
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

import uvloop

from bench.origin import get
from bench.rig import Rig

SLOTS = 4
_FORWARDED = re.compile(rb"(?i)\r\nx-forwarded-for: ([^\r]*)")


@contextmanager
def slotted_origin(rig: Rig, count: int) -> Iterator[list[str]]:
    ports = [rig.free_port() for _ in range(count)]
    backends = [f"127.0.0.1:{port}" for port in ports]
    with rig.start([sys.executable, "-m", "bench.slots", *ports], rig.load_core) as process:
        process.wait_until(lambda: get(backends[-1], "/health"), "the origin with slots")
        yield backends


def source(number: int) -> str:
    return f"127.{1 + number // 62_500}.{number // 250 % 250}.{number % 250 + 1}"


async def ask(address: str, path: str, client: str) -> tuple[int, bytes, bytes]:
    """The status, the head and the body, on a connection of its own. The status is 0 for none."""
    host, _, port = address.rpartition(":")
    with suppress(OSError, asyncio.IncompleteReadError):
        reader, writer = await asyncio.open_connection(host, port, local_addr=(client, 0))
        with closing(writer):
            writer.write(f"GET {path} HTTP/1.1\r\nHost: app\r\nConnection: close\r\n\r\n".encode())
            head = await reader.readuntil(b"\r\n\r\n")
            return int(head[9:12]), head, await reader.read()
    return 0, b"", b""


async def _serve(
    port: int, slots: asyncio.Semaphore, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    with closing(writer), suppress(OSError, asyncio.IncompleteReadError):
        while True:
            head, status, body = await reader.readuntil(b"\r\n\r\n"), b"200 OK", b"%d" % port
            path = head.split()[1]
            if path == b"/health":
                body = b"for " + b"".join(_FORWARDED.findall(head))
            elif path.startswith(b"/work/") and slots.locked():
                status = b"503 No Slot"
            elif path.startswith(b"/work/"):
                async with slots:
                    await asyncio.sleep(float(path.removeprefix(b"/work/")))
            writer.write(b"HTTP/1.1 %b\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body))


async def _main(ports: list[int]) -> None:
    servers = [
        await asyncio.start_server(
            partial(_serve, port, asyncio.Semaphore(SLOTS)), "127.0.0.1", port
        )
        for port in ports
    ]
    await servers[0].serve_forever()


if __name__ == "__main__":
    uvloop.run(_main(list(map(int, sys.argv[1:]))))

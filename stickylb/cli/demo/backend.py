"""The demo's app, run as a script: NAME PORT. It counts each client's visits in memory.

It imports almost nothing, so that five copies start quickly. Requests must have no body.
"""

import socket
import sys
from collections import Counter
from contextlib import suppress
from threading import Thread

MOST_COUNTS = 100_000
visits: Counter[tuple[bytes, bytes]] = Counter()


def answer(name: bytes, head: list[bytes]) -> bytes:
    path = head[0].split()[1]
    if path == b"/healthz":
        return b"ok\n"
    headers = {k.lower(): v for k, _, v in (line.partition(b":") for line in head[1:])}
    client = headers.get(b"x-forwarded-for", b"nowhere").split(b",")[0].strip()
    if len(visits) >= MOST_COUNTS:
        visits.clear()
    visits[path, client] += 1
    return b"%s: visit %d from %s\n" % (name, visits[path, client], client)


def serve(name: bytes, connection: socket.socket) -> None:
    with connection, connection.makefile("rb") as lines, suppress(ConnectionError):
        while head := list(iter(lambda: lines.readline().rstrip(), b"")):
            body = answer(name, head)
            connection.sendall(
                b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: %d\r\n\r\n%s"
                % (len(body), b"" if head[0].startswith(b"HEAD ") else body)
            )


def main(name: str, port: str) -> None:
    with socket.create_server(("127.0.0.1", int(port)), backlog=128) as listener:
        while True:
            Thread(target=serve, args=(name.encode(), listener.accept()[0]), daemon=True).start()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A small app that keeps each client's count in memory, and so needs sticky sessions.

python examples/app.py                 # web-1 to web-3, on ports 9001 to 9003
python examples/app.py web-4=9004      # others, each [NAME=][HOST:]PORT
python examples/app.py 0.0.0.0:9000    # with no name, it goes by its machine's

It needs only the standard library.
"""

import socket
import sys
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from threading import Event, Thread


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, name: str, host: str, port: int) -> None:
        super().__init__((host, port), Handler)
        self.name = name
        self.visits: Counter[str] = Counter()

    def server_bind(self) -> None:
        # HTTPServer's own looks up the host's name, which can take seconds.
        TCPServer.server_bind(self)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def do_GET(self) -> None:
        text = "ok\n"
        if self.path != "/healthz":
            client = self.headers.get("X-Forwarded-For", self.client_address[0]).split(",")[0]
            self.server.visits[client] += 1
            text = f"{self.server.name}: visit {self.server.visits[client]} from {client}\n"
        body = text.encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        pass


def main() -> None:
    if {"-h", "--help"} & set(sys.argv):
        print(__doc__)
        return
    for argument in sys.argv[1:] or ["web-1=9001", "web-2=9002", "web-3=9003"]:
        name, _, where = argument.rpartition("=")
        name = name or socket.gethostname()
        host, _, port = where.rpartition(":")
        try:
            server = Server(name, host or "127.0.0.1", int(port))
        except (OSError, ValueError) as error:
            sys.exit(f"cannot serve {argument}: {error}")
        Thread(target=server.serve_forever, daemon=True).start()
        print(f"{name} is on {host or '127.0.0.1'}:{port}", flush=True)
    with suppress(KeyboardInterrupt):
        Event().wait()


if __name__ == "__main__":
    main()

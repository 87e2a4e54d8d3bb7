"""Backends that speak only HTTP/2."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager

import grpc
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import RequestReceived
from h2.exceptions import ProtocolError

SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"


@contextmanager
def grpc_server(health=None):
    """Gives its address. `health` is the message that its health service answers, if it has one."""
    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads)
        if health is not None:
            methods = {"Check": grpc.unary_unary_rpc_method_handler(lambda *_: health)}
            service = grpc.method_handlers_generic_handler("grpc.health.v1.Health", methods)
            server.add_generic_rpc_handlers([service])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(None).wait()


@asynccontextmanager
async def h2_server(status=200, body=b"well", tls=None):
    """Gives its address. It answers each request alike, or none if `status` is None."""

    class Answering(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport, self.h2 = transport, H2Connection(H2Configuration(client_side=False))
            self.h2.initiate_connection()

        def data_received(self, data):
            try:
                for event in self.h2.receive_data(data):
                    if isinstance(event, RequestReceived) and status:
                        self.h2.send_headers(event.stream_id, [(":status", str(status))])
                        self.h2.send_data(event.stream_id, body, end_stream=True)
            except ProtocolError:
                return self.transport.abort()
            return self.transport.write(self.h2.data_to_send())

    server = await asyncio.get_running_loop().create_server(Answering, "127.0.0.1", 0, ssl=tls)
    try:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()

"""A real gRPC server and client, whose messages are raw bytes, so that no code is generated.

Echo      answers its message
Name      answers the server's name
Metadata  answers the JSON of the call's metadata, and sends some before and after
Deadline  answers the seconds that the call has left
Fail      ends with NOT_FOUND and details, and with no head before its trailers
Wait      answers once `release` is set
Join      takes a stream, and answers its messages joined
Split     answers a stream of its message's words
Break     answers one message of a stream, and then ends with ABORTED
Watch     answers one message of a stream, and another once `release` is set
Chat      answers each message of a stream in capitals
"""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from tests.harness.wire import PATIENCE, eventually

SERVICE = "test.Service"
DETAILS = "no such thing: 100% übel"
BINARY = bytes(range(256))
_LARGE_MESSAGES = [("grpc.max_receive_message_length", -1)]


class GrpcServer:
    def __init__(self, name, certificate=None):
        self.name = name
        self.release = threading.Event()
        self.waiting = []  # the context of each call that has waited for `release`
        self.served = []  # the message of each call of Name
        self._server = grpc.server(ThreadPoolExecutor(16), options=_LARGE_MESSAGES)
        self._server.add_generic_rpc_handlers([self._handlers()])
        if certificate is None:
            self.port = self._server.add_insecure_port("127.0.0.1:0")
        else:
            pair = Path(certificate.key).read_bytes(), Path(certificate.cert).read_bytes()
            credentials = grpc.ssl_server_credentials([pair])
            self.port = self._server.add_secure_port("127.0.0.1:0", credentials)
        self.address = f"{'https://' if certificate else ''}127.0.0.1:{self.port}"
        self._server.start()

    def entry(self):
        """For `backends` in a configuration."""
        return {"name": self.name, "address": self.address, "http2": True}

    def stop(self, grace=None):
        """Returns an event that is set once it has stopped."""
        return self._server.stop(grace)

    def _handlers(self):
        unary = grpc.unary_unary_rpc_method_handler
        answering_many = grpc.unary_stream_rpc_method_handler
        methods = {
            "Echo": unary(lambda message, _: message),
            "Name": unary(self._name),
            "Metadata": unary(self._metadata),
            "Deadline": unary(lambda _, context: b"%f" % context.time_remaining()),
            "Fail": unary(self._fail),
            "Wait": unary(self._wait),
            "Join": grpc.stream_unary_rpc_method_handler(lambda messages, _: b"".join(messages)),
            "Split": answering_many(lambda message, _: iter(message.split())),
            "Break": answering_many(self._break),
            "Watch": answering_many(self._watch),
            "Chat": grpc.stream_stream_rpc_method_handler(lambda each, _: map(bytes.upper, each)),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def _name(self, message, _):
        self.served.append(message)
        return self.name.encode()

    def _metadata(self, _, context):
        context.send_initial_metadata([("before", "1")])
        context.set_trailing_metadata([("after", "2"), ("after", "3"), ("after-bin", BINARY)])
        return json.dumps(list(context.invocation_metadata()), default=bytes.hex).encode()

    def _fail(self, _, context):
        context.set_trailing_metadata([("cause-bin", BINARY)])
        context.abort(grpc.StatusCode.NOT_FOUND, DETAILS)

    def _wait(self, _, context):
        self.waiting.append(context)
        eventually(lambda: self.release.is_set() or not context.is_active())
        return b"released"

    def _break(self, message, context):
        yield message
        context.abort(grpc.StatusCode.ABORTED, DETAILS)

    def _watch(self, message, context):
        yield message
        yield self._wait(message, context)


class GrpcClient:
    def __init__(self, port, ca=None):
        target = f"127.0.0.1:{port}"
        options = [*_LARGE_MESSAGES, ("grpc.enable_http_proxy", 0)]
        options.append(("grpc.use_local_subchannel_pool", 1))  # a connection of its own
        if ca is None:
            self.channel = grpc.insecure_channel(target, options)
        else:
            credentials = grpc.ssl_channel_credentials(Path(ca).read_bytes())
            self.channel = grpc.secure_channel(target, credentials, options)

    def method(self, name, kind="unary_unary"):
        return getattr(self.channel, kind)(f"/{SERVICE}/{name}")

    def call(self, name, message=b"", kind="unary_unary", timeout=PATIENCE, **options):
        return self.method(name, kind)(message, timeout=timeout, **options)

    def failure(self, name, message=b"", **options):
        """The error that a unary call ends with."""
        with pytest.raises(grpc.RpcError) as raised:
            self.call(name, message, **options)
        return raised.value

    def close(self):
        self.channel.close()

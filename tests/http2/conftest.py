"""HTTP/2 and gRPC, which only the native engine has, seen through sockets and real programs."""

import pytest

from tests.conformance.conftest import last_stage, spare_workers, stage  # noqa: F401
from tests.harness import native
from tests.harness.http2_grpc import GrpcClient, GrpcServer


@pytest.fixture(scope="session")
def engine():
    return (str(native.program()),)


@pytest.fixture
def rig_engine(engine):
    return "native"


@pytest.fixture
def grpc_server():
    """Starts servers that the test need not stop."""
    servers = []

    def start(name="A", certificate=None):
        servers.append(GrpcServer(name, certificate))
        return servers[-1]

    yield start
    for server in servers:
        server.stop().wait()


@pytest.fixture
def grpc_client(stage):  # noqa: F811
    """Opens channels to the stage's first listener, which close with the stage's other clients."""
    return lambda ca=None: stage.keep(GrpcClient(stage.ports[0], ca))

"""Idle HTTP/2 connections to backends give way in a shortage, as those of HTTP/1 do."""

from stickylb.settings import Route
from tests.conformance.test_shortages import apart, shortages
from tests.harness.http2 import HTTP2, Server
from tests.harness.namespaces import network
from tests.harness.scarcity import no_port_free_to, unbound
from tests.harness.stage import GET, OK, get

__all__ = ["apart", "network"]


def test_idle_connections_give_up_their_ports_to_requests_that_come_together(network, apart):
    origin = apart.origin()
    pools = {"default": [origin], "a": [(origin, HTTP2)], "b": [(origin, HTTP2)]}
    apart.start(pools=pools, routes=(Route("a", path="/a"), Route("b", path="/b")))
    with no_port_free_to(origin.port) as taken:
        taken.pop().reset()
        taken.pop().reset()
        while origin.was_dialled():
            pass
        clients = [apart.keep(unbound(apart.ports[0])) for _ in range(2)]
        for client, path in zip(clients, (b"/a", b"/b"), strict=True):
            client.send(get(path))
            Server(origin).asked().respond(("content-length", "2"))
            client.through(b"\r\n\r\nok")
        apart.settle()
        with apart.frozen():
            for client in clients:
                client.send(GET)
        for backend in origin.asked(), origin.asked():
            backend.send(OK)
        for client in clients:
            client.expect(OK)
    assert shortages(apart).keys() == {"ports"}

"""Idle HTTP/2 connections to backends give way in a shortage, as those of HTTP/1 do."""

from stickylb.settings import Route
from tests.conformance.test_shortages import apart, shortages
from tests.harness.http2 import HTTP2, Server
from tests.harness.namespaces import network
from tests.harness.scarcity import no_port_free_to, unbound
from tests.harness.stage import GET, OK, get

__all__ = ["apart", "network"]


def test_an_idle_connection_gives_up_its_port(network, apart):
    origin = apart.origin()
    pools = {"default": [origin], "h2": [(origin, HTTP2)]}
    apart.start(pools=pools, routes=(Route("h2", path="/h2"),))
    with no_port_free_to(origin.port) as taken:
        taken.pop().reset()
        while origin.was_dialled():
            pass
        client = apart.keep(unbound(apart.ports[0])).send(get(b"/h2"))
        Server(origin).asked().respond(("content-length", "2"))
        client.through(b"\r\n\r\nok")
        client.send(GET)
        origin.asked().send(OK)
        client.expect(OK)
    assert shortages(apart) == {"ports": 1}

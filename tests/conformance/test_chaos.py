"""Clients and backends that do anything, at any moment, leave nothing open and no traceback."""

import random
from contextlib import suppress

import pytest

from stickylb.settings import Limits, Listener, Timeouts
from tests.harness.stage import CHUNKED, GET, OK, PLAIN, SWITCHED, UPGRADE, closing, post, request

BULK = bytes(300_000)
SAID = [
    *(GET, GET, GET * 40, UPGRADE, request(line=b"HEAD / HTTP/1.0"), post(1), b"a", b"\r\n", BULK),
    *(post(300_000, method=b"PUT") + BULK, post(1 << 30), post(2, b"Expect: 100-continue")),
    *(post(None), b"1\r\na\r\n", b"0\r\n\r\n", GET[:9], GET[9:]),
]
ANSWERED = [
    *(OK, OK, OK, closing(OK), SWITCHED, b"HTTP/1.1 100 Continue\r\n\r\n", OK[:9], OK[9:], BULK),
    *(CHUNKED, b"1\r\na\r\n", b"0\r\n\r\n", b"HTTP/1.1 200 OK\r\n\r\n" + BULK),
]


@pytest.mark.parametrize("seed", range(4))
def test_every_ending_is_accounted_for(stage, authority, seed):
    rng, origins = random.Random(seed), [stage.origin(), stage.origin()]
    stage.start(
        *origins,
        listeners=[PLAIN, Listener("127.0.0.1", 0, (authority.issue("localhost"),))],
        timeouts=Timeouts(response=0.1, idle=0.1),
        limits=Limits(body=rng.choice([None, 400_000])),
    )
    context = authority.client()

    def act(wire, samples):
        with suppress(OSError, ValueError):
            wire.socket.setblocking(False)
            match rng.choices(["send", "read", "close", "reset", "half_close"], [16, 4, 1, 1, 1])[
                0
            ]:
                case "send":
                    wire.socket.send(rng.choice(samples))
                case "read":
                    wire.socket.recv(1 << 20)
                case ending:
                    getattr(wire, ending)()

    def turn(client):
        for origin in origins:
            while origin.was_dialled():
                pass
        for _ in range(rng.randint(1, 3)):
            wires = rng.choice(origins).wires or origins[0].wires
            act(wires[-1], ANSWERED) if wires and rng.random() < 0.6 else act(client, SAID)

    for _ in range(100):
        client = stage.connect(1).secure(context) if rng.random() < 0.3 else stage.connect()
        for _ in range(10):
            with stage.frozen():
                turn(client)
            stage.settle()
        client.close()
    assert {200, 400, 499, 502} <= {line["status"] for line in stage.logged("request")}

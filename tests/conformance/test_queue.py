"""max_requests, and the queue in front of a backend that has it."""

import time

import pytest

from stickylb.ipc.counters import IN_FLIGHT
from stickylb.ipc.messages import Stop
from stickylb.routing.view import Avoidance
from stickylb.settings import Limits, Listener, Queue, Sticky, Timeouts
from tests.harness.stage import GET, OK, PLAIN, closing, forwarded, post, request
from tests.harness.wire import eventually

ONE = {"max_requests": 1}
FULL = 503, "the queue for the backend is full"
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: %b\r\nTransfer-Encoding: chunked\r\n\r\n"


def occupied(stage, *others, **settings):
    """Returns the backend's connection, which has the one slot."""
    stage.start((stage.origin(), ONE), *others, **settings)
    stage.backend = stage.backend[0]
    return stage.ask()[1]


def join(stage, head=GET, source="127.0.0.1", pool="default"):
    before = stage.queued(pool)
    client = stage.connect(source=source).send(head)
    eventually(lambda: stage.queued(pool) == before + 1)
    return client


def named(name):
    return request(line=b"GET /%b HTTP/1.1" % name)


def test_clients_take_turns_and_each_keeps_its_own_order(stage):
    backend = occupied(stage)
    for name in b"a1", b"a2", b"a3", b"b1", b"b2", b"c1":
        join(stage, named(name), f"127.0.0.{name[0]}")
    order = [backend.send(OK).head()[5:7] for _ in range(6)]
    assert order == [b"a1", b"b1", b"c1", b"a2", b"b2", b"a3"]
    assert not stage.backend.was_dialled()


@pytest.mark.parametrize("leave", ["close", "reset"])
def test_a_client_that_hangs_up_leaves_the_queue_and_is_never_sent(stage, leave):
    backend = occupied(stage)
    gone, _ = join(stage, named(b"gone")), join(stage)
    getattr(gone, leave)()
    eventually(lambda: stage.queued() == 1)
    backend.send(OK).expect(forwarded(GET))


@pytest.mark.parametrize("end", ["answers", "closes", "stays silent"])
def test_a_request_whose_client_hangs_up_keeps_its_slot_until_the_backend_is_done(stage, end):
    origin, patience = stage.origin(), 1 if end == "stays silent" else 60
    client = stage.start((origin, ONE), timeouts=Timeouts(response=patience)).connect().send(GET)
    backend = origin.asked()
    client.close()
    assert backend.rest() == b""
    stage.connect().send(named(b"next"))
    if end != "stays silent":
        eventually(lambda: stage.queued() == 1)
        backend.send(OK) if end == "answers" else backend.close()
    origin.accept().expect(forwarded(named(b"next")))


def test_a_hang_up_is_noticed_behind_a_body_that_is_not_being_read(stage):
    occupied(stage)
    client = join(stage, post(10**9))
    stage.fill(client)
    client.close()
    eventually(lambda: stage.queued() == 0)


def test_a_body_that_comes_during_the_wait_crosses_whole(stage):
    backend, body = occupied(stage), bytes(range(256)) * 400
    client = join(stage, post(len(body)) + body[:10])
    stage.feed(client, [body[10:70_000], body[70_000:]])
    backend.send(OK).expect(forwarded(post(len(body))) + body).send(OK)
    client.expect(OK)


def test_a_request_is_refused_at_the_queues_timeout(stage):
    occupied(stage, queue=Queue(timeout=0.2))
    client = stage.connect().send(GET)
    assert client.refusal() == (503, "the backend had no free slot in time")
    assert (stage.queued(), stage.refusals()) == (0, {"queue_timeout": 1})


def test_with_no_queue_a_request_is_served_or_refused_at_once(stage):
    backend = occupied(stage, queue=Queue(size=0))
    assert stage.connect().send(GET).refusal() == FULL
    backend.send(OK)
    eventually(lambda: stage.count(IN_FLIGHT) == 0)
    stage.connect().send(GET)
    backend.expect(forwarded(GET))


def test_a_full_queue_refuses_the_latest_of_the_client_with_the_most(stage):
    occupied(stage, queue=Queue(size=3))
    _, latest, _ = join(stage), join(stage), join(stage, source="127.0.0.2")
    stage.connect(source="127.0.0.3").send(GET)
    assert latest.refusal() == FULL
    assert stage.connect(source="127.0.0.4").send(GET).refusal() == FULL
    assert (stage.queued(), stage.refusals()) == (3, {"queue_full": 2})


def test_the_queue_has_a_bound_in_bytes(stage):
    occupied(stage, limits=Limits(head=1 << 20))
    heavy = request(*[b"A: " + b"a" * 250_000] * 4)
    clients = [join(stage, heavy) for _ in range((128 << 20) // (2 * len(heavy)))]
    assert stage.connect().send(heavy).refusal() == FULL
    assert stage.queued() == len(clients)


@pytest.mark.parametrize(
    ("kind", "frees"),
    [
        (b"text/event-stream", True),
        (b"Text/Event-Stream; charset=utf-8", True),
        (b"text/html", False),
    ],
)
def test_only_an_event_stream_gives_its_slot_back_before_it_ends(stage, kind, frees):
    backend = occupied(stage)
    join(stage)
    stage.feed(backend, [STREAM % kind])
    assert stage.queued() == (not frees)
    backend.send(b"0\r\n\r\n")
    eventually(lambda: stage.count(IN_FLIGHT) == 1 and stage.queued() == 0)
    join(stage)  # the stream's end has freed no second slot


def test_a_tcp_connection_needs_no_slot(stage):
    occupied(stage, listeners=[PLAIN, Listener("127.0.0.1", 0, tcp="default")])
    stage.connect(1).send(b"raw")
    stage.backend.accept().expect(b"raw")


def test_a_tcp_connection_that_is_being_dialled_needs_none_either(stage):
    silent, tcp = stage.unresponsive(), Listener("127.0.0.1", 0, tcp="default")
    stage.start((silent, ONE), listeners=[PLAIN, tcp], timeouts=Timeouts(connect=60)).connect(1)
    eventually(lambda: stage.count(IN_FLIGHT) == 1)
    client = stage.connect().send(GET)
    eventually(lambda: stage.count(IN_FLIGHT) == 2)
    client.close()
    silent.close()


def test_a_long_wait_does_not_use_up_the_time_for_failing_over(stage):
    dead, alive = [stage.origin(listening=False) for _ in range(2)], stage.origin()
    backend = occupied(stage, *dead, alive, timeouts=Timeouts(connect=0.1))
    client = join(stage)
    time.sleep(0.4)
    stage.backend.socket.close()
    backend.send(closing(OK))
    alive.asked().send(OK)
    client.expect(OK)


def test_a_backend_that_fails_quickly_does_not_take_the_whole_line(stage):
    failing, slow = stage.origin(), stage.origin()
    stage.start((failing, ONE), (slow, ONE), sticky=Sticky("none"))
    for _ in range(2):
        stage.connect().send(GET)
    backend, _ = failing.asked(), slow.asked()
    for _ in range(10):
        join(stage)
    error = OK.replace(b"200 OK", b"500 No")
    for _ in range(6):  # by now it rests for seconds
        backend.send(error).head()
    backend.send(error)
    eventually(lambda: stage.count(IN_FLIGHT) == 1)
    assert stage.queued() == 4


def test_a_stop_tells_those_who_still_wait_to_try_again(last_stage):
    occupied(last_stage, timeouts=Timeouts(shutdown=0.5))
    client = join(last_stage, post(0))
    last_stage.worker.send(Stop(at_once=False))
    head = client.head()
    assert head.startswith(b"HTTP/1.1 503 ")
    assert b"\r\nRetry-After: " in head


def test_a_request_that_fails_over_waits_for_the_next_backends_slot(stage):
    dead, second = stage.origin(listening=False), stage.origin()
    stage.start(dead, (second, ONE)).connect().send(GET)
    backend, client = second.asked(), join(stage)
    assert stage.count(IN_FLIGHT, "A") == 0
    backend.send(OK).expect(forwarded(GET)).send(OK)
    client.expect(OK)


@pytest.mark.parametrize("change", [{"state": "down", "released": True}, {"draining": True}])
def test_those_who_wait_go_where_they_would_now_be_sent(stage, change):
    occupied(stage, other := stage.origin())
    client = join(stage)
    assert not other.was_dialled()
    stage.change((stage.backend, ONE | change), other)
    other.asked().send(OK)
    client.expect(OK)


def test_those_who_wait_are_refused_when_their_pool_goes(stage):
    occupied(stage)
    client = join(stage)
    stage.change(pools={"another": [stage.origin()]})
    assert client.refusal() == (503, "there is no backend")
    assert stage.refusals() == {"no_backend": 1}


def test_an_unbound_request_takes_a_free_slot_at_a_full_backend_but_not_at_a_backup(stage):
    full, backup = stage.origin(), stage.origin()
    others = (full, ONE | {"avoided": Avoidance("full")}), (backup, ONE | {"backup": True})
    occupied(stage, *others, sticky=Sticky("none"))
    assert not full.was_dialled()
    stage.connect().send(GET)
    full.asked()
    join(stage)
    assert not backup.was_dialled()

"""What a worker tells control of its requests, and what it does about a backend's condition."""

import pytest

from stickylb.ipc.messages import Traffic
from stickylb.routing.layout import address_key
from stickylb.routing.view import Avoidance
from stickylb.settings import Timeouts
from tests.harness.stage import GET, OK, SWITCHED, UPGRADE, post
from tests.harness.wire import eventually


def news(stage, wanted):
    while True:
        for activity in stage.told(Traffic).backends:
            if wanted(activity):
                return activity


def test_any_status_is_an_answer(stage):
    client, backend = stage.start().ask()
    backend.send(OK.replace(b"200 OK", b"500 No"))
    client.head()
    activity = news(stage, lambda each: each.answered)
    assert (activity.backend, activity.heard, activity.failures) == ("A", activity.answered, ())


def test_a_tunnels_bytes_are_a_sign_of_life_but_no_answer(stage):
    _, backend = stage.start().ask(UPGRADE)
    backend.send(SWITCHED)
    opened = news(stage, lambda each: each.answered)

    def later_reports():
        backend.send(b"data")
        reports = (each for each in stage.worker.messages if isinstance(each, Traffic))
        return [a for each in reports for a in each.backends if a.heard > opened.heard]

    assert eventually(later_reports)[0].answered == opened.answered


@pytest.mark.parametrize("fault", ["reset", "timeout"])
def test_a_failure_names_its_client_by_a_hash(stage, fault):
    stage.start(timeouts=Timeouts(response=0.2 if fault == "timeout" else 60))
    clients = []
    for source in "127.0.0.2", "127.0.0.2", "127.0.0.3":
        stage.connect(source=source).send(post(0))
        backend = stage.backend.asked()
        if fault == "reset":
            backend.reset()
        (failure,) = news(stage, lambda each: each.failures).failures
        assert failure.proven
        clients.append(failure.client)
    assert clients[0] == clients[1] != clients[2]


def test_a_request_counts_against_the_first_backend_that_it_fails_at_and_no_other(stage):
    first, second = stage.origin(), stage.origin()
    client = stage.start(first, second).connect().send(GET)
    first.asked().reset()
    second.asked().reset()
    client.refusal()
    stage.connect().send(GET)
    first.asked().reset()
    second.asked().send(OK)
    reports = []
    news(stage, lambda each: reports.append(each) or each.answered)
    assert {each.backend for each in reports if each.failures} == {"A"}


@pytest.mark.parametrize("is_open", [True, False])
def test_a_gate_lets_in_the_positions_that_it_is_open_to(stage, is_open):
    position = address_key(bytes([127, 0, 0, 1]), 32, 64, "stickylb").position
    gate = Avoidance("failing", 5, (5 - is_open - position) % 100)
    gated, other = stage.origin(), stage.origin()
    stage.start((gated, {"avoided": gate}), other).connect().send(GET)
    (gated if is_open else other).asked()
    assert not (other if is_open else gated).was_dialled()

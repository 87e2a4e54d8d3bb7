"""The checks, on histories that are doctored to break one guarantee or to come close."""

from dataclasses import replace

import pytest

from tests.chaos.checks import CHECKS, breaches
from tests.chaos.cookies import NAMED, explain_cookie_moves
from tests.chaos.history import (
    AILMENTS,
    BALANCERS,
    BY_ADDRESS,
    BY_HEADER,
    BY_OUR_COOKIE,
    GRACE,
    LEARNING,
    MAX_REQUESTS,
    QUEUE_TIMEOUT,
    RENEWALS,
    Death,
    Delivery,
    Fault,
    History,
    Request,
    Survey,
)
from tests.chaos.moves import explain_moves
from tests.chaos.schedule import DURATIONS, OVERLOADS, schedule

CLIENT = "127.1.0.1"
ALIVE = dict.fromkeys(BALANCERS, "alive")


def history_of(visits, *faults):
    """A visit is "TIME BACKEND [BALANCER [KIND]]", and a fault "START END KIND: SUBJECTS"."""
    history = History()
    for text in faults:
        head, _, subjects = text.partition(":")
        start, end, kind = head.split(" ", 2)
        history.faults.append(Fault(float(start), float(end), kind, tuple(subjects.split())))
    for number, visit in enumerate(visits.split(","), 1):
        time, backend, balancer, kind = [
            *(words := visit.split()),
            *["lb-1", "post"][len(words) - 2 :],
        ]
        stamp = {"backend": backend, "client": CLIENT, "number": number, "count": number}
        history.requests.append(
            Request(CLIENT, number, kind, balancer, float(time), stamps=[stamp])
        )
        history.deliveries.append(Delivery(float(time) + 0.01, **stamp))
    digests, routes = dict.fromkeys(BALANCERS, "d"), {CLIENT: dict.fromkeys(BALANCERS, "A")}
    history.surveys = [Survey(5.0, digests, dict.fromkeys(BALANCERS, ALIVE), routes)]
    return history


def broken(history):
    return [CHECKS[title].__name__ for title in breaches(history)]


@pytest.fixture
def history():
    history = history_of("1 A, 2 A", "0 1 reload")
    assert broken(history) == []
    return history


@pytest.mark.parametrize("field", ["client", "number", "backend", "count"])
def test_an_answer_that_is_not_the_requests_own(history, field):
    history.requests[0].stamps[0][field] = 2
    assert broken(history) == ["own_responses"]


def test_a_true_answer_to_another_request(history):
    history.requests[0].stamps = history.requests[1].stamps
    assert broken(history) == ["own_responses"]


@pytest.mark.parametrize("kind", ["post", "work"])
def test_only_a_post_must_not_arrive_twice(history, kind):
    history.requests[0].kind = kind
    history.deliveries.append(history.deliveries[0]._replace(count=3))
    assert broken(history) == ["single_posts"]
    history.requests[0].kind = "count"
    assert broken(history) == []


def test_a_body_may_be_cut_only_visibly(history):
    history.requests[0].intact = False
    assert broken(history) == ["whole_bodies"]
    history.requests[0].error, history.requests[0].ended = "ConnectionResetError", 1.5
    history.faults.append(Fault(1.4, 2, "kill backend", ("A",)))
    assert broken(history) == []


@pytest.mark.parametrize(
    "change",
    [
        {"time": 11.1},
        {"digests": {"lb-1": "d", "lb-2": "d", "lb-3": "e"}},
        {"members": dict.fromkeys(BALANCERS, ALIVE | {"lb-2": "dead"})},
        {"routes": {CLIENT: {"lb-1": "A", "lb-2": "B", "lb-3": "A"}}},
    ],
)
def test_late_or_no_agreement(history, change):
    history.surveys = [history.surveys[0]._replace(**change)]
    assert broken(history) == ["agreement"]


def test_a_failure_after_the_faults(history):
    history.last_round = [Request(CLIENT, 3, "count", "lb-1", 9.0, error="502")]
    assert broken(history) == ["service"]


def test_a_traceback(history):
    history.logs["lb-2"] = '{"error": "Traceback (most recent call last)"}'
    assert broken(history) == ["clean_logs"]


KILLED, FROZEN = "10 20 kill backend: A", "10 20 freeze backend: A"
ISOLATED, CUT = "10 20 isolate: lb-1", "10 20 cut path: lb-1 A"
AWAY_AS_A_LEFT = "5 15 restart balancer: lb-1", "6 7 remove backend: A", "12 13 add backend: A"
IN_PLACE = [f"10 20 {kind}: {name}" for kind in RENEWALS for name in BALANCERS]
GRACE_OVER = 10.5 + GRACE


@pytest.mark.parametrize(
    ("visits", "faults", "moves"),
    [
        ("1 A, 11 B, 21 A", [KILLED], {"failover": 1}),
        ("1 A, 11 B lb-1 websocket, 40 B", [KILLED], {"failover": 1}),
        (f"1 A, {GRACE_OVER} B, 40 B", [FROZEN], {"down": 1}),
        ("1 A, 24.5 B, 40 B", [KILLED, "21 23 freeze backend: A"], {"down": 1}),
        ("1 A, 12 B, 40 B", [FROZEN, "2 3 remove backend: A"], {"left": 1}),
        ("1 A, 11 B, 12 A lb-2", [CUT, ISOLATED], {"no path": 1}),
        ("1 A, 15 B, 30 B", [ISOLATED, "4 9 freeze backend: A"], {"partition": 1}),
        ("11 A, 13 B lb-2, 30 A", [ISOLATED], {"partition": 1}),
        ("8 A, 16 B, 30 A", [ISOLATED, "9.5 15 kill balancer: lb-1"], {"partition": 1}),
        ("1 A, 15.5 B", [ISOLATED, *AWAY_AS_A_LEFT], {"partition": 1}),
        ("6 A lb-2, 16 B, 30 A", [ISOLATED, "5 12 freeze balancer: lb-1"], {"partition": 1}),
    ],
)
def test_a_move_with_a_cause(visits, faults, moves):
    assert explain_moves(history_of(visits, *faults)) == (moves, [])


@pytest.mark.parametrize(
    ("visits", "faults"),
    [
        ("1 A, 15 B", []),
        ("1 A, 15 B", ["10 20 kill backend: C"]),
        ("1 A, 15 B", ["10 14.9 kill balancer: lb-1"]),
        ("11 A lb-2, 15 B", ["10 15 freeze balancer: lb-1"]),
        ("1 A, 15 B", ["10 20 reload", "10 20 drain: A", "10 20 remove backend: A"]),
        ("1 A, 15 B", IN_PLACE),
        ("14.9 A, 15 B lb-2", IN_PLACE),
        ("1 A, 11 B", [CUT, *IN_PLACE]),  # a peer that restarts must still carry it
        ("1 A, 9 B", [KILLED]),  # too early
        ("1 A, 25 B", [KILLED]),  # too late
        ("1 A, 25 B", ["2 3 kill backend: A", KILLED]),  # it is only held down for flapping
        ("1 A, 12.5 B", ["10 12 kill backend: A"]),
        ("1 A, 12 B", [FROZEN]),  # within grace
        ("1 A, 11 B, 30 B", ["10 12 kill backend: A"]),  # a failover that stuck
        ("1 A, 15 B, 30 B, 31 A", [KILLED]),  # a second move, at recovery
        ("1 A, 15 B", [CUT]),  # a peer could have carried it
        ("1 A, 11 B lb-2", [CUT, ISOLATED]),  # another balancer's path
        ("1 A, 15 B", [ISOLATED]),  # both sides had its hold
        ("11 A, 13 B lb-2", ["10 20 cut link: lb-1 lb-2"]),  # the third carries holds
        ("1 A, 15 B", [ISOLATED, "2 5 freeze backend: A"]),  # up again before they parted
        ("1 A, 26 B", [KILLED, "24 30 freeze backend: A"]),  # it rose, so `grace` began again
        ("11 A, 30 B lb-2", [ISOLATED]),  # long healed
        ("1 A, 17 B", [ISOLATED, *AWAY_AS_A_LEFT]),  # it has reloaded by now
        ("1 A, 16 B", [ISOLATED, "11 15 kill balancer: lb-1"]),  # the hold was on its disk
    ],
)
def test_a_move_without_one(visits, faults):
    history = history_of(visits, *faults)
    assert explain_moves(history)[0]["none"] == 1
    assert broken(history) == ["explained_moves"]


@pytest.mark.parametrize(("restarted", "cause"), [(11, "partition"), (8, "none")])
def test_a_balancer_that_is_stopped_before_it_can_reload_forgets_a_backend(restarted, cause):
    faults = f"5 {restarted} restart in place by API: lb-1", "11 15 restart balancer: lb-1"
    history = history_of("1 A, 16 B", ISOLATED, "6 7 remove backend: A", *faults)
    assert explain_moves(history)[0] == {cause: 1}


def test_a_request_that_waited_at_a_frozen_backend_is_no_move_back():
    history = history_of("1 A, 11 A, 15 B, 30 B", FROZEN)
    history.deliveries[1] = history.deliveries[1]._replace(time=20.0)
    assert explain_moves(history) == ({"down": 1}, [])


@pytest.mark.parametrize(
    ("error", "delivered", "faults", "excused"),
    [
        ("ConnectionResetError", True, [], False),
        ("ConnectionResetError", True, IN_PLACE, False),
        ("ConnectionRefusedError", False, IN_PLACE, False),
        ("502", False, [*IN_PLACE, "10 20 reload", "10 20 drain: A", ISOLATED], False),
        ("ConnectionRefusedError", False, ["10 20 kill balancer: lb-1"], True),
        ("ConnectionRefusedError", False, ["10 20 kill balancer: lb-2"], False),
        ("ConnectionRefusedError", False, ["5 9 kill balancer: lb-1"], False),
        ("ConnectionResetError", True, ["15.4 15.9 kill worker: lb-1"], True),
        ("ConnectionResetError", True, ["16 16.5 kill worker: lb-1"], False),
        ("IncompleteReadError", True, [KILLED], True),
        ("IncompleteReadError", True, ["10 20 kill backend: B"], False),
        ("IncompleteReadError", False, [KILLED], False),  # its balancer owed it an answer
        ("502", False, [KILLED], True),
        ("502", True, [CUT], True),
        ("502", True, ["10 20 cut path: lb-2 A"], False),
    ],
)
def test_a_request_may_fail_only_for_a_cause(error, delivered, faults, excused):
    history = history_of("15 A", *faults)
    (request,) = history.requests
    request.error, request.ended, request.stamps = error, 15.5, []
    history.deliveries *= delivered
    assert broken(history) == ["unexplained_failures"] * (not excused)


@pytest.mark.parametrize(
    ("faults", "excused"),
    [
        ([], False),
        (IN_PLACE, False),
        ([*IN_PLACE, "10 20 cut link: lb-1 lb-2"], False),
        (["10 20 kill balancer: lb-3"], False),
        (["2 9 kill balancer: lb-1"], False),
        (["10 20 kill balancer: lb-1"], True),
        (["7 9 restart balancer: lb-1", "6 14.9 freeze balancer: lb-2"], True),
        ([ISOLATED], True),
    ],
)
def test_a_balancer_may_be_called_dead_only_for_a_cause(faults, excused):
    history = history_of("1 A", *faults)
    history.deaths = [Death(15.0, observer="lb-2", member="lb-1")]
    assert broken(history) == ["unexplained_deaths"] * (not excused)


def learned(visits, *faults, pool=BY_HEADER):
    """The first visit's backend issues a key, which the others carry."""
    history = history_of(visits, *faults)
    first, *others = history.requests
    first.pool, first.given = pool, f"{history.deliveries[0].backend}-0123456789abcdef"
    for request in others:
        request.pool, request.key = pool, first.given
    return history


@pytest.mark.parametrize("pool", LEARNING)
@pytest.mark.parametrize(
    ("visits", "faults", "lost"),
    [
        ("1 A, 1.02 A lb-2", [], False),
        ("1 A, 1.02 B lb-2", [], True),
        ("11 A, 11.02 B lb-2", [ISOLATED], False),
        ("1 A, 11 B lb-2", [ISOLATED], True),
        ("11 A, 11.02 B lb-2", ["10 20 cut link: lb-1 lb-2"], True),
        ("11 A, 11.02 B lb-2", ["10 20 freeze balancer: lb-3"], True),
        ("11 A, 11.2 B lb-2", ["11.1 20 kill balancer: lb-1"], True),
        ("11 E, 11.02 B lb-2", ["10.9 11.5 add backend: E"], True),
    ],
)
def test_a_learned_session_that_goes_elsewhere(pool, visits, faults, lost):
    assert broken(learned(visits, *faults, pool=pool)) == ["kept_learned_sessions"] * lost


def test_a_learned_session_begins_where_its_key_was_issued_and_not_where_it_was_first_tried():
    history = learned("1 A lb-1 count, 2 B")
    history.deliveries.append(history.deliveries[0]._replace(time=1.005, backend="B"))
    assert broken(history) == ["kept_learned_sessions"]


@pytest.mark.parametrize(("began", "lost"), [(27.5, True), (28.5, False)])
def test_a_hold_that_is_two_seconds_old_must_outlast_every_balancer(began, lost):
    visits = f"{began} A, 34 B"
    for history, check in (
        (history_of(visits), "explained_moves"),
        (learned(visits), "kept_learned_sessions"),
    ):
        history.blackout = Fault(30, 33, "kill every balancer", ())
        assert broken(history) == [check] * lost


@pytest.mark.parametrize(
    ("faults", "cause"),
    [
        (["9 12 isolate: lb-1", "10.5 13 kill balancer: lb-1"], "unsaved"),
        (["9 14 isolate: lb-1", "13 15 kill balancer: lb-1"], "none"),  # it was on its disk
        (["10.5 13 kill balancer: lb-1"], "none"),  # its peers had it
    ],
)
def test_a_hold_whose_balancer_is_killed_with_no_peer_to_tell(faults, cause):
    assert explain_moves(history_of("10 A, 30 B", *faults))[0] == {cause: 1}


def test_a_lost_key_goes_on_following_the_ring_but_an_address_gets_a_new_hold():
    visits, faults = "10 A, 20 B, 30 C", ("9 12 isolate: lb-1", "10.5 13 kill balancer: lb-1")
    assert explain_moves(learned(visits, *faults))[0] == {"unsaved": 2}
    assert explain_moves(history_of(visits, *faults))[0] == {"unsaved": 1, "none": 1}


def test_a_key_that_never_reaches_its_client():
    history = learned("1 A")
    history.requests[0].given = None
    assert broken(history) == ["given_keys"]


def test_a_key_in_a_log_or_in_a_file():
    in_log, in_file = learned("1 A"), learned("1 A")
    key = in_log.requests[0].given
    in_log.logs["lb-1"], in_file.files["holds.bin"] = f"unknown key {key}", b"\0" + key.encode()
    assert broken(in_log) == broken(in_file) == ["secret_keys"]


COOKIE_FOR = {name: value for value, name in NAMED.items()}


def with_cookie(visit, *faults, sent="A", given=None):
    history = history_of(visit, *faults)
    (request,) = history.requests
    request.pool, request.key = BY_OUR_COOKIE, COOKIE_FOR.get(sent)
    request.given = COOKIE_FOR.get(given)
    return history


LEFT, JOINED = "2 3 remove backend: A", "12 12.6 add backend: A"


@pytest.mark.parametrize(
    ("visit", "faults", "given", "cause"),
    [
        ("11 B", [KILLED], None, "failover"),
        ("11 B lb-1 websocket", [KILLED], "B", "failover"),
        (f"{GRACE_OVER} B", [KILLED], "B", "down"),
        ("16 B", [LEFT, ISOLATED, "11 15 kill balancer: lb-1"], "B", "forgotten"),
        ("15 B", [JOINED, "11 15 kill balancer: lb-1"], "B", "unheard"),
        ("11 B", [], None, "none"),
        ("11 B", [KILLED], "B", "none"),  # a failover must leave the cookie alone
        ("15 B", [ISOLATED], None, "none"),
        ("16 B", [ISOLATED, "11 15 kill balancer: lb-1"], "B", "none"),
        ("16 B", [LEFT, "11 15 kill balancer: lb-1"], "B", "none"),  # its peers knew of A
        ("12.3 B", [JOINED], "B", "none"),
        ("15 B", [JOINED, "11 15 freeze balancer: lb-1"], "B", "none"),
    ],
)
def test_a_request_that_does_not_follow_our_cookie(visit, faults, given, cause):
    history = with_cookie(visit, *faults, given=given)
    assert explain_cookie_moves(history)[0] == {cause: 1}
    assert broken(history) == ["honoured_cookies"] * (cause == "none")


@pytest.mark.parametrize(
    ("given", "checks"), [("A", []), ("B", ["wrong_cookies"]), (None, ["missing_cookies"])]
)
def test_a_newcomer_must_get_the_cookie_of_the_backend_that_served_it(given, checks):
    assert broken(with_cookie("1 A", sent=None, given=given)) == checks


SLOW, HANGS, RESETS = (f"10 20 {kind} backend: A" for kind in ("slow", "hang", "reset"))
BURST = "10 20 burst: lb-1 default"


@pytest.mark.parametrize(
    ("visit", "faults", "cause"),
    [
        ("19 B", [SLOW], "none"),
        ("19 B", [BURST], "none"),
        ("19 B", [SLOW, BURST], "none"),
        ("13.9 B", [HANGS], "none"),  # within grace
        ("13.9 B", [RESETS], "none"),  # A was not even tried
        ("19 B", ["10 20 hang backend: C", "10 20 reset backend: B"], "none"),
        (f"{GRACE_OVER} B", [HANGS], "failing"),
        (f"{GRACE_OVER} B", [RESETS], "failing"),
    ],
)
def test_a_session_of_each_kind_leaves_a_backend_that_runs_on(visit, faults, cause):
    for history, explain, check in (
        (history_of(f"1 A, {visit}", *faults), explain_moves, "explained_moves"),
        (learned(f"1 A, {visit}", *faults), explain_moves, "kept_learned_sessions"),
        (with_cookie(visit, *faults, given="B"), explain_cookie_moves, "honoured_cookies"),
    ):
        assert explain(history)[0] == {cause: 1}
        assert broken(history) == [check] * (cause == "none")


def tried_first(history, index, backend):
    """That request reached `backend` before the one that answered it."""
    delivery = history.deliveries[index]
    history.deliveries.append(delivery._replace(time=delivery.time - 0.005, backend=backend))
    return history


@pytest.mark.parametrize(
    ("visits", "fault", "moves"),
    [
        ("1 A, 11 B lb-1 count, 12 A", RESETS, {"failover": 1}),
        ("1 A, 11 B lb-1 count, 12 B", RESETS, {"failover": 1, "none": 1}),
        ("1 A, 11 B lb-1 websocket, 12 B", RESETS, {"failover": 1}),
        ("1 A, 11 B lb-1 count", HANGS, {"none": 1}),
        ("1 A, 11 B lb-1 count", SLOW, {"none": 1}),
    ],
)
def test_within_grace_only_a_request_that_was_reset_goes_on_to_another(visits, fault, moves):
    assert explain_moves(tried_first(history_of(visits, fault), 1, "A"))[0] == moves


@pytest.mark.parametrize(("opened", "lost"), [(20, True), (24, False)])
def test_a_websocket_that_fails_over_moves_its_session_when_it_opens(opened, lost):
    history = tried_first(history_of("1 A, 19 B lb-1 websocket, 23 A, 25 B", RESETS), 1, "A")
    history.requests[1].answered = opened
    history.requests.append(Request("other", 1, "count", "lb-2", 20.1, stamps=[{"backend": "A"}]))
    history.requests[-1].ended = 20.2
    assert explain_moves(history)[0]["none"] == lost


@pytest.mark.parametrize(("given", "checks"), [(None, []), ("B", ["honoured_cookies"])])
def test_a_reset_within_grace_must_leave_our_cookie_alone(given, checks):
    history = with_cookie("11 B lb-1 count", RESETS, given=given)
    assert broken(tried_first(history, 0, "A")) == checks


@pytest.mark.parametrize(
    ("pool", "faults", "cause"),
    [
        (BY_ADDRESS, [], "none"),
        (BY_HEADER, [], "failing"),
        (BY_ADDRESS, ["21.2 25 kill balancer: lb-2"], "failing"),  # it may have told nobody
    ],
)
def test_one_answer_in_the_pool_ends_the_excuse_of_a_failing_backend(pool, faults, cause):
    history = history_of("1 A, 30 B", HANGS, *faults)
    answered = Request("other", 1, "count", "lb-2", 21, stamps=[{"backend": "A"}], pool=pool)
    history.requests.append(replace(answered, ended=21.1))
    assert explain_moves(history)[0] == {cause: 1}


def test_a_client_is_a_newcomer_only_until_its_first_answer():
    history = history_of("11 A, 12 B, 13 C", HANGS)
    history.requests[0].stamps = []
    assert explain_moves(history)[0] == {"none": 1}


@pytest.mark.parametrize(("answered", "lost"), [(8, True), (11, False)])
def test_a_learned_session_begins_when_its_client_gets_the_key(answered, lost):
    history = learned("7 A lb-2, 12 B", ISOLATED)
    history.requests[0].answered = answered
    assert broken(history) == ["kept_learned_sessions"] * lost


def failed(error, *faults, delivered=False, waited=0.5, **fields):
    history = history_of("15 A", *faults)
    fields = {"error": error, "ended": 15 + waited, "stamps": [], "retry_after": "1"} | fields
    history.requests = [replace(history.requests[0], **fields)]
    history.capped, history.deliveries = True, history.deliveries * delivered
    return history


@pytest.mark.parametrize(
    ("history", "excused"),
    [
        (failed("504", HANGS, delivered=True), True),
        (failed("TimeoutError", HANGS, delivered=True), True),
        (failed("502", RESETS, delivered=True), True),
        (failed("502", RESETS), False),
        (failed("504", "15.2 20 hang backend: A", delivered=True), False),
        (failed("504", "10 20 hang backend: B", delivered=True), False),
        (failed("ConnectionResetError", RESETS, delivered=True), False),  # it was owed a 502
        (failed("504", SLOW, BURST, delivered=True), False),
        (failed("ConnectionResetError", SLOW, BURST, kind="work"), False),
        (failed("503"), False),
        (failed("503", SLOW), True),
        (failed("503", HANGS), True),
        (failed("503", RESETS), False),
        (failed("503", "2 9 hang backend: A", "2 13 slow backend: B"), False),
        (replace(failed("503", SLOW, HANGS, BURST, kind="work"), capped=False), False),
        (failed("503", BURST, kind="work"), True),
        (failed("503", BURST), False),  # a bystander was kept out of the queue
        (failed("503", BURST, waited=QUEUE_TIMEOUT), True),
    ],
)
def test_what_overload_may_cost_a_request(history, excused):
    assert broken(history) == ["unexplained_failures"] * (not excused)


@pytest.mark.parametrize("status", ["429", "503"])
@pytest.mark.parametrize("retry_after", [None, "", "0", "1.5", "soon"])
def test_a_refusal_that_does_not_say_when_to_try_again(status, retry_after):
    history = failed(status, "10 20 freeze balancer: lb-1", retry_after=retry_after)
    assert broken(history) == ["timed_refusals"]


@pytest.mark.parametrize(
    ("last", "capped", "exceeded"),
    [
        ("1.5 A", True, True),
        ("1.5 A", False, False),
        ("2.1 A", True, False),
        ("1.5 A lb-2", True, False),
    ],
)
def test_one_request_more_than_the_cap(last, capped, exceeded):
    history = history_of(", ".join([*["1 A"] * MAX_REQUESTS, last]))
    history.capped = capped
    for request in history.requests:
        request.stamps[0]["took"] = 1.0
    assert broken(history) == ["exceeded_caps"] * exceeded


def test_a_request_that_is_counted_for_ever(history):
    history.leftovers = ["lb-1 has 1 in_flight for A in the pool default"]
    assert broken(history) == ["freed_slots"]


@pytest.mark.parametrize(("cut", "excused"), [("lb-1 B", True), ("lb-2 B", False)])
def test_a_request_that_was_reset_may_be_refused_for_a_fault_of_another_backend(cut, excused):
    history = failed("503", RESETS, f"10 20 cut path: {cut}", delivered=True)
    assert broken(history) == ["unexplained_failures"] * (not excused)


def test_at_most_two_backends_fail_at_once_and_each_has_one_fault_of_its_process():
    own = "kill backend", "freeze backend", *AILMENTS
    for seed in range(20):
        faults = [fault for fault in schedule(seed, 60) if fault.kind in own]
        for now in (fault.start for fault in faults):
            active = [fault for fault in faults if fault.start <= now < fault.end]
            assert len({fault.subjects for fault in active}) == len(active)
            assert sum(fault.kind != "slow backend" for fault in active) <= 2


def test_a_seed_fixes_its_schedule_and_every_kind_of_fault_occurs():
    assert schedule(1, 20) == schedule(1, 20) != schedule(2, 20)
    faults = [fault for seed in range(5) for fault in schedule(seed, 20)]
    assert {fault.kind for fault in faults} == DURATIONS.keys() | OVERLOADS.keys()
    assert all(0 < fault.start < fault.end <= 20 for fault in faults)

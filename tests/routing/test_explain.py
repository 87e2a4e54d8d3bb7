import pytest

from stickylb.routing.explain import Running, explain
from stickylb.routing.layout import learned_key
from stickylb.routing.plan import router
from stickylb.routing.router import token
from stickylb.routing.view import BackendView, View
from stickylb.settings import Backend, Cookie, Placement, Sticky

CLIENT = "203.0.113.7"  # prefers web-2, web-1, web-3, web-4
FIELDS_BY_STATE = {
    "up": {},
    "down": {"state": "down"},
    "new": {"state": "unknown"},
    "released": {"state": "down", "released": True},
    "forced": {"evicted": True, "released": True},
}


def pool(states="up up up up", **sticky):
    backends = {
        f"web-{i}": BackendView(
            Backend(f"web-{i}", "a:80", draining=state in ("draining", "forced")),
            **FIELDS_BY_STATE.get(state, {}),
        )
        for i, state in enumerate(states.split(), 1)
    }
    learned_by = sticky["by"] if sticky.get("learn") else None
    return router("default", View(Placement(), Sticky(**sticky), backends, learned_by=learned_by))


def running(holds=None, unreachable=()):
    return Running((holds or {}).get, lambda name: "by 3 of 3", unreachable.__contains__)


def test_the_published_example():
    preference = ["web-2", "web-1", "web-3", "web-4"]
    expected = (CLIENT, 2668127088, "web-2", preference, "web-2 owns this address")
    assert explain(pool(), f"[::ffff:{CLIENT}]:443") == expected
    assert explain(pool(), "2001:db8:0:1::77")[:3] == ("2001:db8:0:1::", 2764225055, "web-4")


@pytest.mark.parametrize(
    ("states", "backend", "reason"),
    [
        ("up down up up", "web-1", "is down, by 3 of 3; next is web-1"),
        ("new draining up up", "web-3", "is draining; web-1 has no verdict yet; next is web-3"),
        ("down draining down down", "web-1", "is draining; no backend is usable, so web-1 is"),
    ],
)
def test_it_says_why_the_owner_is_passed_over(states, backend, reason):
    found = explain(pool(states), CLIENT, running=running())
    assert found.backend == backend
    assert found.reason.startswith(f"web-2 owns this address but {reason}")


def test_a_long_walk_is_summed_up():
    last = explain(pool("up " * 6), CLIENT).preference[-1]
    states = " ".join("up" if f"web-{i}" == last else "down" for i in range(1, 7))
    assert explain(pool(states), CLIENT).reason.endswith(f"2 more are not usable; next is {last}")


def test_an_empty_pool():
    assert explain(pool(""), CLIENT)[2:] == (None, [], "the pool has no backends")


@pytest.mark.parametrize(
    ("state", "backend", "reason"),
    [
        ("draining", "web-4", "a hold keeps this session on web-4; without it, web-2 owns"),
        ("released", "web-2", "its hold names web-4, which is down; web-2 owns"),
        ("forced", "web-2", "its hold names web-4, which was drained by force; web-2 owns"),
        ("", "web-2", "its hold names no backend of the pool; web-2 owns"),
    ],
)
def test_a_hold_wins_while_it_reaches_its_backend(state, backend, reason):
    holds = {2668127088: token("default", "web-4")}
    found = explain(pool(f"up up up {state}", hold=60), CLIENT, running=running(holds))
    assert (found.backend, found.reason) == (backend, f"{reason} this address")


def test_cookies():
    cookies = pool(by="cookie")
    assert explain(cookies, f"{token('default', 'web-3'):016x}").backend == "web-3"
    assert explain(cookies, "0" * 16).backend is None
    assert "at random" in explain(cookies, CLIENT).reason
    assert "at random" not in explain(pool(by="cookie", cookie=Cookie(place="ip")), CLIENT).reason


@pytest.mark.parametrize(("by", "key"), [("ip", "alice"), ("cookie", "alice"), ("query:user", "")])
def test_a_key_of_the_wrong_kind_is_refused(by, key):
    with pytest.raises(ValueError, match="IP address"):
        explain(pool(by=by), key)


def test_a_named_key_is_hashed_as_it_stands():
    found = explain(pool(by="header:x-user"), "alice")
    assert (found.key, found.reason) == ("alice", f"{found.backend} owns this key")


def test_a_value_that_looks_like_an_address_is_a_key_unless_it_is_said_to_be_an_address():
    headers, value = pool(by="header:x-user"), "2001:db8:0:1::77"
    assert explain(headers, value).key == explain(headers, value, "key").key == value
    assert explain(headers, value, "address")[:3] == ("2001:db8:0:1::", 2764225055, "web-4")
    with pytest.raises(ValueError, match="no other key"):
        explain(pool(), CLIENT, "key")


@pytest.mark.parametrize(
    "sticky",
    [
        {"by": "cookie"},
        {"by": "none", "place": "least_requests"},
        {"by": "header:k", "learn": True},
    ],
)
def test_an_address_does_not_decide_where_chance_or_load_does(sticky):
    found = explain(pool(**sticky), CLIENT)
    assert (found.backend, found.reason.startswith("an address does not decide")) == (None, True)


def test_a_hold_on_a_backend_that_cannot_be_reached_names_the_one_that_serves():
    known = running({2668127088: token("default", "web-4")}, unreachable=["web-4"])
    found = explain(pool("up up up down", hold=60), CLIENT, running=known)
    assert found.backend == "web-2"
    assert found.reason.startswith("its hold names web-4, which cannot be reached")


def test_a_learned_key_is_found_by_its_hold_and_is_never_repeated():
    learning = pool(by="cookie:SID", learn=True, hold=60)
    known = running({learned_key("s3cret"): token("default", "web-3")})
    answers = [explain(learning, text, running=known) for text in ("s3cret", 'a=1; SID="s3cret"')]
    assert [each.backend for each in answers] == ["web-3", "web-3"]
    answers += [explain(learning, "s3cret", running=running()), explain(learning, "s3cret")]
    assert answers[2].reason.startswith("this key is unknown")
    assert answers[3].backend is None
    assert "s3cret" not in str(answers)


def test_a_path_stands_for_the_key_in_it():
    rooms = pool(by="path:/rooms/{key}")
    assert explain(rooms, "/rooms/zo%C3%AB/ws?x=1") == explain(rooms, "zoë")
    assert explain(rooms, "/rooms/%ff").key.isascii()
    with pytest.raises(ValueError, match="address decides"):
        explain(rooms, "/lobby")

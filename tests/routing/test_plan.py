from functools import partial

import pytest
from msgspec.structs import replace

from stickylb.cluster.union import overridden
from stickylb.routing.explain import explain
from stickylb.routing.plan import Present, as_written, changes, future, plan, router
from stickylb.routing.view import BackendView
from stickylb.settings import Backend, Cookie, Discovery, Placement, Pool, Sticky

HOLD = Sticky(hold=60)
COOKIE = Sticky(by="cookie")


def pool(names="ABCD", weight=1, **settings):
    backends = tuple(Backend(name, f"{name.lower()}:80", weight) for name in names)
    return Pool(backends, **{"ring": Placement(500), **settings})


def now(written, down="", **live):
    view = as_written(written)
    states = {
        n: BackendView(s.backend, "down" if n in down else "up") for n, s in view.backends.items()
    }
    return Present(replace(view, backends=states), **live)


def overrides(**wanted):
    return {name: partial(overridden, name, wanted=fields) for name, fields in wanted.items()}


@pytest.mark.parametrize(
    ("new", "exact", "warning"),
    [
        (pool(), True, None),
        (pool("ABCDE"), True, None),
        (pool("ABC"), True, None),
        (pool("ABCd"), True, "D is renamed to d"),
        (pool("ABCE"), True, "join and leave at once"),
        (pool(weight=3), True, "all gain or lose together"),
        (pool("ABCDEFGHIJ"), True, "most clients move"),
        (pool(ring=Placement(100)), True, "ring.vnodes changes from 500 to 100"),
        (pool(ring=Placement(layout="nginx")), False, "ring.layout changes"),
        (pool(sticky=Sticky(ipv4_prefix=24)), False, "ipv4_prefix changes from 32 to 24"),
        (pool(sticky=Sticky(ipv6_prefix=48)), True, "75% of IPv6 clients"),
        (pool(sticky=Sticky(by="cookie", cookie=Cookie(place="ip"))), True, None),
    ],
)
def test_the_figure_is_what_clients_see_and_a_reshuffle_is_explained(new, exact, warning):
    found = plan("p", now(pool()), new)
    before, after = router("p", as_written(pool())), router("p", as_written(new))
    clients = [f"10.{i // 250}.{i % 250}.7" for i in range(2000)]
    moved = sum(explain(before, c).backend != explain(after, c).backend for c in clients)
    assert found.moved == pytest.approx(moved / len(clients), abs=0.035)
    assert found.least <= found.moved + 1e-9
    assert found.exact == exact
    assert [warning in each for each in found.warnings] == [True] * bool(warning)


def test_another_kind_of_key_is_an_expectation():
    found = plan("p", now(pool()), pool(sticky=Sticky(by="header:x-user")))
    assert (found.exact, round(found.moved, 2)) == (False, 0.75)
    assert "sticky.by changes from ip to header:x-user" in found.warnings[0]


def test_a_death_moves_only_that_backends_share():
    found = plan("p", now(pool()), None, ["B"])
    assert {source for source, _ in found.moves.flows} == {"B"}
    assert found.moved == pytest.approx(found.moves.before["B"]) == found.least
    with pytest.raises(ValueError, match="no backend 'Z'"):
        plan("p", now(pool()), None, ["Z"])


def test_losing_every_backend_is_not_a_plan_that_moves_nobody():
    found = plan("p", now(pool()), None, "ABCD")
    assert (found.moved, found.warnings) == (1, ["no backend would be usable"])


def test_a_new_address_under_an_old_name_is_pointed_out():
    found = plan("p", now(pool("A")), replace(pool(), backends=(Backend("A", "z:80"),)))
    assert found.moved == 0
    assert "A moves from a:80 to z:80" in found.warnings[0]


def test_a_verdict_goes_with_the_address():
    assert plan("p", now(pool(), down="D"), pool("ABC")).moved == 0
    states = {n: s.state for n, s in future(now(pool(), down="CD"), pool("ACdE")).backends.items()}
    assert states == {"A": "up", "C": "down", "d": "down", "E": "up"}


def test_overrides_beat_the_new_file():
    present = now(pool("ABE"), overrides=overrides(C={"removed": True}, E={"address": "e:80"}))
    found = plan("p", present, pool("ABC"))
    assert (found.moved, set(found.moves.after)) == (0, {"A", "B", "E"})
    assert "an override of C beats the new file" in found.warnings[0]
    assert not changes(present, pool("ABC"))
    assert changes(present, pool("ABD"))


def test_what_dns_found_stays_while_its_entry_does():
    discovered = Backend("10.0.0.1:80", "10.0.0.1:80", source="app:80")
    present = now(replace(pool(), backends=(*pool("A").backends, discovered)))
    kept = pool("A", discoveries=(Discovery("app:80", weight=3),))
    assert plan("p", present, kept).moves.after["10.0.0.1:80"] == pytest.approx(0.75, abs=0.05)
    other = plan("p", present, pool("A", discoveries=(Discovery("other:80"),)))
    assert other.moves.after == {"A": 1}
    assert "dns other:80 is not looked up" in other.warnings[-1]


def test_held_sessions_stay_unless_their_backend_dies_or_the_holds_end():
    present = now(pool(sticky=HOLD), held={"A": 10, "B": 20, "C": 30, "D": 40})

    def fate(new, dead=()):
        sessions = plan("p", present, new, dead).sessions
        return sessions.pinned_by, sessions.moved_share, sessions.kept_share, sessions.lingering

    fifth = pytest.approx(0.2, abs=0.04)
    assert fate(pool("ABCDE", sticky=HOLD)) == ("hold", 0, fifth, [])
    assert fate(pool("ABC", sticky=HOLD)) == ("hold", 0, 0.4, ["D"])
    assert fate(None, "D") == ("hold", 0.4, 0, [])
    assert fate(pool("ABCDE")) == (None, fifth, 0, [])
    assert fate(pool(sticky=HOLD, ring=Placement(layout="nginx")))[:2] == ("hold", 0)
    assert fate(pool(sticky=replace(HOLD, ipv4_prefix=24)))[0] is None
    assert plan("p", now(pool()), pool("ABCDE", sticky=HOLD)).sessions is None


def test_the_sessions_of_a_backend_that_is_down_do_not_count_as_kept():
    present = now(pool(sticky=HOLD), down="A", held={"A": 60, "B": 40})
    assert plan("p", present, None, "B").sessions[1:3] == (0.4, 0)


def test_cookies_keep_sessions_for_as_long_as_they_keep_their_name():
    present = now(pool(sticky=COOKIE))
    assert plan("p", present, pool("ABCDE", sticky=COOKIE)).sessions[:2] == ("cookie", 0)
    renamed = plan("p", present, pool(sticky=replace(COOKIE, cookie=Cookie("other"))))
    assert renamed.sessions[:2] == (None, pytest.approx(0.75, abs=0.01))


def test_sessions_stay_as_a_pool_takes_up_learning_and_then_our_cookie():
    learning = replace(HOLD, by="cookie:SID", learn=True)

    def fate(old, new):
        return plan("p", now(pool(sticky=old)), pool(sticky=new)).sessions[:2]

    assert fate(HOLD, learning) == ("hold", 0)
    assert fate(COOKIE, learning) == ("cookie", 0)
    assert fate(learning, COOKIE) == ("hold", 0)
    assert fate(HOLD, replace(learning, ipv4_prefix=24))[0] is None
    assert fate(HOLD, replace(learning, learn=False))[0] is None


def test_learned_sessions_stay_through_a_join_and_a_change_of_placement():
    learning = Sticky(by="header:k", learn=True, hold=60)
    present = now(pool("ABC", sticky=learning), held={"A": 10, "B": 10, "C": 10})
    found = plan("p", present, pool(sticky=learning.placing("least_sessions")))
    assert (found.exact, found.warnings, found.sessions[:2]) == (True, [], ("hold", 0))


@pytest.mark.parametrize(
    ("was", "will_be", "warning"),
    [
        ({"by": "header:k", "learn": True}, {"by": "header:k"}, "miss their sessions"),
        ({"by": "cookie"}, {"by": "cookie:SID", "learn": True}, "sticky.by changes"),
        ({"by": "path:/a/{key}"}, {"by": "path:/{key}"}, "sticky.by changes"),
        ({"by": "ip"}, {"by": "none"}, "shares of requests"),
    ],
)
def test_a_plan_warns_of_a_change_to_any_kind_of_key(was, will_be, warning):
    old, new = (pool(sticky=Sticky(hold=60, **each)) for each in (was, will_be))
    found = plan("p", now(old), new)
    assert (found.exact, any(warning in each for each in found.warnings)) == (False, True)

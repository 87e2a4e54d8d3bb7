"""The keys of `sticky` that go together, and what pools inherit of them."""

from stickylb.config import warnings
from stickylb.settings import Cookie, Sticky


def pools(load, top, **own):
    sections = ", ".join(f"{n}: {{backends: [b:80], sticky: {{{s}}}}}" for n, s in own.items())
    routes = ", ".join(f"{{path: /{name}, pool: {name}}}" for name in own)
    settings = load(f"sticky: {{{top}}}\npools: {{{sections}}}\nroutes: [{routes}]")
    return {name: pool.sticky for name, pool in settings.pools.items()}


def test_a_pool_goes_without_what_it_inherits_and_cannot_use(load):
    top = "by: cookie:SID, learn: true, hold: 1m, place: least_sessions"
    assert pools(load, top, same="", address="by: ip", ours="by: cookie", plain="learn: no") == {
        "same": Sticky("cookie:SID", hold=60, learn=True, place="least_sessions"),
        "address": Sticky(hold=60),
        "ours": Sticky("cookie", hold=60),
        "plain": Sticky("cookie:SID", hold=60),
    }


def test_the_top_level_may_leave_it_to_its_pools_to_complete_it(load):
    found = pools(load, "learn: true, place: least_requests", a="by: header:K, hold: 1m")
    assert found == {"a": Sticky("header:k", hold=60, learn=True, place="least_requests")}


def test_both_spellings_of_place_are_one_setting_and_the_pools_own_wins(load):
    by_ip = Sticky("cookie", Cookie(place="ip"))
    assert pools(load, "by: cookie, place: ip", a="", b="cookie: {place: random}") == {
        "a": by_ip,
        "b": Sticky("cookie"),
    }
    assert pools(load, "by: cookie, cookie: {place: random}", a="place: IP") == {"a": by_ip}


def test_the_kind_of_key_has_no_letter_case_but_a_cookies_name_and_a_path_do(load):
    found = pools(load, "", a="by: Cookie:JSessionId", b="by: 'PATH: /Rooms/{KEY}/'", c="by: None")
    assert [each.by for each in found.values()] == [
        "cookie:JSessionId",
        "path:/Rooms/{key}",
        "none",
    ]


def test_two_pools_that_learn_one_key_from_the_same_backends_are_doubted(load):
    def doubts(address):
        top = "backends: [a:80]\nsticky: {by: cookie:SID, learn: true, hold: 1m}\n"
        ws = f"pools: {{ws: {{backends: [{address}]}}}}\nroutes: [{{path: /ws, pool: ws}}]"
        return list(warnings.about(load(top + ws)))

    (doubt,) = doubts("a:80")
    assert (doubt.startswith("pools default and ws both learn"), doubts("b:80")) == (True, [])

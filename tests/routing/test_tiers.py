"""The router's tiers and gates, over seeded pools in every mix of states."""

from collections import Counter
from random import Random

import pytest
from msgspec.structs import replace

from stickylb.routing import moves, plan
from stickylb.routing.explain import explain
from stickylb.routing.ring import SIZE
from stickylb.routing.view import Avoidance, BackendView, View
from stickylb.settings import Backend, Placement, Sticky

CLIENT = "203.0.113.7"  # prefers web-2, web-1, web-3, web-4
seeds = pytest.mark.parametrize("seed", range(10))


def router(backends, vnodes=64):
    return plan.router("p", View(Placement(vnodes), Sticky(), backends))


def member(name, avoided=None, state="up", **fields):
    return BackendView(Backend(name, "a:80", **fields), state, avoided=avoided)


def any_pool(rng):
    def one(name):
        state = rng.choice(["up"] * 6 + ["down", "unknown"])
        failing = Avoidance("failing", 5, rng.randrange(0, 100, 5))
        warming = Avoidance("warming", rng.randrange(5, 100, 5))
        avoided = rng.choice([None, None, failing, warming, Avoidance("busy"), Avoidance("full")])
        fields = {"draining": rng.random() < 0.1, "backup": rng.random() < 0.3}
        weight = rng.choice([1.0, 2.0])
        return member(name, avoided if state == "up" else None, state, weight=weight, **fields)

    return {name: one(name) for name in "ABCDEF"[: rng.randint(1, 6)]}


def cases(seed):
    """Pools, each with its router and some positions."""
    rng = Random(seed)
    for _ in range(25):
        backends = any_pool(rng)
        yield backends, router(backends), [rng.randrange(SIZE) for _ in range(60)]


def cause(of):
    return of.avoided.cause if of.avoided else None


@seeds
def test_the_order_has_each_backend_once_and_begins_with_the_first(seed):
    for backends, ours, positions in cases(seed):
        for position in positions:
            order = list(ours.order(position))
            assert sorted(order) == sorted(backends)
            assert ours.first(position) == order[0]
            assert list(ours.order(position, order[-1])) == [order[-1], *order[:-1]]


@seeds
def test_no_backup_precedes_a_usable_primary_that_is_not_failing(seed):
    for backends, ours, positions in cases(seed):
        sound = {n for n, b in backends.items() if b.usable and cause(b) != "failing"}
        for position in positions:
            order = [backends[name].backend for name in ours.order(position)]
            backups = [each.backup for each in order if each.backup or each.name in sound]
            assert backups == sorted(backups)


@seeds
def test_raising_a_gate_moves_clients_only_to_that_backend(seed):
    moved = 0
    for backends, before, positions in cases(seed):
        for name, each in backends.items():
            if cause(each) != "warming" or name not in before.gates:
                continue
            steps = [Avoidance("warming", min(99, each.avoided.percent + 20))]
            # Once it is warm, full backends that served for want of any other are passed over.
            steps += [None] * all(backends[other].avoided is None for other in before.eligible)
            for raised in steps:
                after = router(backends | {name: replace(each, avoided=raised)})
                for position in positions:
                    assert after.first(position) in (before.first(position), name)
                    moved += after.first(position) != before.first(position)
    assert moved


def test_backends_that_are_all_warming_have_no_gates():
    ours = router({n: member(n, Avoidance("warming", p)) for n, p in (("A", 5), ("B", 95))})
    assert (ours.eligible, ours.gates) == ({"A", "B"}, {})


@seeds
def test_the_reported_shares_are_those_that_newcomers_find(seed):
    rng, samples = Random(seed), 5000
    for _ in range(4):
        ours = router(backends := any_pool(rng), vnodes=2048)
        found = Counter(ours.first(rng.randrange(SIZE)) for _ in range(samples))
        ungated = moves.shares(ours)
        reported = {name: ours.share_of(name, ungated.get(name, 0.0)) for name in backends}
        assert sum(reported.values()) == pytest.approx(1)
        assert reported == pytest.approx({n: found[n] / samples for n in backends}, abs=0.03)


def test_the_trickle_tries_every_position_once_in_a_round():
    tried = Counter()
    for offset in range(0, 100, 5):
        ours = router({"A": member("A"), "B": member("B", Avoidance("failing", 5, offset))})
        tried.update(position for position in range(100) if "B" in ours.first_tier(position))
    assert tried == Counter(range(100))


@seeds
def test_explain_names_the_backend_and_why_the_owner_is_passed_over(seed):
    for backends, ours, positions in cases(seed):
        for number in positions[:10]:
            found = explain(ours, f"10.0.{number % 256}.{number // 256 % 256}")
            owner, chosen = backends[found.preference[0]], backends[found.backend]
            assert found.backend == ours.first(found.position)
            if owner is not chosen and owner.usable:
                held_back = owner.backend.backup and not ours.eligible & backups_of(backends)
                why = "a backup" if held_back else cause(owner) or "a backup"
                assert f"{owner.backend.name} owns this address but is {why}" in found.reason


def backups_of(backends):
    return {name for name, each in backends.items() if each.backend.backup}


def web(**changed):
    backends = {f"web-{n}": member(f"web-{n}", **changed.get(f"web{n}", {})) for n in range(1, 5)}
    return router(backends, vnodes=4096)


@pytest.mark.parametrize(
    ("owner", "reason"),
    [
        ({"avoided": Avoidance("busy")}, "is busy: its probes time out"),
        ({"avoided": Avoidance("failing", 5)}, "is failing: requests to it get no answer"),
        ({"avoided": Avoidance("full")}, "is full: it has reached sticky.max_load"),
        ({"avoided": Avoidance("warming", 40)}, "is warming up, and takes 40% of its share"),
        ({"backup": True}, "is a backup; next is web-1"),
    ],
)
def test_explain_gives_the_reason(owner, reason):
    found = explain(web(web2=owner), CLIENT)
    assert found.backend == "web-1"
    assert found.reason.startswith(f"web-2 owns this address but {reason}")


@pytest.mark.parametrize(
    ("others", "reason"),
    [
        ({"state": "down"}, "no other backend is usable"),
        ({"avoided": Avoidance("failing", 5)}, "every usable backend that is not one is failing"),
    ],
)
def test_explain_says_why_a_backup_serves(others, reason):
    found = explain(web(web1=others, web2={"backup": True}, web3=others, web4=others), CLIENT)
    assert found.reason == f"web-2 owns this address, and is a backup; {reason}"

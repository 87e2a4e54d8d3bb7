"""The faults that a seed stands for. They overlap, but spare one balancer and three backends."""

from itertools import permutations
from random import Random

from tests.chaos.history import AILMENTS, BACKENDS, BALANCERS, OUTAGES, POOLS, RENEWALS, Fault

# The least and the most seconds before each kind is undone.
DURATIONS = {
    "kill backend": (0.2, 7),
    "freeze backend": (1, 9),
    "drain": (2, 8),
    "kill balancer": (0.2, 8),
    "restart balancer": (0.2, 2),
    "freeze balancer": (1, 9),
    "kill worker": (0.5, 0.5),
    **dict.fromkeys(RENEWALS, (2, 2)),  # a guess, as each ends when the balancer has done it
    "isolate": (2, 11),
    "cut link": (2, 9),
    "cut path": (3, 9),
    "reload": (0.6, 0.6),
    "add backend": (0.6, 0.6),
    "remove backend": (0.6, 0.6),
}
APART = 0.4, 1.8
# These come on top, from a deck of their own. Each can last long enough for `grace` to run out.
OVERLOADS = {
    "slow backend": (3, 14),
    "hang backend": (1, 14),
    "reset backend": (1, 9),
    "burst": (1, 8),
}
OVERLOADS_APART = 1, 6
_UNFIT = "kill backend", "freeze backend", "drain", "hang backend", "reset backend"


def is_capped(seed):
    return seed % 2 == 1


def schedule(seed, seconds, overload_only=False):
    faults = [] if overload_only else _failures(seed, seconds)
    rng, deck, now = Random(f"overloads {seed}"), [], 2.0
    while now < seconds - 1:
        deck = deck or rng.sample(sorted(OVERLOADS), len(OVERLOADS))
        kind = deck.pop()
        end = min(seconds, now + rng.uniform(*OVERLOADS[kind]))
        if choices := _overloaded(kind, [f for f in faults if f.start < end and now < f.end]):
            faults.append(Fault(now, end, kind, rng.choice(choices)))
            now += rng.uniform(*OVERLOADS_APART)
        else:
            now += 0.1
    return sorted(faults)


def _overloaded(kind, meanwhile):
    if kind == "burst":
        if any(fault.kind == kind for fault in meanwhile):
            return []
        away = {fault.subjects for fault in meanwhile if fault.kind in OUTAGES}
        return [(name, pool) for name in BALANCERS if (name,) not in away for pool in POOLS]
    unfit = [fault for fault in meanwhile if fault.kind in _UNFIT]
    if kind in _UNFIT and any(a.start <= b.start < a.end for a, b in permutations(unfit, 2)):
        return []
    taken = {fault.subjects for fault in meanwhile if fault.kind in (*_UNFIT, *AILMENTS)}
    return [(name,) for name in BACKENDS if (name,) not in taken]


def _failures(seed, seconds):
    """Kinds are dealt from a shuffled deck, so that a run has nearly all of them."""
    rng, faults, deck, listed = Random(seed), [], [], set(BACKENDS[:-1])
    now = 2.0  # by when the first clients are under way
    while now < seconds - 1:
        deck = deck or rng.sample(sorted(DURATIONS), len(DURATIONS))
        kind = deck.pop()
        if choices := _subjects(kind, [f for f in faults if f.end > now], listed):
            end = min(seconds, now + rng.uniform(*DURATIONS[kind]))
            faults.append(Fault(now, end, kind, rng.choice(choices)))
            if kind in ("add backend", "remove backend"):
                listed ^= set(faults[-1].subjects)
            now += rng.uniform(*APART)
    return faults


def _subjects(kind, active, listed):
    def free(names, *kinds):
        busy = {name for fault in active if fault.kind in kinds for name in fault.subjects}
        return [(name,) for name in names if name not in busy] if len(busy) < 2 else []

    match kind:
        case "kill backend" | "freeze backend" | "drain":
            return free(BACKENDS, "kill backend", "freeze backend", "drain")
        case "kill balancer" | "restart balancer" | "freeze balancer" | "kill worker":
            return free(BALANCERS, *OUTAGES)
        case _ if kind in RENEWALS:
            return free(BALANCERS, *OUTAGES, *RENEWALS)
        case "isolate":
            return free(BALANCERS, "isolate")
        case "cut link":
            return [(a, b) for a in BALANCERS for b in BALANCERS if a < b]
        case "cut path" if not any(fault.kind == kind for fault in active):
            return [(a, b) for a in BALANCERS for b in sorted(listed)]
        case "add backend":
            return [(name,) for name in BACKENDS if name not in listed]
        case "remove backend" if len(listed) > 3:
            return [(name,) for name in sorted(listed)]
        case "reload":
            return [()]
    return []

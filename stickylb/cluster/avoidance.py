"""Which backends newcomers avoid, given the conditions in a pool's verdicts.

When every backend is in trouble, the cause is the load or something that they share, and closing
one backend only adds to the others' load. So Busy and Failing together close at most half of the
usable backends.
"""

from collections.abc import Callable, Mapping

from stickylb.cluster.records import Conditions
from stickylb.health.conditions import TRICKLE
from stickylb.routing.view import Avoidance, View


def in_force(
    view: View, unwell: Mapping[str, Conditions], is_overdue: Callable[[str], bool]
) -> dict[str, Avoidance]:
    """`unwell` has the backends that have a condition. `is_overdue` says whether a backend has been
    failing for `grace`."""
    # Without holds or cookies, a client that is turned away may be in the middle of a session.
    knows_newcomers = view.pins or view.sticky.by == "none"
    usable = {name for name, backend in view.backends.items() if backend.usable}
    failing = [
        name
        for name, each in unwell.items()
        if each.failing and (knows_newcomers or is_overdue(name))
    ]
    busy = [name for name, v in unwell.items() if v.busy and knows_newcomers and not v.failing]
    worst_first = sorted(failing, key=lambda name: (not unwell[name].proven, name)) + sorted(busy)
    closed = [name for name in worst_first if name in usable][: len(usable) // 2]
    # A failing backend that is draining may release its sessions, if they have somewhere to go.
    if usable.difference(failing):
        closed += [name for name in failing if name not in usable]

    found = {}
    for name, each in unwell.items():
        if name in closed and each.failing:
            found[name] = Avoidance("failing", TRICKLE, each.trial)
        elif name in closed:
            found[name] = Avoidance("busy")
        elif name in usable and each.full and view.sticky.max_load and knows_newcomers:
            found[name] = Avoidance("full")
        elif name in usable and each.admits < 100 and view.sticky.slow_start:
            found[name] = Avoidance("warming", max(1, each.admits))
    return found

"""How many clients go where, and how many a change moves: exact, from arc lengths."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple, TypeVar

from stickylb.routing.ring import SIZE, arcs, stretches
from stickylb.routing.router import Router
from stickylb.routing.steps import Steps, batches, finish

_Cause = TypeVar("_Cause")
_Stretch = tuple[int, tuple[str, str]]  # its length, and its owners before and after
# The batches are small, because an arc spans many points when most backends are down.
_ARCS_AT_ONCE = 64


class Moves(NamedTuple):
    """Shares of all clients, from 0 to 1."""

    before: dict[str, float]
    after: dict[str, float]
    flows: dict[tuple[str, str], float]  # (from, to)

    @property
    def moved(self) -> float:
        return sum(self.flows.values())

    @property
    def least(self) -> float:
        """The least share that any scheme must move to reach the same shares."""
        if not self.after:
            return 0.0
        return sum(max(0.0, share - self.after.get(name, 0)) for name, share in self.before.items())


def shares(router: Router) -> dict[str, float]:
    """The share of newcomers that each backend gets. One that gets none is left out."""
    return finish(shares_in_steps(router))


def shares_in_steps(router: Router) -> Steps[dict[str, float]]:
    lengths = dict.fromkeys(router.eligible, 0)
    previous = -1
    for batch in batches(arcs(router.ring, router.eligible), _ARCS_AT_ONCE):
        for end, owner in batch:
            lengths[owner] += end - previous
            previous = end
        yield
    return _fractions(lengths)


def moves(old: Router, new: Router) -> Moves:
    """What moves between two routers that give a client the same position."""
    if not (old.eligible and new.eligible):
        return Moves(shares(old), shares(new), {})
    lengths: Counter[tuple[str, str]] = Counter()
    for length, pair in _overlay(arcs(old.ring, old.eligible), arcs(new.ring, new.eligible)):
        lengths[pair] += length
    before: Counter[str] = Counter()
    after: Counter[str] = Counter()
    for (source, target), length in lengths.items():
        before[source] += length
        after[target] += length
    return Moves(_fractions(before), _fractions(after), _flows(lengths))


def moves_by_cause(
    changed: Collection[str],
    old: Router,
    new: Router,
    before: Mapping[str, float],
    cause: Callable[[str, str], _Cause],
) -> Steps[tuple[dict[str, float], dict[_Cause, float]]]:
    """The new shares, and the flows of `moves` summed by the `cause` of their two backends.

    Only the `changed` backends may differ, and `before` is `shares(old)`. The flows themselves are
    not kept, as 1,000 backends can have a million.
    """
    if not (old.eligible and new.eligible):
        return (yield from shares_in_steps(new)), {}
    after = dict.fromkeys(old.eligible | new.eligible, 0)
    after |= {name: round(share * SIZE) for name, share in before.items()}
    moved: Counter[_Cause] = Counter()
    for batch in batches(_at_stake(changed, old, new), _ARCS_AT_ONCE):
        for length, (source, target) in batch:
            if length and source != target:
                after[source] -= length
                after[target] += length
                moved[cause(source, target)] += length
        yield
    return _fractions(after), {each: length / SIZE for each, length in moved.items()}


def _at_stake(changed: Collection[str], old: Router, new: Router) -> Iterator[_Stretch]:
    """Every stretch that may have changed hands.

    If few backends changed it looks only at their arcs, which can be hundreds of times less work.
    """
    if 8 * len(changed) > len(old.eligible):
        yield from _overlay(arcs(old.ring, old.eligible), arcs(new.ring, new.eligible))
        return
    for name in old.eligible.intersection(changed):
        for length, target in _under(name, old, new):
            yield length, (name, target)
    for name in new.eligible.intersection(changed):
        for length, source in _under(name, new, old):
            yield 0 if source in changed else length, (source, name)


def _under(name: str, ours: Router, other: Router) -> Iterator[tuple[int, str]]:
    """Split the arcs that `name` owns in `ours` by their owners in `other`: (length, owner)."""
    for first, last in stretches(ours.ring, ours.eligible, name):
        for end, owner in arcs(other.ring, other.eligible, first):
            yield min(end, last) - first + 1, owner
            if end >= last:
                break
            first = end + 1


def _flows(lengths: Counter[tuple[str, str]]) -> dict[tuple[str, str], float]:
    return {pair: n / SIZE for pair, n in sorted(lengths.items()) if n and pair[0] != pair[1]}


def reshuffle(old: Router, new: Router) -> Moves:
    """What is expected to move when every client gets a new, unrelated position."""
    before, after = shares(old), shares(new)
    flows = {(a, b): before[a] * after[b] for a in before for b in after if a != b}
    return Moves(before, after, flows)


def reshuffled(before: Mapping[str, float], after: Mapping[str, float]) -> float:
    """The `moved` of a `reshuffle` between these shares, without a flow for each pair."""
    everyone = sum(after.values())
    return sum(share * (everyone - after.get(name, 0)) for name, share in before.items())


def _fractions(lengths: Mapping[str, int]) -> dict[str, float]:
    return {name: length / SIZE for name, length in sorted(lengths.items()) if length}


def _overlay(old: Iterator[tuple[int, str]], new: Iterator[tuple[int, str]]) -> Iterator[_Stretch]:
    """The length and both owners of each stretch between neighbouring points of either ring."""
    previous = -1
    new_end, target = next(new)
    for end, source in old:
        while new_end < end:
            yield new_end - previous, (source, target)
            previous = new_end
            new_end, target = next(new)
        yield end - previous, (source, target)
        previous = end

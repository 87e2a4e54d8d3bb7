"""How many clients go where, and how many a change moves: exact, from arc lengths."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from stickylb.routing.ring import SIZE, arcs, stretches
from stickylb.routing.router import Router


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
        """What any scheme that reaches the same shares must move."""
        if not self.after:
            return 0.0
        return sum(max(0.0, share - self.after.get(name, 0)) for name, share in self.before.items())


def shares(router: Router) -> dict[str, float]:
    """The share of newcomers that each backend gets. One that gets none is left out."""
    lengths: Counter[str] = Counter()
    previous = -1
    for end, owner in arcs(router.ring, router.eligible):
        lengths[owner] += end - previous
        previous = end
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


def moves_of(changed: Collection[str], old: Router, new: Router, before: dict[str, float]) -> Moves:
    """The same as `moves`, if only the `changed` backends differ and `before` is `shares(old)`.

    It looks only at their arcs, which on a large ring is hundreds of times less work.
    """
    if not (old.eligible and new.eligible) or 8 * len(changed) > len(old.eligible):
        return moves(old, new)
    lengths: Counter[tuple[str, str]] = Counter()
    for name in old.eligible.intersection(changed):
        for length, target in _under(name, old, new):
            lengths[name, target] += length
    for name in new.eligible.intersection(changed):
        for length, source in _under(name, new, old):
            lengths[source, name] += 0 if source in changed else length
    after = Counter({name: round(share * SIZE) for name, share in before.items()})
    for (source, target), length in lengths.items():
        after[source] -= length
        after[target] += length
    return Moves(before, _fractions(after), _flows(lengths))


def _under(name: str, ours: Router, other: Router) -> Iterator[tuple[int, str]]:
    """Who owns, by the other router, how much of what `name` owns by ours."""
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


def _fractions(lengths: Counter[str]) -> dict[str, float]:
    return {name: length / SIZE for name, length in sorted(lengths.items()) if length}


def _overlay(
    old: Iterator[tuple[int, str]], new: Iterator[tuple[int, str]]
) -> Iterator[tuple[int, tuple[str, str]]]:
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

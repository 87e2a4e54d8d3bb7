"""The memory in which workers count, and the sums of what they have counted."""

from collections import defaultdict
from collections.abc import Container, Iterable, Set
from itertools import count
from secrets import randbits

from stickylb.control import handover
from stickylb.control.worker_process import Seat
from stickylb.ipc import counters
from stickylb.ipc.counters import Total
from stickylb.ipc.memory import Memory


class Tally:
    def __init__(self, past: handover.Workers | None = None) -> None:
        self.memory = Memory(counters.SIZE, past.counters if past else None)
        self._mapped = self.memory.map()
        self._seats: dict[int, Seat] = {}
        self._of_the_dead: defaultdict[int, Total] = defaultdict(Total)
        for series, (words, codes) in past.of_the_dead.items() if past else ():
            self._of_the_dead[series].words = words
            self._of_the_dead[series].codes.update(codes)
        self.rows = counters.Rows(self._mapped)  # control's own, for workers to read
        ran = self.rows.control_ran
        counters.clear(counters.region(self._mapped, 0))
        self.rows.control_ran = ran
        self.rows.control[counters.SALT] = self.rows.control[counters.SALT] or randbits(32)

    def of_the_dead(self) -> dict[int, tuple[list[int], dict[int, int]]]:
        return {series: (t.words, dict(t.codes)) for series, t in self._of_the_dead.items()}

    def take(self, number: int | None = None) -> Seat:
        number = number or next(n for n in count(1) if n not in self._seats)
        if (size := (number + 1) * counters.SIZE) > len(self._mapped):
            self.memory.resize(size)
            self._mapped = self.memory.map()
            counters.announce_regions(self._mapped)
            self._seats = {each: self._seat(each) for each in self._seats}
        seat = self._seats[number] = self._seat(number)
        return seat

    def _seat(self, number: int) -> Seat:
        return Seat(number, self.memory, counters.region(self._mapped, number))

    def give_back(self, seat: Seat) -> None:
        """Free the seat of a worker that has ended. Its counts stay in the sums."""
        for series, row in counters.read(seat.counters):
            self._of_the_dead[series].add_row(row)
            self._of_the_dead[series].zero_gauges()
        counters.clear(seat.counters)
        self.rows.change_roster()
        del self._seats[seat.number]

    def forget_all_but(self, series: Set[int]) -> None:
        kept = {counters.BALANCER, *series}
        for gone in [each for each in self._of_the_dead if each % counters.QUEUE not in kept]:
            del self._of_the_dead[gone]

    def totals(self, only: Container[int] | None = None) -> defaultdict[int, Total]:
        """The counters of each series, summed over the workers, living and dead."""
        totals: defaultdict[int, Total] = defaultdict(Total)
        for series, total in self._of_the_dead.items():
            totals[series].add(total)
        for seat in self._seats.values():
            for series, row in counters.read(seat.counters):
                if only is None or series in only:
                    totals[series].add_row(row)
        return totals


def carried_by(seat: Seat, gauges: Iterable[int]) -> list[int]:
    rows = [row for series, row in counters.read(seat.counters) if series < counters.QUEUE]
    return [sum(row[gauge] for row in rows) for gauge in gauges]

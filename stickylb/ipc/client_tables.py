"""How much of its limits each client has used, in tables that all workers share.

Each table takes the last 4 MiB of a region of the counters, as 65,536 buckets of eight words. Some
bits of a client's salted hash choose the bucket. Other bits are the client's *tag*, which
identifies it within the bucket.
"""

from mmh3 import mmh3_x64_128_utupledigest as _hash

from stickylb.ipc.counters import HAS_CLIENTS, ROSTER, SALT, TABLE_WORDS, Rows
from stickylb.ipc.sharing import fence

_BUCKET = 8
_START = TABLE_WORDS - _BUCKET  # a mask that turns a hash into the index of a bucket's first word
_COUNT_BITS = 24
_COUNT = (1 << _COUNT_BITS) - 1


class Connections:
    """Counts each client's open connections. Each worker has its own table, so a dead worker's
    counts can be cleared.

    A word has a client's tag in its high bits and the count in its low bits. A client whose bucket
    is full is counted only privately, where other workers cannot see it.
    """

    def __init__(self, rows: Rows) -> None:
        self._rows, self._table = rows, rows.words[-TABLE_WORDS:]
        self._open: dict[bytes, int] = {}
        self._roster, self._others = -1, list[memoryview]()

    def add(self, client: bytes, most: int) -> bool:
        """Count a new connection, unless the client already has `most` over all workers. Return
        whether it was counted."""
        rows, count = self._rows, self._open.get(client, 0) + 1
        if count > most:
            return False
        if not rows.words[HAS_CLIENTS]:
            rows.words[HAS_CLIENTS] = 1
            rows.change_roster()
        start, tag = self._set(client, count)
        fence()
        for table in self._of_others():
            words = table[start : start + _BUCKET]
            count += sum(word & _COUNT for word in words if word >> _COUNT_BITS == tag)
        if count > most:
            self.remove(client)
        return count <= most

    def remove(self, client: bytes) -> None:
        self._set(client, self._open[client] - 1)

    def _set(self, client: bytes, count: int) -> tuple[int, int]:
        """Returns where the client's bucket starts, and its tag."""
        self._open[client] = count
        if not count:
            del self._open[client]
        low, high = _hash(client, self._rows.control[SALT])
        start, tag = low & _START, high >> _COUNT_BITS or 1
        tags = [word >> _COUNT_BITS for word in self._table[start : start + _BUCKET]]
        if tag in tags or 0 in tags:
            at = start + tags.index(tag if tag in tags else 0)
            self._table[at] = tag << _COUNT_BITS | count if count else 0
        return start, tag

    def _of_others(self) -> list[memoryview]:
        rows = self._rows
        if (roster := rows.control[ROSTER]) != self._roster:
            self._roster = roster if rows.follow_seats() else -1
            regions = rows.others.values()
            self._others = [each[-TABLE_WORDS:] for each in regions if each[HAS_CLIENTS]]
        return self._others


class Rates:
    """Rate limits by the generic cell rate algorithm, in one table that every worker writes.

    A bucket has four entries. Each is a tag and the time, in nanoseconds, at which that client has
    its whole burst again. In a full bucket the entry with the earliest time is replaced, so the
    heaviest users stay counted. If two workers admit one client in the same microsecond, the two
    requests may count as one.
    """

    def __init__(self, rows: Rows) -> None:
        self._table, self._salt = rows.control[-TABLE_WORDS:], rows.control[SALT]

    def charge(self, client: bytes, rate: tuple[int, float], now: float) -> float:
        """Count a request, and return zero. If it is over the rate, return instead the seconds
        until one would be allowed."""
        table, time, period = self._table, int(now * 1e9), int(rate[1] * 1e9)
        low, tag = _hash(client, self._salt)
        at = low & _START
        if table[at] != tag:
            at = self._find(at, tag)
        debt = table[at + 1] - time
        if debt < 0:
            debt = 0
        elif debt > period:  # a reload has shortened the period
            debt, table[at + 1] = period, time + period
        debt += period // rate[0]
        if debt > period:
            return (debt - period) / 1e9
        table[at + 1] = time + debt
        return 0.0

    def _find(self, start: int, tag: int) -> int:
        table, pairs = self._table, range(start, start + _BUCKET, 2)
        for at in pairs:
            if table[at] == tag:
                return at
        at = min(pairs, key=lambda each: table[each + 1])
        table[at], table[at + 1] = tag, 0
        return at

"""The table of held sessions: fixed in size, written by one process and read by many.

A session may live in either of two buckets, and is put in the emptier one. That keeps buckets
so even that a table four fifths full still has room, with no hold ever moved or evicted. A
bucket is 32 session numbers and then their 32 holds. A slot whose expiry is zero is
empty.

Readers take no lock. The writer fills in a hold before its session number, so a reader finds
either all of a new hold or none of it.
"""

import math
from array import array
from collections import Counter
from collections.abc import Iterator
from enum import Enum
from itertools import compress, islice
from mmap import mmap
from struct import Struct

# The backend's token, the expiry, when the session began, and how often it has been rebound.
Hold = tuple[int, float, int, int]

_SLOTS = 32
_SESSION = Struct("<I")
_HOLD = Struct("<QdII")
_SESSIONS = Struct(f"<{_SLOTS}I")
_BUCKET = _SESSIONS.size + _SLOTS * _HOLD.size
_NOTHING: Hold = (0, 0.0, 0, 0)
_BUCKETS_PER_SWEEP = 2048
REFRESHES = 4  # how often per `hold` an active session's expiry is pushed back


def table_size(capacity: int) -> int:
    """The bytes that a table of `capacity` holds needs."""
    return (math.ceil(capacity * 1.25 / _SLOTS) + 4) * _BUCKET


def lifetime(hold: float) -> float:
    """How long a hold lasts from a refresh, given that requests until the next go unrecorded."""
    return hold + hold / REFRESHES


class Merge(Enum):
    ADDED = "the session had no hold"
    REFRESHED = "the same hold now lasts longer"
    KNOWN = "nothing changed"
    WON = "it replaced a different hold"
    LOST = "a different hold beats it"
    FULL = "there is no room"


class HoldReader:
    def __init__(self, memory: mmap) -> None:
        self._memory = memory
        self._buckets = len(memory) // _BUCKET

    def get(self, session: int, now: float) -> Hold | None:
        hold = self._find(session)[1]
        return hold if hold[1] > now else None

    def _choices(self, session: int) -> tuple[int, int]:
        return session % self._buckets, (session * 0x9E3779B1 >> 20) % self._buckets

    def _find(self, session: int) -> tuple[int, Hold]:
        """Where the session's hold is, and the hold, which may have expired."""
        memory, needle = self._memory, _SESSION.pack(session)
        for bucket in self._choices(session):
            start = bucket * _BUCKET
            end = start + _SESSIONS.size
            at = memory.find(needle, start, end)
            while at >= 0:
                if not at & 3:  # else the match straddles two neighbours
                    offset = end + (at - start) // 4 * _HOLD.size
                    hold = _HOLD.unpack_from(memory, offset)
                    if hold[1]:
                        return offset, hold
                at = memory.find(needle, at + 1, end)
        return -1, _NOTHING


class HoldTable(HoldReader):
    """The writer's side."""

    def __init__(self, memory: mmap, capacity: int) -> None:
        super().__init__(memory)
        self.capacity = capacity
        self.held: Counter[int] = Counter()  # by token
        self._size = 0
        self._used = array("I", [0]) * self._buckets  # a bit for each slot
        self._earliest = array("d", [math.inf]) * self._buckets  # nothing expires before this

    def __len__(self) -> int:
        return self._size

    def merge(self, session: int, hold: Hold, now: float, slack: float = 0.0) -> Merge:
        """Keep the better of two holds, with the later of their expiries.

        More failovers win, then the older hold, then the higher token. An expiry that is later
        by no more than `slack` is not news.
        """
        offset, old = self._find(session)
        if offset < 0:
            return self._add(session, hold)
        token, expiry, born, failovers = hold
        if old[1] <= now:
            result = Merge.ADDED
        elif (token, born, failovers) == (old[0], old[2], old[3]):
            if expiry <= old[1] + slack:
                return Merge.KNOWN
            result = Merge.REFRESHED
        elif (failovers, -born, token) > (old[3], -old[2], old[0]):
            result = Merge.WON
        else:
            result, (token, _, born, failovers) = Merge.LOST, old
        self._put(offset, _HOLD.pack(token, max(expiry, old[1]), born, failovers))
        if token != old[0]:
            self.held[token] += 1
            self._uncount(old[0])
        return result

    def _add(self, session: int, hold: Hold) -> Merge:
        used = self._used
        bucket, other = self._choices(session)
        if used[other].bit_count() < used[bucket].bit_count():
            bucket = other
        free = ~used[bucket] & used[bucket] + 1
        slot = free.bit_length() - 1
        if slot == _SLOTS or self._size >= self.capacity:
            return Merge.FULL
        self._write(bucket, slot, session, hold)
        used[bucket] |= free
        if hold[1] < self._earliest[bucket]:
            self._earliest[bucket] = hold[1]
        self.held[hold[0]] += 1
        self._size += 1
        return Merge.ADDED

    def sweep(self, now: float) -> None:
        """Free the slots of expired holds, in as many buckets as take a few milliseconds."""
        if not self._size:
            return
        due = compress(range(self._buckets), map(now.__ge__, self._earliest))
        for bucket in islice(due, _BUCKETS_PER_SWEEP):
            earliest = math.inf
            holds = self._memory[bucket * _BUCKET + _SESSIONS.size : (bucket + 1) * _BUCKET]
            for slot, (token, expiry, _, _) in enumerate(_HOLD.iter_unpack(holds)):
                if expiry > now:
                    earliest = min(earliest, expiry)
                elif expiry:
                    self._write(bucket, slot, 0, _NOTHING)
                    self._used[bucket] ^= 1 << slot
                    self._uncount(token)
                    self._size -= 1
            self._earliest[bucket] = earliest

    def __iter__(self) -> Iterator[tuple[int, Hold]]:
        """Every session and its hold. The table may change between steps.

        It takes one from each bucket in turn. Another table that was given whole buckets would
        fill its last ones too early, and refuse holds that it has room for.
        """
        memory, starts = self._memory, range(0, len(self._memory), _BUCKET)
        for slot in range(_SLOTS):
            session_at, hold_at = slot * _SESSION.size, _SESSIONS.size + slot * _HOLD.size
            for start in compress(starts, map((1 << slot).__and__, self._used)):
                (session,) = _SESSION.unpack_from(memory, start + session_at)
                yield session, _HOLD.unpack_from(memory, start + hold_at)

    def _write(self, bucket: int, slot: int, session: int, hold: Hold) -> None:
        start = bucket * _BUCKET
        self._put(start + _SESSIONS.size + slot * _HOLD.size, _HOLD.pack(*hold))
        self._put(start + slot * _SESSION.size, _SESSION.pack(session))

    def _put(self, offset: int, data: bytes) -> None:
        # Not Struct.pack_into, which zeroes its target first, where a reader could see it.
        self._memory[offset : offset + len(data)] = data

    def _uncount(self, token: int) -> None:
        self.held[token] -= 1
        if not self.held[token]:
            del self.held[token]

"""One hold, and its two packed forms. Both are released formats, on the wire and on disk."""

from collections.abc import Iterable
from struct import Struct
from typing import Final, NamedTuple

from stickylb.routing.layout import FIRST_LEARNED_KEY
from stickylb.settings import MAX_HOLD

# The states of a hold, in the order in which it passes through them.
NEW: Final = 0  # the client has not come back, so the hold may be evicted from a full table
RETURNED: Final = 1
# The last two are not counted as sessions.
REPLACED: Final = 2  # the client has a newer key, but may have requests in flight with this one
ENDED: Final = 3  # it is kept only so that a peer's older copy cannot bring the session back

REFRESHES = 4  # how often per `hold` an active session's expiry is pushed back
RECORD = Struct("!QQdIIB")  # the fields of a Hold
_VERSION_1 = Struct("!IQfII")  # key, token, seconds left, born, generation


class Hold(NamedTuple):
    key: int  # a hash of the session's key; never zero
    token: int  # stands for the backend
    expiry: float  # on the monotonic clock of the balancer that has this copy
    born: int  # seconds on the cluster's clock
    generation: int = 0  # rises each time that a balancer replaces the hold on purpose
    state: int = NEW

    @property
    def rank(self) -> tuple[int, int, int]:
        """Of two holds for one key, the one with the greater rank wins everywhere."""
        return self.generation, -self.born, self.token

    def succeeded_by(self, token: int, expiry: float, state: int) -> "Hold":
        return Hold(self.key, token, expiry, self.born, min(self.generation + 1, 2**32 - 1), state)


def lifetime(hold: float) -> float:
    """How long a hold lasts after a refresh. This is more than `hold`, as requests between two
    refreshes are not recorded."""
    return hold + hold / REFRESHES


LONGEST = lifetime(MAX_HOLD)  # the most time that any hold can have left


def pack(holds: Iterable[Hold]) -> bytes:
    return b"".join([RECORD.pack(*hold) for hold in holds])


def from_version_1(packed: bytes) -> bytes:
    """The records of these holds, with expiries on a clock that reads zero now.

    Version 1 does not say whether a client came back, so every hold counts as RETURNED.
    """
    if len(packed) % _VERSION_1.size:
        return b""
    return b"".join(
        [
            RECORD.pack(key or 1, token, left, born, generation, RETURNED)
            for key, token, left, born, generation in _VERSION_1.iter_unpack(packed)
        ]
    )


def to_version_1(records: bytes, now: float) -> bytes:
    """Version 1 has no room for learned keys, so those are left out."""
    return b"".join(
        [
            _VERSION_1.pack(key, token, expiry - now, born, generation)
            for key, token, expiry, born, generation, state in RECORD.iter_unpack(records)
            if key < FIRST_LEARNED_KEY and state != ENDED
        ]
    )

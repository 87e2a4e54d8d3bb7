"""The clock by which holds expire. It stands still while control does not run.

Only control can refresh a hold. If holds expired while control was frozen or restarting, active
users would lose their backends. Control and each worker keep their own copy of this clock.
"""

import math

BEAT_EVERY = 0.2
STALL = 0.6  # a longer gap between control's beats means that it was not running
# Seconds that the clock stays stopped after a stall, while control reads missed visits.
CATCH_UP = 2.0


class HoldClock:
    def __init__(self) -> None:
        self.stopped_at = math.inf  # a hold that had not expired by then still counts
        self.control_is_stalled = False
        self._runs_again_at = 0.0

    def observe(self, now: float, control_ran: float) -> None:
        """`control_ran` is the time of control's last beat, or zero if there has been none."""
        self.control_is_stalled = bool(control_ran) and now - control_ran > STALL
        if self.control_is_stalled:
            self.stopped_at = min(self.stopped_at, control_ran)
            self._runs_again_at = now + CATCH_UP
        elif now >= self._runs_again_at:
            self.stopped_at = math.inf

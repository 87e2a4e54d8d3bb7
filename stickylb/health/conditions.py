"""What one observer concludes about a backend beyond up and down.

Each condition is slow to clear. Newcomers avoid the backend while it lasts, which removes its
cause, so a condition that cleared at once would oscillate.
"""

import math

from stickylb.health.opinion import Result
from stickylb.health.traffic import Failure, Traffic
from stickylb.settings import Health

# Percent of its newcomers that a failing backend still gets, to show if it has recovered.
TRICKLE = 5
_SEVERAL = 3  # clients
_FIRST_QUIET = 1.0  # seconds with no answer before Failing; also lets peers report an answer
_LONGEST_QUIET = 32.0
_RELAPSES_FORGOTTEN = 600.0
_TRIAL_LASTS = 10.0  # seconds until other positions on the ring supply the trickle
_WATCHED_FOR = 10.0  # seconds for which traffic is watched after a probe has timed out
_LONGEST_PATIENCE = 60.0
_FULL_AT_LEAST = 2.0
_CLOSES_AT, _OPENS_AT = 0.9, 0.5  # of the margin between a fair share and `max_load`
_STEP = 5  # percent


class Busy:
    """The backend's probes time out, but it goes on answering requests.

    Busy only excuses a failing opinion, so it ends when the opinion passes again, after `rise` and
    any hold-down.
    """

    def __init__(self, health: Health) -> None:
        self._health = health
        self.excused = False
        self._silent_since = math.inf  # when the present run of timeouts began
        self._timed_out = self._passed = -math.inf  # when a probe last timed out, and last passed
        self._refusals = 0  # probes in a row that failed in some other way

    def probed(self, result: Result, started: float, now: float) -> None:
        self._silent_since = min(self._silent_since, started) if result.silent else math.inf
        self._refusals = 0 if result.passed or result.silent else self._refusals + 1
        if result.silent:
            self._timed_out = now
        elif result.passed:
            self._passed = now

    def adopt(self, now: float) -> None:
        """Start as busy because the verdict says so, as if the backend had just been heard from."""
        self.excused, self._passed = True, now

    def is_watching(self, now: float) -> bool:
        return self.excused or now - self._timed_out < _WATCHED_FOR

    def review(self, probes_pass: bool, heard: float, grace: float, now: float) -> None:
        health = self._health
        patience = max(min(grace, _LONGEST_PATIENCE), 4 * max(health.interval, health.timeout))
        if (
            probes_pass
            or self._refusals >= health.fall
            or now - max(heard, self._passed) > patience
        ):
            self.excused = False
        # What a backend sent just before it froze may be read just after a probe has begun.
        elif heard > self._silent_since + health.timeout / 2:
            self.excused = True


class Failing:
    """The backend's probes pass, but several clients' requests fail, and it answers none.

    One answer clears the condition. After each relapse, the backend must go twice as long without
    an answer before it counts as failing.
    """

    def __init__(self) -> None:
        self.traffic = Traffic()
        self.holds = False
        self.proven = False  # the evidence is firm enough to move the backend's sessions
        self.trial = 0  # the offset of the trickle's gate
        self._suspected = math.inf  # since when
        self._answered = -math.inf  # the last answer that we knew of at the last review
        self._quiet, self._ended = _FIRST_QUIET, -math.inf
        self._next_trial = 0.0
        self._refuses_probes = False

    def adopt(self, proven: bool, trial: int, now: float) -> None:
        """Start as failing because the verdict says so, until the backend answers a request."""
        self.holds, self.proven, self.trial = True, proven, trial
        self._answered, self._suspected, self._next_trial = now, now, now + _TRIAL_LASTS
        self.traffic.add(-math.inf, -math.inf, [Failure(0, now, now, False)])

    @property
    def is_watching(self) -> bool:
        return self._suspected < math.inf

    def probed(self, result: Result, started: float) -> None:
        if result.passed and self._refuses_probes:  # the backend has most likely been restarted
            self.traffic.excuse(started)
        self._refuses_probes = not (result.passed or result.silent)

    def review(self, is_up: bool, now: float) -> None:
        traffic = self.traffic
        traffic.forget_the_old(now)
        if not is_up:
            traffic.excuse(now)
        several = len(traffic.failures) >= _SEVERAL
        # While several clients are failing, only an answer since the suspicion began counts. News
        # of an old answer can come late, and a delayed report makes a known answer seem newer.
        answered = traffic.answered > (self._suspected if several else self._answered)
        self._answered = max(self._answered, traffic.answered)
        if answered or not traffic.failures or not (several or self.holds):
            self._end(now)
        if several and not self._refuses_probes:
            self._suspected = min(self._suspected, now)
            if now - self._ended > _RELAPSES_FORGOTTEN:
                self._quiet = _FIRST_QUIET
            if not self.holds and now - self._suspected >= self._quiet:
                self.holds, self._next_trial = True, now + _TRIAL_LASTS
        if self.holds:
            self.proven = self.proven or self._is_proven()
            if now >= self._next_trial:
                self.trial, self._next_trial = (self.trial + TRICKLE) % 100, now + _TRIAL_LASTS

    def _is_proven(self) -> bool:
        """Whether the failures are firm enough evidence to move the backend's sessions.

        They must come from several addresses, as one client can make many sessions. They must be
        spread over time, as one slow endpoint can fail many requests at once. And the backend must
        have sent nothing since, even on a stream or a tunnel.
        """
        traffic = self.traffic
        sure = [f for f in traffic.failures.values() if f.proven and f.sent > traffic.heard]
        if len({each.address for each in sure}) < _SEVERAL:
            return False
        return max(each.ended for each in sure) - traffic.failing_since >= _FIRST_QUIET

    def _end(self, now: float) -> None:
        if self.holds:
            self._quiet, self._ended = min(2 * self._quiet, _LONGEST_QUIET), now
        self.holds, self.proven, self.trial, self._suspected = False, False, 0, math.inf


class Full:
    """The backend holds `max_load` times its share of the sessions.

    The bound is that of Mirrokni, Thorup and Zadimoghaddam's consistent hashing with bounded loads.
    The backend closes a little short of the bound, as newcomers keep coming while the vote spreads.
    It opens again at half the margin, or at once if it falls below its share.
    """

    def __init__(self) -> None:
        self.holds = False
        self._since = -math.inf

    def review(self, held: int, total: int, share: float, max_load: float, now: float) -> None:
        fair = (total + 1) * share  # counting the next session to be placed
        margin = (held / fair - 1) / max(max_load - 1, 1e-9)
        if not self.holds and margin >= _CLOSES_AT:
            self.holds, self._since = True, now
        elif margin < 0 or (margin < _OPENS_AT and now - self._since >= _FULL_AT_LEAST):
            self.holds = False


class Warming:
    """The backend has just joined or recovered, and gets a growing part of its share."""

    def __init__(self) -> None:
        self.percent = 100
        self._progress, self._reviewed = 1.0, 0.0

    def begin(self, now: float, percent: int = _STEP) -> None:
        self.percent, self._reviewed = percent, now
        self._progress = (percent - _STEP) / (100 - _STEP)

    def review(self, slow_start: float | None, is_held_back: bool, now: float) -> None:
        """Advance the warm-up, which pauses while the backend `is_held_back`."""
        elapsed, self._reviewed = 0 if is_held_back else now - self._reviewed, now
        self._progress = min(1.0, self._progress + elapsed / slow_start) if slow_start else 1.0
        steps = int(self._progress * (100 - _STEP) / _STEP)
        self.percent = max(self.percent, _STEP + steps * _STEP)

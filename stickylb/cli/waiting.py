"""`--wait`: polling until a backend is drained, or up.

Each wait returns None on success. At its deadline it returns what it was still waiting for.
"""

import math
from collections.abc import Callable
from time import monotonic, sleep

from stickylb.cli import text
from stickylb.cli.client import Unavailable, Unknown
from stickylb.cli.errors import Failure
from stickylb.cli.replies import Outcome, Pool

POLL_EVERY = 0.25
LONGEST_OUTAGE = 30.0  # of the admin listener
HOLDS_SPREAD = 0.6  # a new hold takes up to 0.5 s to reach the balancer that we ask
NO_REQUESTS_FOR = 5.0  # unless `sticky.hold` says otherwise
_PROGRESS_EVERY = 1.0  # at most, and only when there is news
_PASSES_EACH = 2  # passed probes needed for each observer, as the first may predate the wait

Poll = Callable[[], Outcome]
# Returns what is still awaited. It gets this poll, and the previous poll if both polls heard from
# every member.
_Judge = Callable[[Outcome, Outcome | None], str | None]


def load(outcome: Outcome) -> str:
    counts = {
        "request": outcome.requests,
        "tunnel": outcome.tunnels,
        "held session": outcome.sessions,
    }
    return ", ".join(text.count(number, noun) for noun, number in counts.items() if number)


def _awaited(outcome: Outcome) -> str:
    """The members that have not confirmed the change, and why."""
    groups = {
        "no answer from": outcome.unanswered,
        "not applied by the workers of": outcome.behind,
        "control is frozen on": outcome.dead_and("frozen"),
    }
    return "; ".join(f"{why} {', '.join(names)}" for why, names in groups.items() if names)


def until_drained(poll: Poll, name: str, pool: Pool, deadline: float) -> str | None:
    cookies = pool.sticky.by == "cookie"
    quiet = 0.0 if pool.sessions is None else HOLDS_SPREAD
    if cookies:
        quiet = pool.sticky.hold or NO_REQUESTS_FOR
        text.note(
            "no table counts cookies, so this waits until there has been "
            f"no request for {text.duration(quiet)}"
        )
    idle_since, unasked = math.inf, ""

    def judge(outcome: Outcome, before: Outcome | None) -> str | None:
        nonlocal idle_since, unasked
        unasked = ", ".join(outcome.dead_and("unreachable"))
        # A balancer that is behind may still describe the backend as it was before the change.
        if outcome.backend and not outcome.backend.draining and not outcome.behind:
            raise Failure(f"somebody has enabled {name}, so it is no longer draining")
        if outcome.silent or load(outcome):
            idle_since = math.inf
            return ", ".join(filter(None, (load(outcome), _awaited(outcome))))
        if before is None or before.served != outcome.served:
            idle_since = math.inf
        idle_since = min(idle_since, monotonic())
        if monotonic() - idle_since >= quiet:
            return None
        return f"not yet idle for {text.duration(quiet)}"

    try:
        remaining = _wait(poll, judge, name, deadline)
    except Unknown:
        text.say(f"{name} has left the pool")
        return None
    if remaining is None:
        but = f" but {unasked}, which could not be asked" if unasked else ""
        text.say(f"{name} is drained: no requests, tunnels or held sessions on any balancer{but}")
    return remaining


def until_up(poll: Poll, name: str, deadline: float) -> str | None:
    """Wait for fresh probes to pass. A backend that has just restarted may still have its old
    verdict of up, which lasts until `fall` probes have failed."""
    passed = 0

    def judge(outcome: Outcome, before: Outcome | None) -> str | None:
        nonlocal passed
        backend = outcome.backend
        if backend is None or backend.draining:
            if outcome.behind:
                return _awaited(outcome)
            raise Failure(f"somebody has drained or removed {name} meanwhile")
        if before is not None:
            passed += max(0, outcome.probes_passed - before.probes_passed)
        if backend.state == "down":
            return f"down, {backend.reason}"
        if outcome.silent:
            return _awaited(outcome)
        if backend.state == "up" and passed >= _PASSES_EACH * max(1, len(backend.votes)):
            return None
        return "waiting for fresh probes to pass"

    remaining = _wait(poll, judge, name, deadline)
    if remaining is None:
        text.say(f"{name} is up")
    return remaining


def _wait(poll: Poll, judge: _Judge, name: str, deadline: float) -> str | None:
    start = heard = monotonic()
    before, shown, shown_at = None, "", -math.inf
    remaining: str | None
    try:
        while True:
            try:
                outcome = poll()
            except Unavailable as error:
                if monotonic() - heard > LONGEST_OUTAGE:
                    raise
                before, remaining = None, error.message.partition(";")[0]
            else:
                # The totals of different sets of members cannot be compared.
                whole = not outcome.silent
                comparable = whole and before is not None and before.members == outcome.members
                remaining = judge(outcome, before if comparable else None)
                before, heard = outcome if whole else None, monotonic()
            elapsed = monotonic() - start
            if remaining is None or elapsed >= deadline:
                return remaining
            if remaining != shown and elapsed - shown_at >= _PROGRESS_EVERY:
                shown, shown_at = remaining, elapsed
                text.note(f"{text.duration(round(elapsed)):>6}  {name}: {remaining}")
            sleep(min(POLL_EVERY, deadline - elapsed))
    except KeyboardInterrupt:
        raise Failure(f"stopped waiting; the change to {name} stands") from None

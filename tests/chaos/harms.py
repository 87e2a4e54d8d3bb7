"""Why each request failed and each balancer was called dead, judged from the faults alone.

A request may fail only if, while it was under way:

  its balancer was killed, stopped or frozen, or lost a worker; or
  a backend that it reached was killed, frozen or cut from its balancer. If it reached none, that
  goes for any backend, but then its balancer must have answered it, or still been trying.

A backend that hangs or resets excuses only the requests that arrived there meanwhile. A slow one
and a burst excuse only refusals, and only in a run that is capped:

  while a backend is slow or has hanging requests, anybody's; and
  in a burst, its own client's, and those that have waited for the whole of `queue.timeout`.

A balancer may be called dead, or said to have left, only if it was killed, stopped or frozen, or
the balancers were split.

A restart in place, a change of `workers`, a reload and a drain are no cause of either.
"""

from collections import defaultdict

from tests.chaos.history import BACKENDS, OUTAGES, QUEUE_TIMEOUT, RESPONSE_TIMEOUT
from tests.chaos.moves import NEWS, REJOIN, REPROBE, Causes, touches

# What a client sees of a balancer that is well, but can get nothing from a backend.
_NO_BACKEND = "502", "503", "504", "TimeoutError"
_DROPPED = {"502": "reset backend", "504": "hang backend", "TimeoutError": "hang backend"}


def _spans(faults, lag):
    return [(fault.start, fault.end + lag) for fault in faults]


def unexplained_failures(history):
    deliveries = defaultdict(list)
    for delivery in history.deliveries:
        deliveries[delivery.client, delivery.number].append(delivery)
    for request in history.requests:
        if request.error is None:
            continue
        reached = deliveries[request.client, request.number]
        if any(history.met(_DROPPED.get(request.error), each) for each in reached):
            continue
        if request.error == "503" and history.capped and _met_a_crowd(history, request):
            continue
        spans = _spans(history.faults_of(*OUTAGES, "kill worker", on=request.balancer), NEWS)
        suspects = BACKENDS if request.error in _NO_BACKEND else ()
        if request.error == "503":  # after a reset, it waited for a backend that it never reached
            reached = [each for each in reached if not history.met("reset backend", each)]
        for backend in {each.backend for each in reached} or suspects:
            faults = history.faults_of("kill backend", "freeze backend", on=backend)
            cuts = history.faults_of("cut path", on=backend)
            faults += [cut for cut in cuts if request.balancer in cut.subjects]
            # Until its own probe passes, a balancer depends on the peers that it dials through.
            spans += _spans(faults, REPROBE)
        if not touches(spans, request.began, request.ended):
            yield f"{request} failed at {request.ended:.2f}: {request.error}"


def _met_a_crowd(history, request):
    spans = _spans(history.faults_of("slow backend"), NEWS)
    spans += _spans(history.faults_of("hang backend"), RESPONSE_TIMEOUT)
    if request.kind == "work" or request.ended - request.began >= QUEUE_TIMEOUT:
        spans += _spans(history.faults_of("burst"), 0)
    return touches(spans, request.began, request.ended)


def unexplained_deaths(history):
    splits = Causes(history).splits
    for death in history.deaths:
        if history.blackout and death.time > history.blackout.start:
            continue
        # As it thaws, a balancer reads the news that came while it was frozen.
        freezes = _spans(history.faults_of("freeze balancer", on=death.observer), NEWS)
        since = min((a for a, b in freezes if a <= death.time <= b), default=death.time)
        outages = _spans(history.faults_of(*OUTAGES, on=death.member), REJOIN)
        if not touches(outages + splits, since, death.time):
            yield f"{death.observer} gave {death.member} up at {death.time:.2f}"

"""Why each session moved, judged from the faults and the backends' records alone.

A session's *home* is the backend that it is held on. A request may reach another only if:

  failover   its home was dead, or had reset that very request. The home stays, unless the request
             opens a WebSocket.
  no path    the same, where its balancer was cut from its home and had no peer to dial through.
  down       its home had been dead, frozen or without a path for `grace`, and was not up again.
  failing    its home had begun to hang or reset `grace` ago, and had since answered nobody in the
             pool.
  left       its home was out of the files, and then failed.
  partition  the balancers were split, and its balancer had not yet had the chance to get its hold
             and keep it, or its home was down as they parted, or its balancer started meanwhile
             and had been away when its home left the files.
  unsaved    within 2 s of the making of its hold, every balancer was killed, or the one that made
             it was, having no peer to tell.

After a move the old home and the new both count, until a request that no cause touches shows
which it is. A drain, a reload, a restart in place, a balancer's death or freeze, a slow backend and
a burst are no cause.

This is for the pools that have holds. A learned session's first home is the backend that issued its
key. Our cookie says where its home is, so cookies.py needs only the causes.
"""

import heapq
from collections import Counter, defaultdict
from itertools import combinations, pairwise
from math import inf

from tests.chaos.history import BALANCERS, BY_ADDRESS, GRACE, LEARNING, OUTAGES, POOLS, RENEWALS

NEWS = 1.0  # for a hold or a verdict to reach every balancer
SAVED_WITHIN = 2.0  # for a hold to reach a balancer's disk
REJOIN = 4.0  # for balancers that were apart to find each other, and swap holds
REPROBE = 2.0  # for a balancer to find that its own path works again
RISE, UNNOTICED_FREEZE = 3.0, 2.0  # docs/reference/health.md
CALLED_DEAD = 9.0  # at the latest: docs/internals/gossip.md


def touches(spans, start, end):
    return any(max(a, start) <= min(b, end) for a, b in spans)


class Causes:
    """The times at which each cause applies."""

    def __init__(self, history):
        self._history = history
        edges = {t for f in history.faults for t in (f.start, f.end)}
        self._edges = sorted(edges | {f.end + t for f in history.faults for t in (REJOIN, REPROBE)})
        self.splits = [(start - NEWS, end + REJOIN) for start, end in self._spans(self._is_split)]
        self._pathless = {
            path: self._spans(lambda t, path=path: self._has_no_path(*path, t))
            for path in {fault.subjects for fault in history.faults_of("cut path")}
        }
        self._failing, self._resets = self._failing_spans(), defaultdict(dict)
        for each in history.deliveries:
            if history.met("reset backend", each):
                self._resets[each.client, each.number].setdefault(each.backend, each.time)

    def _failing_spans(self):
        """By pool and backend. Only an answer shows that such a backend is well again."""
        answers, spans = defaultdict(list), defaultdict(list)
        for request in self._history.requests:
            if request.stamps and not request.error:
                answers[request.pool, request.stamps[0].get("backend")].append(request)
        for fault in self._history.faults_of("hang backend", "reset backend"):
            for pool in POOLS:
                key = pool, *fault.subjects
                later = sorted((r.ended, r.balancer) for r in answers[key] if r.began > fault.start)
                told = (t + NEWS for t, at in later if t > fault.end and self._is_heard(at, t))
                spans[key].append((fault.start + GRACE, next(told, inf)))
        return spans

    def _is_heard(self, balancer, t):
        """Whether what a balancer sees then is sure to change most of the votes."""

        def suffers(name, *kinds):
            faults = self._history.faults_of(*kinds, on=name)
            return touches([(fault.start, fault.end + NEWS) for fault in faults], t, t + NEWS)

        return not (
            touches(self.splits, t, t)
            or suffers(balancer, *OUTAGES, *RENEWALS, "kill worker")
            or all(suffers(peer, *OUTAGES, *RENEWALS) for peer in set(BALANCERS) - {balancer})
        )

    def _spans(self, holds_at):
        spans = []
        for start, end in pairwise(self._edges):
            if holds_at((start + end) / 2):
                spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, end))
        return spans

    def _suffers(self, kinds, subjects, t, lag=0.0):
        faults = self._history.faults_of(*kinds)
        return any(set(f.subjects) == subjects and f.start <= t <= f.end + lag for f in faults)

    def _apart(self, one, other, t, lag=0.0):
        cuts = ("cut link", {one, other}), ("isolate", {one}), ("isolate", {other})
        return any(self._suffers([kind], subjects, t, lag) for kind, subjects in cuts)

    def _is_split(self, t):
        """Whether two balancers are cut apart, with no third to carry their news."""
        return any(
            self._apart(one, other, t)
            and all(
                self._suffers(OUTAGES, {third}, t)
                or self._apart(one, third, t)
                or self._apart(other, third, t)
                for third in set(BALANCERS) - {one, other}
            )
            for one, other in combinations(BALANCERS, 2)
        )

    def _has_no_path(self, balancer, backend, t):
        cut = self._suffers(["cut path"], {balancer, backend}, t, REPROBE)
        return cut and self._is_alone(balancer, t)

    def _is_alone(self, balancer, t):
        return all(
            self._apart(balancer, peer, t, REJOIN)
            or self._suffers([*OUTAGES, "kill worker"], {peer}, t, REPROBE)
            for peer in set(BALANCERS) - {balancer}
        )

    def _downs(self, backend, balancer):
        """When a balancer may have called a backend down."""
        failures = []
        for fault in sorted(self._history.faults_of("kill backend", "freeze backend", on=backend)):
            if failures and fault.start < failures[-1][1] + RISE:
                # It may not have risen from the last failure, so its `grace` does not begin again.
                failures[-1] = failures[-1][0], fault.end
            elif fault.kind == "kill backend" or fault.end - fault.start > UNNOTICED_FREEZE:
                failures.append((fault.start, fault.end))
        # A hold-down for flapping adds nothing, as sessions stay through it.
        for start, end in failures + self._pathless.get((balancer, backend), []):
            yield start, end + RISE + NEWS

    def unlisted(self, backend):
        returns = [fault.end + NEWS for fault in self._history.faults_of("add backend", on=backend)]
        for fault in self._history.faults_of("remove backend", on=backend):
            yield fault.start, min((t for t in returns if t > fault.end + NEWS), default=inf)

    def of_leaving(self, home, request, delivered):
        """Why a request may have reached another backend than `home`."""
        cause = self._of_backend(home, request.balancer, request.began, delivered)
        if cause and not passes(cause):
            return cause
        if touches(self._failing[request.pool, home], request.began, delivered):
            return "failing"
        was_reset = self._resets[request.client, request.number].get(home, inf) <= delivered
        return "failover" if was_reset else cause

    def _of_backend(self, home, balancer, start, end):
        downs = list(self._downs(home, balancer))
        for removed, back in self.unlisted(home):
            gone = [(max(a, removed), max(b, back)) for a, b in downs if a < back and removed < b]
            if touches(gone, start, end):
                return "left"
        if touches([(a + GRACE, b) for a, b in downs], start, end):
            return "down"
        for apart, together in self.splits:
            # The last votes of observers that are out of reach count until they are called dead.
            stale = min(together, apart + NEWS + CALLED_DEAD)
            if touches([(a + GRACE, stale) for a, b in downs if a < apart + NEWS < b], start, end):
                return "partition"
        for death in self._history.faults_of("kill backend", on=home):
            # Until its own probe passes, a balancer dials only through peers.
            lag = REPROBE if self._is_alone(balancer, start) else 0.0
            if touches([(death.start, death.end + lag)], start, end):
                return "failover"
        return "no path" if touches(self._pathless.get((balancer, home), []), start, end) else None

    def of_missing_hold(self, made, maker, balancer, start, end):
        """`made` is when the session's hold was made or last moved, by the balancer `maker`."""
        blackout = self._history.blackout
        if blackout and blackout.start - SAVED_WITHIN < made < blackout.end < end:
            return "unsaved"
        for kill in self._history.faults_of("kill balancer", on=maker):
            if kill.start - SAVED_WITHIN < made < kill.start < end and self._is_alone(maker, made):
                return "unsaved"
        if touches(self.splits, start, end) and self._out_of_touch(balancer, made, start):
            return "partition"
        return None

    def _out_of_touch(self, balancer, start, end):
        """Whether there was no moment in this time at which it would get news and keep it."""
        spans = list(self.splits)
        for fault in self._history.faults_of(*OUTAGES, on=balancer):
            before = SAVED_WITHIN if fault.kind == "kill balancer" else NEWS
            spans.append((fault.start - before, fault.end + NEWS))
        reached = -inf
        for since, until in sorted(spans):
            if since <= max(start, reached) <= until:
                reached = until
        return reached >= end

    def of_forgetting(self, home, balancer, start, end):
        """A backend that is in no file is known only from peers, and from the disk."""
        for removed, back in self.unlisted(home):
            for fault in self._history.faults_of("kill balancer", "restart balancer", on=balancer):
                # If the backend returns to its file as it starts, it reloads once it is ready.
                known = max(back, fault.end + NEWS) if fault.start < back else back
                unknown = removed <= fault.end and start <= known
                if unknown and self._starts_alone(fault, start, end):
                    yield removed, fault

    def reloads_by(self, balancer, written):
        """A reload waits for the end of a restart in place."""
        faults = self._history.faults_of(*RENEWALS, on=balancer)
        restarts = (fault for fault in faults if fault.kind.startswith("restart in place"))
        return max([written, *(fault.end for fault in restarts if fault.start <= written + NEWS)])

    def has_not_heard_of(self, backend, balancer, start, end):
        """Every file gains a backend in the same fault, but only a running balancer reloads."""
        restarts = (kind for kind in OUTAGES if kind != "freeze balancer")  # a thawed one waits
        outages = self._history.faults_of(*restarts, on=balancer)
        for join in self._history.faults_of("add backend", on=backend):
            late = [f.end for f in outages if f.start <= join.end and join.start <= f.end]
            if late or touches(self.splits, join.start, join.end):
                reloaded = max([join.end, *late]) + NEWS
                if touches([(join.start, reloaded)], start, end):
                    return True
        return False

    def _starts_alone(self, restart, start, end):
        return any(
            apart <= restart.end <= min(together, end + NEWS) and start <= together
            for apart, together in self.splits
        )

    def are_absent(self, pool, homes, start, end):
        for home in homes:
            resets = [(f.start, f.end) for f in self._history.faults_of("reset backend", on=home)]
            if touches(resets + self._failing[pool, home], start - NEWS, end):
                return False
        return not touches(self.splits, start, end) and not any(
            self._of_backend(home, balancer, start - NEWS, end)
            for home in homes
            for balancer in BALANCERS
        )


def explain_moves(history, pools=(BY_ADDRESS, *LEARNING)):
    """A count of moves by cause, and a sentence for each move that has none."""
    requests = {(r.client, r.number): r for r in history.requests if r.pool in pools}
    visits, causes = defaultdict(dict), Causes(history)
    for delivery in sorted(history.deliveries):
        request = requests.get((delivery.client, delivery.number))
        if request and _is_of_session(request, delivery):
            visit = request.began, delivery, request
            visits[delivery.client].setdefault((delivery.number, delivery.backend), visit)
    moves, unexplained = Counter(), []
    for session in visits.values():
        for cause, sentence in _follow(sorted(session.values()), causes):
            moves[cause or "none"] += 1
            unexplained += [] if cause else [sentence]
    return moves, unexplained


def _is_of_session(request, delivery):
    """A learned session begins with the key that its client gets, whatever was tried before."""
    if request.pool not in LEARNING or request.key:
        return True
    return bool(request.given) and request.given.startswith(f"{delivery.backend}-")


def _opening(visits):
    """Up to its first answer a client is a newcomer, and each try may or may not make a hold."""
    for count, (_, delivery, request) in enumerate(visits, 1):
        if any(stamp.get("backend") == delivery.backend for stamp in request.stamps):
            return visits[:count]
    return visits


def _makings(delivery, request):
    """When and where a hold may have been made. A slow answer comes long after the delivery."""
    return [(max(delivery.time, time), request.balancer) for time in (0.0, request.answered)]


def _follow(visits, causes):
    """A request was routed at some time between its sending and its delivery, so try both."""
    opening = _opening(visits)
    makings = [each for _, *visit in opening for each in _makings(*visit)]
    # Each with when it was shown to be a home no longer.
    homes = {delivery.backend: inf for _, delivery, _ in opening}
    visits = visits[len(opening) :]
    while visits:
        when, delivery, request = heapq.heappop(visits)
        span = request.began, delivery.time
        current = [home for home, until in homes.items() if until > request.began]
        if delivery.backend in current:
            # A request that has waited in a queue moves the hold long after it was sent.
            is_settled = homes[delivery.backend] == inf and max(makings)[0] + NEWS < request.began
            if len(current) > 1 and is_settled and causes.are_absent(request.pool, current, *span):
                homes = {h: min(until, delivery.time) for h, until in homes.items()}
                homes[delivery.backend] = inf
            continue
        reasons = [causes.of_leaving(home, request, delivery.time) for home in current]
        missing = [causes.of_missing_hold(*each, request.balancer, *span) for each in makings]
        reasons += missing
        reasons += [
            "partition"
            for home in current
            for removed, restart in causes.of_forgetting(home, request.balancer, *span)
            if causes.reloads_by(request.balancer, removed) > restart.start - SAVED_WITHIN
        ]
        cause = min(filter(None, reasons), key=passes, default=None)
        if cause is None and when < delivery.time:
            heapq.heappush(visits, (delivery.time, delivery, request))
            continue
        if not passes(cause) or request.kind == "websocket":
            homes[delivery.backend] = inf
            # A key that its balancer does not know makes no hold, and so may stay lost.
            stays_lost = request.pool in LEARNING and any(missing)
            makings = [each for each in makings if stays_lost or each[0] > delivery.time]
            makings += _makings(delivery, request)
        reached = f"reached {delivery.backend} at {delivery.time:.2f}"
        yield cause, f"{request} {reached}, but its session was on {' or '.join(current)}"


def passes(cause):
    """Whether this cause leaves a session's home as it was."""
    return cause in ("failover", "no path")

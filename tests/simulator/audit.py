"""Users who come and go during random faults, and the check that none of their sessions is lost.

A request is *owed* its session's backend under the conditions in docs/reference/guarantees.md. They
are judged from the faults and from who is a member, and never from the tables that are under test:

- The backend is *sound*: nothing has been done to it, and no balancer has called it down.
- The session began where its settings were in force: at a balancer whose file has them, or that
  was in touch with such a balancer. Our cookie needs that for each request.
- With holds, the balancer must have the hold by now. The one that made it does. All do once they
  have been *in touch* with one that has it: at once for a learned key, and else after `NEWS`.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from tests.simulator.users import User

NEWS = 0.5  # for a hold that nobody waits for, or a file, to reach every balancer
REJOIN = 4.0  # for balancers that were apart to find each other, and swap holds
LOOK_EVERY = 0.1
NEWCOMERS, RETURNING = 4, 12  # at each step


@dataclass(eq=False)
class Session:
    user: User
    home: str | None = None
    changed: float = 0.0  # when it began, or ended
    have: set = field(default_factory=set)  # the processes that must know of that
    ending: bool = False  # a request to end it has been sent


class Audit:
    def __init__(self, cluster, app, sticky, rng):
        """`sticky` is what a whole file says."""
        self._cluster, self._app, self._sticky, self._rng = cluster, app, sticky, rng
        self._sessions, self._ended = [], []
        self._disturbed = -math.inf
        self._whole_since = {}  # by process
        self.sound = set("ABCD")
        self.counts = Counter(owed=0, excused=0, lost=0, ended=0)
        self._keep_looking()

    # The conditions.

    def _keep_looking(self):
        self.look()
        self._cluster.timeline.after(LOOK_EVERY, self._keep_looking)

    def look(self):
        cluster, network = self._cluster, self._cluster.network
        ready = self._ready()
        troubled = network.cuts or network.loss or network.delay[1] > 0.005
        # A balancer that started alone is in a partition of its own making.
        apart = any(not (a.name in b.live or b.name in a.live) for a in ready for b in ready)
        if troubled or apart or not all(each.awake for each in cluster):
            self._disturbed = cluster.now
        self.sound -= {backend for _, _, backend in cluster.lapses}
        self._whole_since = {
            each: self._whole_since.get(each, cluster.now)
            for each in ready
            if each.pools["default"].sticky == self._sticky
        }
        if self._in_touch:
            for session in self._sessions + self._ended:
                if cluster.now >= session.changed + NEWS and not session.have.isdisjoint(ready):
                    session.have = set(ready)

    def _ready(self):
        return [each for each in self._cluster if each.ready]

    @property
    def _in_touch(self):
        return self._cluster.now >= self._disturbed + REJOIN

    def _in_force(self, balancer):
        lasting = any(since <= self._cluster.now - REJOIN for since in self._whole_since.values())
        return balancer in self._whole_since or (self._in_touch and lasting)

    def _is_owed(self, session, balancer):
        if session.home not in self.sound:
            return False
        return self._in_force(balancer) if self._app.by == "cookie" else balancer in session.have

    # The users.

    def step(self):
        self.look()
        for session in self._rng.sample(self._sessions, min(RETURNING, len(self._sessions))):
            if self._app.issues and self._rng.random() < 0.1:
                self._end(session)
            else:
                self._resume(session)
        for _ in range(NEWCOMERS):
            self._begin(Session(self._app.user()))

    def _any(self, but=None):
        ready = self._ready()
        return self._rng.choice([each for each in ready if each is not but] or ready or [None])

    def _begin(self, session):
        balancer = self._any()

        def answered(backend):
            self.look()
            if not self._in_force(balancer):
                return
            session.home, session.changed = backend, self._cluster.now
            confirmed = self._app.issues and self._in_touch
            session.have = set(self._ready()) if confirmed else {balancer}
            if self._app.by == "ip":
                # The hold is made only once the worker has told control.
                session.have = set()
                balancer.later(LOOK_EVERY, self._held, session, balancer)
            else:
                self._sessions.append(session)
                self._resume(session, but=balancer)

        if balancer and self._in_force(balancer):
            session.user.ask(balancer, then=answered)

    def _held(self, session, balancer):
        if self._in_force(balancer):
            session.have = {balancer}
            self._sessions.append(session)

    def _resume(self, session, but=None, method="GET", then=lambda balancer: None):
        if not (balancer := self._any(but)):
            return
        owed, sent = self._is_owed(session, balancer), self._cluster.now
        if not owed and self._app.by == "ip" and session in self._sessions:
            self._sessions.remove(session)  # it may get a second hold, and either may win

        def answered(backend):
            self.look()
            if session.ending and method != "DELETE":
                return
            # A key that is issued is safe at the others only while they stay in touch.
            fresh = sent < session.changed + NEWS and not self._in_touch
            if owed and self._is_owed(session, balancer) and not fresh:
                self.counts["owed"] += 1
                self._cluster.check(
                    backend == session.home,
                    f"{balancer} sent to {backend} a session that began on {session.home} at"
                    f" {session.changed:.3f} s",
                )
                then(balancer)
            else:
                self.counts["excused"] += 1
                self.counts["lost"] += backend != session.home

        session.user.ask(balancer, method, answered)

    def _end(self, session):
        def told(balancer):
            if self._in_force(balancer):
                session.changed, session.have = self._cluster.now, {balancer}
                self._ended.append(session)

        def answered(balancer):
            if self._in_force(balancer):
                balancer.later(LOOK_EVERY, told, balancer)

        session.ending = True
        self._sessions.remove(session)
        self._resume(session, method="DELETE", then=answered)

    def finish(self):
        """Once the faults are over, all come back, and no session that has ended has a hold."""
        cluster = self._cluster
        cluster.until(lambda: self._in_touch, within=REJOIN + 1)
        cluster.run(LOOK_EVERY)
        for session in list(self._sessions):
            self._resume(session)
        cluster.run(2)
        held = {key for each in cluster for key in each.holds()}
        for session in self._ended:
            if not session.have.isdisjoint(cluster):
                self.counts["ended"] += 1
                key = session.user.key
                cluster.check(session.user.filed_under not in held, f"{key} ended, and is held")

"""Sessions that come and go, whose requests follow the routing, and what backends make of them.

Sessions are in one ideal table, because audit.py checks the real ones. A server's `state` can be
any in network.py, or one of these. Probes pass unless it says otherwise.

busy        probes time out; its responses complete at its `carriers`, and elsewhere requests hang
overloaded  probes time out while it is getting newcomers; requests are answered
hanging     requests hang until they time out, or until their clients give up
resetting   requests are reset
choking     requests are reset while it is getting newcomers
erring      every answer is a 5xx, which a worker reports as it does any answer
picky       it resets the requests of one client, who tries again and again at every balancer
"""

import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from stickylb.health.traffic import Failure
from tests.simulator.balancer import Balancer
from tests.simulator.cluster import Cluster

COUNT_EVERY, REPORT_EVERY = 0.1, 0.2
GIVE_UP_AFTER, TIME_OUT_AFTER = 5.0, 8.0
NEWCOMERS, RETURNING = 2, 3  # at each report
STAY = 80  # sessions, about
STRAINED_FOR = 2.0  # by a newcomer
PEST = 1  # the client that a picky backend resets


class Front(Balancer):
    """A balancer whose worker reports its traffic, and which keeps no holds of its own."""

    _holds_due = math.inf

    def __init__(self, *arguments):
        self._answered, self._failures = {}, defaultdict(dict)
        self._news = set()
        super().__init__(*arguments)

    @property
    def ready(self):
        return self.node.joined and self.judged

    @property
    def serving(self):
        return self.awake and bool(self._views)

    def verdict(self, backend):
        return self.node.derived.verdicts["default", backend]

    def answered(self, backend):
        self._answered[backend] = self.now
        self._news.add(backend)

    def failed(self, backend, client, waited=0.0, proven=True):
        sent = self.now - waited
        if sent > self._answered.get(backend, -math.inf):
            self._failures[backend][client] = sent, proven
            self._news.add(backend)

    def report(self):
        news, self._news, matters = self._news, set(), False
        for backend in sorted(news):
            failed = self._failures.pop(backend, {}).items()
            failures = [Failure(client, sent, self.now, sure) for client, (sent, sure) in failed]
            answered = self._answered.get(backend, -math.inf)
            matters |= self.node.saw_traffic(("default", backend), answered, answered, failures)
        if matters:
            self._advance()

    def count(self, held):
        reached = {name: held[name] for name, each in self.backends.items() if not each.released}
        if self.node.count_sessions("default", reached, self.now):
            self._advance()

    def _tend_holds(self):
        pass


class Fronts(Cluster):
    process = Front
    watch = None

    def saw(self, balancer, before, after):
        super().saw(balancer, before, after)
        if self.watch and before and after:
            self.watch.saw(balancer, before["default"], after["default"])


@dataclass(eq=False)
class Session:
    position: int  # which also tells its client from the others
    home: str | None = None


class Crowd:
    def __init__(self, cluster, rng):
        self._cluster, self._rng = cluster, rng
        self.active = True  # If not, the sessions stay and send nothing.
        self.held = Counter()
        self.requests = 0
        self.carriers = {}  # by backend: the names of some balancers
        self.since = defaultdict(float)  # when each backend began to behave as it does
        self._sessions = []
        self._newcomers = defaultdict(lambda: deque([-math.inf] * 2, 2))  # when the latest came
        self._step()
        self._count()

    def behave(self, backend, state, carriers=()):
        self._cluster.servers[backend].state = state
        self.carriers[backend], self.since[backend] = set(carriers), self._cluster.now

    def _count(self):
        self._cluster.timeline.after(COUNT_EVERY, self._count)
        for each in self._cluster:
            if each.serving:
                each.count(self.held)
        if self._cluster.watch:
            self._cluster.watch.look()

    def _step(self):
        cluster = self._cluster
        cluster.timeline.after(REPORT_EVERY, self._step)
        fronts = [each for each in cluster if each.serving]
        if self.active and fronts:
            self._come_and_go(fronts)
        for name, server in cluster.servers.items():
            overloaded = server.state == "overloaded" and self._is_strained(name, by=1)
            server.swamped = overloaded or server.state == "busy"
            if server.state == "busy":  # It works through its backlog.
                for each in self._carriers(name, fronts):
                    each.answered(name)
            elif server.state == "picky" and self.active:
                for each in fronts:
                    each.failed(name, PEST)
        for each in fronts:
            each.report()

    def _come_and_go(self, fronts):
        rng, sessions = self._rng, self._sessions
        for _ in range(NEWCOMERS):
            sessions.append(Session(rng.getrandbits(32)))
            self._request(sessions[-1], rng.choice(fronts))
        for _ in range(RETURNING):
            self._request(rng.choice(sessions), rng.choice(fronts))
        for _ in range(2 * NEWCOMERS):
            if rng.random() < len(sessions) / STAY / 2:
                self.held[sessions.pop(rng.randrange(len(sessions))).home] -= 1

    def _request(self, session, front):
        router = front.router()
        home = router.view.backends.get(session.home) if router.view.pins else None
        pinned = session.home if home and not home.released else None
        self.requests += 1
        for tried, name in enumerate(router.order(session.position, pinned)):
            if session.home is None:
                self._newcomers[name].append(self._cluster.now)
            outcome = self._outcome(name, front)
            if outcome == "answer":
                front.answered(name)
                self.held[session.home] -= 1
                session.home = pinned or name
                self.held[session.home] += 1
                return
            if outcome == "hang":
                proven = self._rng.random() < 0.7
                waited = TIME_OUT_AFTER if proven else GIVE_UP_AFTER
                failure = name, session.position, waited, proven
                self._cluster.timeline.after(waited, front.failed, *failure)
                return
            if not tried:  # A request that has failed elsewhere may be at fault itself.
                front.failed(name, session.position)
            front.node.connection_failed(("default", name), front.now)

    def _outcome(self, name, front):
        state = self._cluster.servers[name].state
        if state in ("refusing", "resetting"):
            return "reset"
        if state == "choking" and self._is_strained(name, by=2):
            return "reset"
        if state == "busy" and front.name not in self.carriers[name]:
            return "hang"
        return "hang" if state in ("hanging", "frozen") else "answer"

    def _is_strained(self, name, by):
        return self._cluster.now - self._newcomers[name][-by] < by * STRAINED_FOR

    def _carriers(self, name, fronts):
        return [each for each in fronts if each.name in self.carriers[name]] or fronts[:1]

"""What must hold of the conditions at every moment, and the count of their changes.

A balancer that is cut off or stalled, or whose packets are slow, judges by old evidence. So some
of the checks rest until the cluster has been *calm*, free of those harms, for `CALM_AFTER`.
Those of Full and warming also rest while a killed member still counts, and that of Full while an
observer cannot vote yet or a peer restarts in place. Nothing else is excused.
"""

import math
from collections import Counter, defaultdict

from stickylb.cluster.records import NO_CONDITIONS

CALM_AFTER = 10.0
NEWS = 1.0  # for a count to become a vote, and reach everybody
NOTICED = 5.0  # for observers to see how a backend behaves now
INNOCENT = {"up", "erring", "picky"}


class Watch:
    def __init__(self, cluster, crowd):
        self._cluster, self._crowd = cluster, crowd
        self.changes = Counter()  # of a verdict, by balancer, backend and condition
        self.own_changes = Counter()  # the same, of each balancer's own vote
        self.crossings = (
            Counter()
        )  # of the band between Full's thresholds, as each balancer sees it
        self.seen = set()  # every cause that has turned newcomers away
        self._suspects = set()  # the backends that have been other than innocent
        self._disturbed = self._bereaved = self._in_doubt = -math.inf
        self._said = {}  # by balancer and backend
        self._side = {}  # of that band, by balancer and backend
        self._lightest_full = {}  # since when, by balancer and backend
        self._troubled = defaultdict(lambda: -math.inf)  # when a vote last said down or failing

    @property
    def calm(self):
        return self._cluster.now - self._disturbed > CALM_AFTER

    def saw(self, balancer, before, after):
        """Each new view of each balancer."""
        cluster = self._cluster
        usable = [each for each in after.backends.values() if each.usable]
        causes = [each.avoided.cause for each in usable if each.avoided]
        self.seen.update(causes)
        closed = causes.count("busy") + causes.count("failing")
        cluster.check(2 * closed <= len(usable), f"{balancer} closes more than half")
        for name, each in after.backends.items():
            was = before.backends.get(name)
            if after.pins and each.released and was and not was.released:
                is_busy = cluster.servers[name].state == "busy"
                known = cluster.now - self._crowd.since[name] > NOTICED
                message = f"{balancer} releases the sessions of busy {name}"
                cluster.check(not (is_busy and known and self.calm), message)

    def look(self):
        """Ten times a second."""
        cluster, network = self._cluster, self._cluster.network
        balancers = cluster.balancers
        stalled = any(cluster.now < each.stalled_until for each in balancers)
        if network.cuts or network.loss or network.delay[1] > 0.01 or stalled:
            self._disturbed = cluster.now
        self._suspects.update(n for n, s in cluster.servers.items() if s.state not in INNOCENT)
        serving = [each for each in balancers if each.serving]
        if any(len(each.node.membership.peers) >= len(balancers) for each in serving):
            self._bereaved = self._in_doubt = cluster.now
        targets = (target for each in serving for target in each.node.observer.targets.values())
        if any(each.node.reviews.stands_still(each.now) for each in serving):
            self._in_doubt = cluster.now
        if len(serving) < len(balancers) or not all(each.opinion.confirmed for each in targets):
            self._in_doubt = cluster.now
        for each in serving:
            for name in each.backends:
                self._follow(each, name)
            if each.router().view.sticky.max_load:
                self._weigh(each)

    def _follow(self, balancer, name):
        cluster, verdict = self._cluster, balancer.verdict(name)
        before = self._said.get((balancer, name), verdict)
        self._said[balancer, name] = verdict
        old, new = before.conditions, verdict.conditions
        if verdict.state != "up" or new.failing:
            self._troubled[name] = cluster.now
        if before is verdict:
            return
        self.changes[balancer, name, "down"] += before.state != verdict.state
        own = _own(balancer, before), _own(balancer, verdict)
        for condition in "busy", "failing", "full":
            for counts, (was, now) in (self.changes, (old, new)), (self.own_changes, own):
                changed = getattr(was, condition) != getattr(now, condition)
                counts[balancer, name, condition] += changed
        cluster.check(name in self._suspects or not new.failing, f"{name} is called failing")
        if new.admits < old.admits and self.calm and cluster.now - self._bereaved > NEWS:
            anew = cluster.now - self._troubled[name] < NEWS
            message = f"at {balancer}, {name} warms from {old.admits}% back to {new.admits}%"
            cluster.check(anew, message)

    def _weigh(self, balancer):
        """The loads are those of the primaries that neither Busy nor Failing has closed."""
        now, held, loads = self._cluster.now, self._crowd.held, {}
        for name, each in balancer.backends.items():
            closed = each.avoided and each.avoided.cause in ("busy", "failing")
            if each.usable and not closed and not each.backend.backup:
                loads[name] = held[name] / each.backend.weight
        least = min(loads.values(), default=0)
        for name, each in balancer.backends.items():
            is_full = each.avoided and each.avoided.cause == "full"
            if is_full and loads.get(name) == least and self.calm and now - self._in_doubt > NEWS:
                since = self._lightest_full.setdefault((balancer, name), now)
                message = f"at {balancer}, {name} is the least loaded, and is full"
                self._cluster.check(now - since < NEWS, message)
            else:
                self._lightest_full.pop((balancer, name), None)
        self._count_crossings(balancer, loads)

    def _count_crossings(self, balancer, loads):
        most, backends = balancer.router().view.sticky.max_load, balancer.backends
        total = sum(self._crowd.held[name] for name in loads)
        whole = sum(backends[name].backend.weight for name in loads) or 1
        for name, each in backends.items():
            # In the product's order of operations, as a load can be exactly at a threshold.
            fair = (total + 1) * (each.backend.weight / whole)
            margin = (self._crowd.held[name] * (name in loads) / fair - 1) / (most - 1)
            if not 0.5 <= margin < 0.9:
                key, is_over = (balancer, name), margin >= 0.9
                self.crossings[key] += self._side.get(key, False) != is_over
                self._side[key] = is_over


def _own(balancer, verdict):
    return next((v.conditions for v in verdict.votes if v.node == balancer.name), NO_CONDITIONS)

"""A run of random faults, after which the balancers must agree, and on the truth.

Each seed has one kind of pool. Where that keeps sessions, audit.py checks that none is lost.
To try many seeds: python -m tests.simulator.chaos FIRST LAST
"""

import sys
from collections import Counter
from contextlib import suppress
from functools import partial
from random import Random

from msgspec.structs import replace

from stickylb.cluster.changes import Refused
from stickylb.settings import Sticky
from tests.simulator.audit import Audit
from tests.simulator.cluster import Cluster, pool
from tests.simulator.users import APP_COOKIE, HEADER, App

HOLD = 600
STEPS = 25
AGREE_WITHIN = 10
LONGEST_HOLD_DOWN = 60
POOLS = (
    Sticky(capacity=20_000),
    Sticky(capacity=20_000, hold=HOLD),
    Sticky(HEADER, capacity=20_000, hold=HOLD, learn=True),
    Sticky(APP_COOKIE, capacity=20_000, hold=HOLD, learn=True),
    Sticky("cookie", hold=HOLD),
    Sticky("cookie"),
)


class Chaos:
    """Backend A is healthy throughout, and is in every file. The others come, go and fail."""

    def __init__(self, seed):
        self.rng = rng = Random(seed)
        self.sticky = POOLS[seed % len(POOLS)]
        self.file = partial(pool, sticky=self.sticky, observers=rng.choice([1, 3, 3]))
        # Where faults of the network pile up, little is promised. So in some runs they pass soon.
        self.brief = rng.random() < 0.6
        self.cluster = Cluster(rng.choice([2, 3, 3, 4, 5, 7]), self.file(), seed=seed)
        self.cluster.servers["A"].lossy = False
        self.cluster.healthy.add("A")
        self.script = []
        self.audit = None
        if self.sticky.hold or self.sticky.by == "cookie":
            self.audit = Audit(self.cluster, App(self.sticky.by), self.sticky, rng)

    def run(self):
        """Returns how long agreement took once the faults had stopped."""
        faults = [getattr(self, name) for name in sorted(vars(Chaos)) if name.startswith("do_")]
        try:
            for _ in range(STEPS):
                fault = self.rng.choice(faults)
                self.script.append(f"{self.cluster.now:.2f} {fault.__name__} {fault()}")
                self._serve()
                self.cluster.run(self.rng.choice([0, 0.01, 0.3, 1, 2, 4, 9]) * self.rng.random())
            return self._recover()
        except Exception as error:
            error.add_note("\n".join([f"chaos seed {self.cluster.seed}:", *self.script]))
            raise

    def _recover(self):
        cluster = self.cluster
        cluster.until_all(lambda each: each.awake, within=60)
        self._mend_network()
        for server in cluster.servers.values():
            server.hidden_from.clear()
        stopped = cluster.now
        cluster.until(self._agrees, within=AGREE_WITHIN, step=0.1)
        took = cluster.now - stopped
        cluster.until_all(self._knows_the_truth, within=LONGEST_HOLD_DOWN + 10, step=0.5)
        if self.audit:
            self.audit.finish()
            cluster.until(self._agrees, within=AGREE_WITHIN, step=0.1)
        return took

    def _mend_network(self):
        self.cluster.heal()
        self.cluster.network.loss, self.cluster.network.delay = 0.0, (0.0005, 0.005)

    def _mend_soon(self):
        if self.brief:
            self.cluster.timeline.after(self.rng.choice([0.3, 1, 3]), self._mend_network)

    def _harm(self, *backends):
        if self.audit:
            self.audit.sound -= set(backends)

    def _agrees(self):
        first, *others = self.cluster
        return self.cluster.agrees() and all(
            each.overrides == first.overrides and each.holds() == first.holds() for each in others
        )

    def _knows_the_truth(self, balancer):
        return all(
            (backend_view.state == "up") == (self.cluster.servers[name].state == "up")
            for name, backend_view in balancer.backends.items()
        )

    def _serve(self):
        if self.audit:
            self.audit.step()
        for balancer in self.cluster if self.sticky.by == "ip" else ():
            if balancer.awake and balancer.ready:
                for _ in range(3):
                    balancer.request(f"client {self.rng.randrange(150)}", self.rng.random() < 0.2)

    def _one(self):
        return self.rng.choice(self.cluster.balancers)

    def _some(self):
        balancers = self.cluster.balancers
        return self.rng.sample(balancers, self.rng.randint(1, max(1, len(balancers) - 1)))

    def _seeds(self):
        # As a DNS name for the whole cluster would give.
        return [each.address for each in self.cluster]

    def _reseed(self):
        for balancer in self.cluster:
            balancer.configure(seeds=self._seeds()[:2])

    def do_weather(self):
        network = self.cluster.network
        network.loss = self.rng.choice([0, 0.05, 0.1, 0.3])
        network.delay = 0.0005, self.rng.choice([0.005, 0.1, 0.6])
        network.duplication = self.rng.choice([0, 0.2])
        self._mend_soon()
        return network.loss, network.delay

    def do_partition(self):
        self.cluster.partition(side := self._some())
        self._mend_soon()
        return side

    def do_cut_one_way(self):
        self.cluster.cut(sources := self._some(), targets := self._some())
        self._mend_soon()
        return sources, targets

    def do_heal(self):
        self.cluster.heal()

    def do_pause(self):
        (balancer := self._one()).pause(seconds := self.rng.choice([0.5, 1.5, 4, 12]))
        return balancer, seconds

    def do_add(self):
        if len(self.cluster.balancers) < 8:
            return self.cluster.add(seeds=self._seeds()[:2], skew=self.rng.uniform(-5, 5))
        return None

    def do_stop(self):
        balancer = self._one()
        if len(self.cluster.balancers) == 1:
            return None
        graceful = balancer.awake and self.rng.random() < 0.5
        balancer.leave() if graceful else balancer.kill()
        self._reseed()
        return balancer, graceful

    def do_restart(self):
        """Also one that stopped long ago, with its wall clock stepped, or at a new address."""
        old = self.rng.choice(list({b.name: b for b in self._by_age()}.values()))
        moves = {"address": None} if self.rng.random() < 0.2 else {}
        self.cluster.restart(old, skew=self.rng.choice([0, -86400, 3600]), **moves)
        self._reseed()
        return old, moves

    def _by_age(self):
        return sorted(self.cluster.at.values(), key=lambda each: each.running)

    def do_backend(self):
        name = self.rng.choice("BCDE")
        state = self.rng.choice(["up", "up", "refusing", "failing", "frozen"])
        self.cluster.servers[name].state = state
        self._harm(*[name] * (state != "up"))
        return name, state

    def do_hide_backend(self):
        name, some = self.rng.choice("BCDE"), self._some()
        self.cluster.servers[name].hidden_from = {each.name for each in some}
        self._harm(name)
        return name, some

    def do_reload(self):
        backends = "A" + "".join(self.rng.sample("BCDE", self.rng.randint(1, 4)))
        (balancer := self._one()).configure(self.file(backends))
        self._harm(*set("BCDE") - set(backends))
        return balancer, backends

    def do_spoil_file(self):
        """For a while, a file lacks `hold` and what needs it, or its whole `sticky` section."""
        balancer, seconds = self._one(), self.rng.choice([0.1, 3, 15])
        sticky = self.rng.choice([replace(self.sticky, hold=None, learn=False), Sticky()])
        if not self.sticky.hold:
            return None
        self._rewrite(balancer.name, sticky)
        self.cluster.timeline.after(seconds, self._rewrite, balancer.name, self.sticky)
        return balancer, seconds, f"by {sticky.by}"

    def _rewrite(self, name, sticky):
        for each in self.cluster.at.values():
            if each.name == name:
                each.configure({"default": replace(each.pools["default"], sticky=sticky)})

    def do_override(self):
        balancer, name = self._one(), self.rng.choice("BCDE")
        change = self.rng.choice(
            [
                ("update", None, True, False),
                ("update", None, True, True),
                ("update", 2.0, False, False),
                ("add", f"{name.lower()}:80", None),
                ("remove",),
                ("reset",),
            ]
        )
        if change[0] == "remove" or change == ("update", None, True, True):
            self._harm(name)
        if balancer.awake and balancer.ready:
            with suppress(Refused):
                balancer.change(name, *change)
        return balancer, name, change


if __name__ == "__main__":
    first, last = map(int, sys.argv[1:])
    slowest, counts = (0.0, first), Counter()
    for seed in range(first, last + 1):
        chaos = Chaos(seed)
        slowest = max(slowest, (chaos.run(), seed))
        counts.update(chaos.audit.counts if chaos.audit else {})
    print("All agreed. The slowest took {:.1f} s, with seed {}.".format(*slowest))
    print(
        f"{counts['owed']} requests were owed their backend, and reached it. Of {counts['excused']}"
        f" others, {counts['lost']} did not. {counts['ended']} sessions ended, and have no hold."
    )

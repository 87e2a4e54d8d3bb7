"""A run of random faults among backends that are busy, failing, full, warming or backups.

1. Harms come at random, and backends change how they behave.
2. The harms end. The balancers must agree, and on the truth.
3. Each backend goes on as it is, under traffic. No condition may oscillate: see `stay_steady`.
4. Every backend recovers. The balancers must agree again, and on that.
5. The traffic stops. There must be no traffic report, no vote and no change of view.

watch.py checks the invariants throughout.
To try many seeds: python -m tests.simulator.overload FIRST LAST
"""

import sys
from collections import Counter
from random import Random

from stickylb.cluster.detector import RESTART_WITHIN
from stickylb.cluster.messages import TrafficReport
from stickylb.settings import Backend, Sticky
from tests.simulator.chaos import AGREE_WITHIN, LONGEST_HOLD_DOWN, Chaos
from tests.simulator.cluster import pool
from tests.simulator.crowd import TIME_OUT_AFTER, Crowd, Fronts
from tests.simulator.watch import Watch

STEPS = 16
RIGHT_WITHIN = 180  # The longest hold-down is 60 s, and a trickle can take longer to find its way.
STEADY_FOR, CYCLING_FOR = 30, 120  # the second if some backend's behaviour follows its load
# How often a vote can gain a condition in CYCLING_FOR, as each relapse doubles a wait. Busy lasts
# 3, 5, 10, 20, 40 and 60 s, with 3 s between. Failing waits 1, 2, 4, 8, 16, 32 and 32 s to begin.
MOST_CYCLES = {("overloaded", "busy"): 6, ("choking", "failing"): 7}
LAST_CHANGES, IDLE_FOR = 3, 10
POOLS = (
    Sticky(hold=600.0, capacity=100),
    Sticky(hold=600.0, capacity=100, max_load=1.25),
    Sticky(hold=600.0, capacity=100, max_load=1.25, slow_start=10.0),
    Sticky(hold=600.0, capacity=100, slow_start=20.0, grace=3.0),
    Sticky(slow_start=10.0),
)
# The verdict that each behaviour deserves. Those that follow the load have more than one.
TRUTH = {
    "up": {"well"},
    "erring": {"well"},
    "picky": {"well"},
    "busy": {"busy"},
    "hanging": {"failing"},
    "resetting": {"failing"},
    "refusing": {"down"},
    "frozen": {"down"},
    "overloaded": {"well", "busy"},
    "choking": {"well", "failing"},
}
BACKUP = "Z"  # It gets no trickle while it is held back, so it is never made to fail requests.
HARMS = [
    "weather",
    "partition",
    "cut_one_way",
    "heal",
    "pause",
    "add",
    "stop",
    "restart",
    "restart_in_place",
    "grow",
]


class Overload(Chaos):
    """It has the harms of `Chaos` that befall balancers and the network."""

    def __init__(self, seed, size=None, sticky=None):
        self.rng = rng = Random(seed)
        self.sticky = sticky or POOLS[seed % len(POOLS)]
        self.backends = [_backend(n, rng.choice([1.0, 1.0, 2.0])) for n in "ABCD"]
        self.backends[rng.choice([2, 3, 4, 4]) :] = [_backend(BACKUP)] * rng.randrange(2)
        self.observers = rng.choice([1, 3, 3])
        self.brief = rng.random() < 0.6
        self.cluster = Fronts(size or rng.choice([1, 2, 3, 3, 4, 5]), self.file(), seed=seed)
        self.crowd = Crowd(self.cluster, rng)
        self.watch = self.cluster.watch = Watch(self.cluster, self.crowd)
        self.script, self.took, self.most = [], {}, Counter()

    def file(self):
        return pool(self.backends, sticky=self.sticky, observers=self.observers)

    def run(self):
        try:
            self.suffer()
            self.converge("harms")
            self.stay_steady()
            for each in self.backends:
                self.crowd.behave(each.name, "up")
            self.converge("recovery")
            self.fall_silent()
        except Exception as error:
            error.add_note("\n".join([f"overload seed {self.cluster.seed}:", *self.script]))
            raise
        return self

    def suffer(self):
        cluster, rng = self.cluster, self.rng
        for _ in range(STEPS):
            harm = "behave" if rng.random() < 0.4 else rng.choice(HARMS)
            self.script.append(f"{cluster.now:.2f} {harm} {getattr(self, f'do_{harm}')()}")
            cluster.run(rng.choice([0, 0.3, 1, 2, 4, 9, 12]) * rng.random())
        cluster.until_all(lambda each: each.awake, within=60)
        self._mend_network()
        cluster.settle(within=AGREE_WITHIN + RESTART_WITHIN)  # One may have died as it restarted.

    def converge(self, after):
        """Requests that still hang, and probes that are out, may yet bring news of the past."""
        cluster, start, right_since = self.cluster, self.cluster.now, None
        while right_since is None or cluster.now - right_since < TIME_OUT_AFTER:
            if wrong := next(filter(None, map(self._mistake, cluster)), None):
                cluster.check(cluster.now - start < RIGHT_WITHIN, wrong)
                right_since = None
            elif right_since is None:
                right_since = cluster.now
            cluster.run(0.5)
        self.took[after] = right_since - start
        cluster.until(self._has_one_view, within=AGREE_WITHIN)

    def stay_steady(self):
        """A condition oscillates if it changes more than this allows, while behaviour is constant.

        Where newcomers cause the trouble, closing the backend ends it, so some cycle is inevitable.
        But each observer's cycles must slow down, and the verdict may change only as theirs do.
        """
        watch = self.watch
        for counts in watch.changes, watch.own_changes, watch.crossings:
            counts.clear()
        self.cluster.run(CYCLING_FOR if self._follows_load() else STEADY_FOR)
        for (balancer, name, condition), changes in watch.changes.items():
            self.most[condition] = max(self.most[condition], changes)
            most = 0
            if condition == "full":  # One change may be left over from before.
                most = max(watch.crossings[each, name] for each in self.cluster) + 1
            elif cycles := MOST_CYCLES.get((self.cluster.servers[name].state, condition)):
                own = watch.own_changes[balancer, name, condition]
                self._limit(own, 2 * cycles + 1, name, f"{condition} in the vote of {balancer}")
                most = sum(watch.own_changes[each, name, condition] for each in self.cluster)
            self._limit(changes, most, name, f"{condition} at {balancer}")

    def _limit(self, changes, most, name, of):
        message = f"{name} oscillates: {changes} changes of {of}, and {most} are allowed"
        self.cluster.check(changes <= most, message)

    def _follows_load(self):
        return any(len(TRUTH[each.state]) > 1 for each in self.cluster.servers.values())

    def fall_silent(self):
        cluster = self.cluster
        # An observer that is outvoted may still be in its hold-down.
        cluster.until_all(_has_only_healthy_votes, within=LONGEST_HOLD_DOWN + 20, step=0.5)
        self.crowd.active = False
        cluster.run(LAST_CHANGES)

        def said():
            records = [(each.node.author.serial, each.node.derived.views) for each in cluster]
            return cluster.messages[TrafficReport], records

        before = said()
        cluster.run(IDLE_FOR)
        cluster.check(said() == before, "a healthy, idle cluster is not silent")
        cluster.check(self._has_one_view(), "a healthy, idle cluster has several views")

    def _has_one_view(self):
        first, *others = (each.node.derived.views for each in self.cluster)
        return self.cluster.agrees() and all(views == first for views in others)

    def _mistake(self, balancer):
        """How a balancer's view differs from what the backends' behaviour calls for."""
        backends, servers = balancer.backends, self.cluster.servers
        if backends.keys() != {each.name for each in self.backends}:
            return f"{balancer} has the backends {sorted(backends)}"
        found = {name: _word(balancer.verdict(name)) for name in backends}
        pins, usable = bool(self.sticky.hold), len(balancer.usable)
        unwell = [n for n, word in found.items() if word == "failing" or (pins and word == "busy")]
        closed = [n for n in unwell if _cause(backends[n]) == found[n]]
        for name, each in backends.items():
            state, word = servers[name].state, found[name]
            if word not in TRUTH[state]:
                return f"{balancer} calls {state} {name} {word}"
            moves = (word == "down" and usable > 0) or (word == "failing" and name in closed)
            if state != "choking" and each.released != moves:
                return f"at {balancer}, {state} {name} has released={each.released}"
            if state != "choking" and "warming" in balancer.verdict(name).conditions.names:
                return f"at {balancer}, {name} is still warming"
        if not self._follows_load() and len(closed) != min(len(unwell), usable // 2):
            return f"{balancer} closes {closed} of {unwell}"
        return None

    def do_behave(self):
        name = self.rng.choice(self.backends).name
        states = [s for s, words in TRUTH.items() if name != BACKUP or "failing" not in words]
        state, carriers = self.rng.choice([*states, "up", "busy"]), self._some()
        self.crowd.behave(name, state, (each.name for each in carriers))
        return name, state, *[carriers] * (state == "busy")

    def do_restart_in_place(self):
        balancer = self._one()
        if balancer.serving:
            balancer.restart_in_place(self.rng.choice([0.1, 0.5]))
        return balancer

    def do_grow(self):
        if len(self.backends) < 5:
            self.backends.append(_backend("EFG"[len(self.backends) - 2]))
            self.cluster.pools = self.file()
            for each in self.cluster.at.values():
                each.configure(self.cluster.pools)
        return self.backends[-1].name


def _backend(name, weight=1.0):
    return Backend(name, f"{name.lower()}:80", weight, backup=name == BACKUP)


def _word(verdict):
    if verdict.state != "up":
        return verdict.state
    return next((n for n in verdict.conditions.names if n in ("failing", "busy")), "well")


def _has_only_healthy_votes(balancer):
    votes = (vote for name in balancer.backends for vote in balancer.verdict(name).votes)
    return all(
        vote.passing and not vote.conditions.asks and vote.conditions.names in ([], ["full"])
        for vote in votes
    )


def _cause(backend_view):
    return backend_view.avoided and backend_view.avoided.cause


def main(first, last):
    failed, took, most, seen, requests = [], {"harms": [], "recovery": []}, Counter(), Counter(), 0
    for seed in range(first, last + 1):
        try:
            run = Overload(seed).run()
        except AssertionError as error:
            failed.append(seed)
            print(error, *getattr(error, "__notes__", ()), sep="\n", flush=True)
            continue
        for after, seconds in run.took.items():
            took[after].append(seconds)
        most, requests = most | run.most, requests + run.crowd.requests
        seen.update(run.watch.seen)
    print(f"{last + 1 - first - len(failed)} passed, with {requests} requests. Failed: {failed}")
    print(f"Runs in which each condition was in force: {dict(sorted(seen.items()))}")
    for after, times in took.items():
        times = sorted(times) or [0]
        median, slowest = times[len(times) // 2], times[-1]
        print(f"Seconds to the right views after {after}: median {median:.1f}, most {slowest:.1f}")
    print(f"Most changes of a verdict under constant behaviour: {dict(sorted(most.items()))}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

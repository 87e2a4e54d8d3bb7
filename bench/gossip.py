"""The cluster's figures, from the simulator: virtual time, so they are the same on any machine."""

import math
import sys
from collections import Counter

from bench.report import Report, Table, spread
from bench.rig import Rig
from tests.simulator import Cluster, pool

SIZES = (3, 7, 10, 50, 200)
HOLD = 1800


def gossip(_rig: Rig | None = None) -> Report:
    figures = {size: _measure(size) for size in SIZES}
    by_size = [["Balancers", *map(str, SIZES)]]
    by_size += [[what, *(figures[size][what] for size in SIZES)] for what in figures[SIZES[0]]]
    title = (
        "Simulated, with four backends, the default settings and a health path. A packet takes 0.5"
        " to 5 ms. A figure is the median (least to greatest) of its trials."
    )
    return Report(title, [by_size, _lossy_hours(), _ring_change(), _double_binding()])


def _measure(size: int) -> dict[str, str]:
    print(f"{size} balancers", file=sys.stderr)
    cluster = Cluster(size, seed=size)
    cluster.run(15)
    probes, sent = _idle(cluster)
    trials = range(10 if size < 200 else 3)
    news = [_news(cluster, 0.0) for _ in trials]
    failing = [_failing(cluster, backend, "failing") for backend in "ABCD"]
    frozen = [_failing(cluster, backend, "frozen") for backend in "AB"]
    killed = [_killed(cluster) for _ in trials[:5]]
    healed = [_healed(cluster) for _ in range(5 if size < 50 else 1)]
    # These come last, because a slow or lossy path teaches phi accrual to wait longer.
    rounds = [_rounds(cluster) for _ in trials]
    lossy_news = [_news(cluster, 0.1) for _ in trials]
    return {
        "Probes on a backend per interval": f"{probes:.2f}",
        "Idle bytes a second sent per balancer": f"{sent:.0f}",
        "Rounds for news to reach all": spread(rounds, ".0f"),
        "Seconds for news to reach all": spread(news, ".3f"),
        "The same at 10% loss": spread(lossy_news, ".3f"),
        "Seconds until all avoid a failing endpoint": spread(failing, ".1f"),
        "Seconds until all avoid a frozen backend": spread(frozen, ".1f"),
        "Seconds until all call a killed balancer dead": spread(killed, ".1f"),
        "Seconds from a healed partition to one view": spread(healed, ".1f"),
    }


def _idle(cluster: Cluster, seconds: int = 20) -> tuple[float, float]:
    def totals() -> tuple[float, float]:
        probes = sum(server.probes.total() for server in cluster.servers.values())
        sent = sum(balancer.sent for balancer in cluster)
        return probes / len(cluster.servers), sent / len(cluster.balancers)

    before = totals()
    cluster.run(seconds)
    probes, sent = totals()
    return (probes - before[0]) / seconds, (sent - before[1]) / seconds


def _news(cluster: Cluster, loss: float) -> float:
    """The seconds that an override takes to reach every balancer."""
    cluster.network.loss = loss
    origin = cluster.rng.choice(cluster.balancers)
    weight = 3 - origin.backends["A"].backend.weight
    origin.change("A", "update", weight, None, False)
    took = cluster.until_all(lambda b: b.backends["A"].backend.weight == weight, 10, 0.001)
    cluster.network.loss = 0.0
    cluster.run(1 + cluster.rng.random())
    return took


def _rounds(cluster: Cluster) -> int:
    """The seconds in ticks, when every packet takes a tick: each hop or repeat is one round."""
    usual, cluster.network.delay = cluster.network.delay, (0.25, 0.25)
    took = _news(cluster, 0.0)
    cluster.network.delay = usual
    cluster.run(2)
    return math.ceil(round(took / 0.25, 1))


def _failing(cluster: Cluster, backend: str, state: str) -> float:
    cluster.run(cluster.rng.random())
    cluster.servers[backend].state = state
    took = cluster.until_all(lambda each: backend not in each.usable, 30)
    cluster.servers[backend].state = "up"
    cluster.until_all(lambda each: backend in each.usable, 30, 0.5)
    return took


def _killed(cluster: Cluster) -> float:
    cluster.run(cluster.rng.random())
    victim = cluster.rng.choice(cluster.balancers)
    victim.kill()
    took = cluster.until_all(lambda each: not each.node.store.is_live(victim.name), 60)
    cluster.restart(victim)
    cluster.settle(60)
    return took


def _healed(cluster: Cluster) -> float:
    """Cut in two until each half has buried the other."""
    size = len(cluster.balancers)
    side = cluster.rng.sample(cluster.balancers, size // 2)
    cluster.partition(side)
    cluster.until_all(
        lambda b: len(b.live) == (len(side) if b in side else size - len(side)), 99, 1
    )
    cluster.run(12 + cluster.rng.random())
    cluster.heal()
    return cluster.settle(60)


def _lossy_hours() -> Table:
    """Loss begins on a path that was clean, so the first minute has no history to go by."""
    table = [["At 10% loss", "Downs in the first minute", "Downs later", "Suspects", "Deaths"]]
    for size, hours in ((3, 20), (7, 3)):
        print(f"{hours} lossy hours of {size} balancers", file=sys.stderr)
        totals = [
            sum(column)
            for column in zip(*(_lossy_hour(size, n) for n in range(hours)), strict=True)
        ]
        table.append([f"{size} balancers, {hours} runs of an hour", *map(str, totals)])
    return table


def _lossy_hour(size: int, seed: int) -> list[int]:
    """Each count is that of the balancer that saw the most."""
    cluster = Cluster(size, seed=seed)
    cluster.network.loss = 0.1
    counts = []
    for seconds in (60, 3540):
        cluster.lapses.clear()
        cluster.run(seconds)
        counts.append(max(Counter(name for _, name, _ in cluster.lapses).values(), default=0))
    for message in ("member is suspect", "member is dead"):
        counts.append(max(sum(n.message == message for n in each.notices) for each in cluster))
    return counts


def _ring_change(trials: int = 20, rate: int = 1000) -> Table:
    """A fifth backend joins while sessions start, each of which makes six requests in turn."""
    moved, windows = [], []
    for seed in range(trials):
        cluster = Cluster(3, pool(hold=HOLD), seed=seed)
        cluster.run(cluster.rng.random())
        served: dict[int, list[tuple[float, str]]] = {n: [] for n in range(rate)}

        def visit(n: int, turn: int, cluster: Cluster = cluster, served: dict = served) -> None:
            backend = cluster.balancers[(n + turn) % 3].request(f"client {n}")
            served[n].append((cluster.now, backend))

        for n in served:
            for turn, delay in enumerate((0, 0.005, 0.03, 0.1, 0.5, 1)):
                cluster.timeline.after(n / rate + delay, visit, n, turn)
        cluster.run(0.5)
        cluster.balancers[0].change("E", "add", "e:80", None)
        cluster.run(2)
        starts = [seen[0][0] for seen in served.values() if len({b for _, b in seen}) > 1]
        moved.append(len(starts))
        windows.append(1000 * (max(starts) - min(starts)) if starts else 0)
    return [
        [f"A fifth backend joins, at {rate:,} new sessions a second", "Figure"],
        ["Sessions that met two backends", spread(moved, ".0f")],
        ["Milliseconds within which all of those began", spread(windows, ".0f")],
    ]


def _double_binding(sessions: int = 2000) -> Table:
    table = [["Sessions that use both sides of a partition", "Bound twice", "Seconds to one hold"]]
    for differing in (False, True):
        cluster = Cluster(3, pool(hold=HOLD))
        lone, other, _ = cluster
        old, new = ([f"{age} {n}" for n in range(sessions)] for age in ("old", "new"))
        for client in old:
            other.request(client)
        cluster.run(1)
        cluster.partition([lone])
        cluster.run(15)
        if differing:
            other.change("E", "add", "e:80", None)
            cluster.run(1)
        split = [sum(lone.request(c) != other.request(c) for c in g) for g in (old, new)]
        cluster.run(5)
        cluster.heal()
        took = cluster.until_all(lambda b, lone=lone: b.holds() == lone.holds(), 30)
        rings = "one side gains a fifth backend" if differing else "the rings stay alike"
        for began, count in zip(("before", "during"), split, strict=True):
            table.append([f"Begun {began} it; {rings}", f"{count / sessions:.1%}", f"{took:.1f}"])
    return table

"""The script's view: start balancers, break things, let time pass, and look."""

from collections import Counter, defaultdict
from itertools import product
from random import Random

from stickylb.cluster.records import ListedPool
from stickylb.cluster.wire import Keys
from stickylb.settings import Backend, Health, Placement, Sticky
from tests.simulator.balancer import Balancer
from tests.simulator.network import Network, Server, Timeline

EPOCH = 1_800_000_000.0
KEYS = Keys("stickylb", ["s" * 32])


def pool(
    backends="ABCD",
    *,
    hold=None,
    by="ip",
    vnodes=256,
    path="/healthz",
    observers=3,
    sticky=None,
    **fields,
):
    """A file whose one pool has these backends, each a `Backend` or a name.

    `sticky` is a whole section, in place of the one that `hold` and `by` make.
    """
    listed = (b if isinstance(b, Backend) else Backend(b, f"{b.lower()}:80") for b in backends)
    sticky = sticky or Sticky(by=by, hold=hold, capacity=20_000)
    return {
        "default": ListedPool(
            tuple(listed), Placement(vnodes), sticky, Health(path, observers=observers), **fields
        )
    }


class Cluster:
    process = Balancer

    def __init__(self, size=0, pools=None, *, seed=0, loss=0.0, delay=(0.0005, 0.005)):
        """Starts `size` balancers, named lb0 and so on, and waits until they agree."""
        self.seed, self.rng = seed, Random(seed)
        self.timeline = Timeline()
        self.network = Network(self.rng, loss, delay)
        self.pools = pools or pool()
        self.servers = defaultdict(Server)  # by the backend's name
        self.at = {}  # the latest process at each address
        self.lapses = []  # (time, balancer, backend) whenever a verdict stops being "up"
        self.healthy = set()  # backends whose verdict may never do so
        self.largest_message = 0
        self.messages = Counter()  # how many have been sent, by their class
        self._named = 0
        for _ in range(size):
            self.add()
            self.run(self.rng.uniform(0, 1 / size))
        if size:
            self.settle(within=30)

    @property
    def now(self):
        return self.timeline.now

    @property
    def balancers(self):
        return [balancer for balancer in self.at.values() if balancer.running]

    def __iter__(self):
        return iter(self.balancers)

    def add(self, name=None, *, address=None, pools=None, seeds=None, keys=KEYS, skew=0, saved=()):
        """Start a balancer, whose wall clock is `skew` seconds ahead. lb0 and lb1 are seeds."""
        number, self._named = self._named, self._named + 1
        address = address or _address(number)
        seeds = [_address(0), _address(1)] if seeds is None else seeds
        name, wall = name or f"lb{number}", EPOCH + self.now + skew
        self.at[address] = self.process(
            self, name, address, pools or self.pools, seeds, keys, wall, saved
        )
        return self.at[address]

    def restart(self, old, **changes):
        """Kill a balancer, if it runs, and start it again with the same files."""
        old.kill()
        same = {"address": old.address, "pools": old.pools, "seeds": old.seeds}
        return self.add(old.name, **same | {"keys": old.keys, "saved": old.overrides} | changes)

    def cut(self, sources, targets):
        """Drop what `sources` send to `targets`."""
        self.network.cuts |= {(a.address, b.address) for a, b in product(sources, targets)}

    def partition(self, side, other=None):
        other = other or [each for each in self.at.values() if each not in side]
        self.cut(side, other)
        self.cut(other, side)

    def heal(self):
        self.network.cuts.clear()

    def run(self, seconds):
        try:
            self.timeline.run_to(self.now + seconds)
        except Exception as error:
            error.add_note(f"seed {self.seed}, at {self.now:.3f} s")
            raise

    def until(self, condition, within, step=0.05):
        """Run until `condition()` holds, and return how long that took."""
        start = self.now
        while not condition():
            self.check(self.now - start < within, f"not so within {within} s")
            self.run(step)
        return self.now - start

    def until_all(self, condition, within, step=0.05):
        return self.until(lambda: all(map(condition, self)), within, step)

    def agrees(self):
        """Whether all are ready, know exactly who runs, and have the same records and views."""
        balancers = self.balancers
        names = {each.name for each in balancers}
        return (
            all(each.ready and each.judged and each.live == names for each in balancers)
            and all(state != "suspect" for each in balancers for state in each.members.values())
            and len({each.node.store.digest() for each in balancers}) == 1
            and len({each.digest for each in balancers}) == 1
        )

    def settle(self, within=10):
        return self.until(self.agrees, within, step=0.1)

    def saw(self, balancer, before, after):
        for name in before.keys() & after.keys():
            for backend, backend_view in after[name].backends.items():
                was = before[name].backends.get(backend)
                if was and was.state == "up" and backend_view.state != "up":
                    self.lapses.append((self.now, balancer.name, backend))
                    message = f"{balancer} calls healthy {backend} {backend_view.state}"
                    self.check(backend not in self.healthy, message)

    def check(self, holds, message):
        if not holds:
            lines = [f"seed {self.seed}, at {self.now:.3f} s: {message}"]
            for each in self.balancers[:12]:
                verdicts = {
                    name: backend_view.state for name, backend_view in each.backends.items()
                }
                lines.append(f"{each} {each.node.store.digest():016x} {each.members} {verdicts}")
            raise AssertionError("\n".join(lines))


def _address(number):
    return f"127.1.{number // 250}.{number % 250 + 1}:7946"

"""Virtual time, and the paths between balancers and to backends."""

import heapq
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from stickylb.health.opinion import CLOSED, UNCLOSED, Result

RESEND_AFTER = 0.2  # TCP's least retransmission timeout
RESEND_SYN_AFTER = 1.0


class Timeline:
    def __init__(self):
        self.now = 0.0
        self._events = []
        self._order = count()

    def after(self, delay, action, *arguments):
        heapq.heappush(self._events, (self.now + delay, next(self._order), action, arguments))

    def run_to(self, end):
        events = self._events
        while events and events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(events)
            action(*arguments)
        self.now = end


class Network:
    def __init__(self, rng, loss, delay):
        self._rng = rng
        self.loss = loss  # of each packet
        self.delay = delay  # the least and the greatest, so that packets overtake each other
        self.duplication = 0.0
        self.cuts = set()  # (from, to) addresses

    def connects(self, one, other):
        return (one, other) not in self.cuts and (other, one) not in self.cuts

    def datagram(self, source, target):
        """After how long each copy of a datagram arrives."""
        if (source, target) in self.cuts or self._rng.random() < self.loss:
            return []
        copies = 2 if self._rng.random() < self.duplication else 1
        return [self._rng.uniform(*self.delay) for _ in range(copies)]

    def segment(self, timeout=RESEND_AFTER):
        """How long TCP takes to deliver one segment, which it sends until it arrives."""
        waited = 0.0
        while self._rng.random() < self.loss:
            waited, timeout = waited + timeout, 2 * timeout
        return waited + self._rng.uniform(*self.delay)

    def handshake(self):
        return self.segment(RESEND_SYN_AFTER) + self.segment(RESEND_SYN_AFTER)


@dataclass
class Server:
    """What listens at a backend's address."""

    # up; refusing; failing (its health endpoint only); frozen (its kernel still accepts);
    # alternating (its health endpoint fails every other probe); or one of those in crowd.py
    state: str = "up"
    hidden_from: set = field(default_factory=set)  # balancers whose packets to it vanish
    swamped: bool = False  # probes time out, whatever becomes of requests
    lossy: bool = True  # whether probes suffer the network's loss
    probes: Counter = field(default_factory=Counter)  # by balancer

    def accepts(self, balancer):
        return self.state != "refusing" and balancer not in self.hidden_from

    def probe(self, balancer, health, network):
        """How long a probe takes, and what it finds."""
        self.probes[balancer] += 1
        connected = network.handshake() if self.lossy else 0.001
        if balancer in self.hidden_from or connected > health.timeout:
            return health.timeout, Result(False, "timed out", silent=True, connected=False)
        if self.state == "refusing":
            return connected, Result(False, "connection refused", connected=False)
        answered = connected + (network.segment() + network.segment() if self.lossy else 0.001)
        if self.state == "frozen" or self.swamped or answered > health.timeout:
            silence = Result(False, "no answer", silent=True)
            return health.timeout, silence if health.path else UNCLOSED
        if health.path is None:
            return answered, CLOSED
        fails = self.state == "failing" or (
            self.state == "alternating" and self.probes[balancer] % 2
        )
        return answered, Result(False, "status 503") if fails else Result(True, "status 200")

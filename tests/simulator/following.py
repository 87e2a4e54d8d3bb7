"""A model of the TCP streams over which balancers follow each other's journals of holds.

Each follows every live peer's own journal, which is what makes a new hold travel fast. It also
follows all that its first reachable successor knows, from the whole table on. Those streams form
a ring, so a hold that any balancer has reaches all, even if the one that made it is gone.
"""

from dataclasses import dataclass

FLUSH_EVERY = 0.05
BROKEN_AFTER = 2.0  # of silence
READY_WITHIN = 5.0


@dataclass(eq=False)
class Stream:
    follower: object
    source: object
    hearsay: bool
    heard: float
    cursor: int | None = None  # as far as the source has written; None before it starts
    drained: float = 0.0  # when all that was written will have arrived
    closed: bool = False


class Following:
    def __init__(self, balancer):
        self._me, self._cluster = balancer, balancer.cluster
        self._started = None
        self._had_table = False
        self._streams = {}  # by the boot of each live peer
        self._hearsay = None
        self._served = []

    @property
    def filled(self):
        if self._started is None or self._had_table or not self._me.node.membership.peers:
            return True
        return self._cluster.now - self._started > READY_WITHIN

    def start(self):
        if self._started is None:
            self._started = self._cluster.now
            self._tick()

    def _tick(self):
        if self._me.awake:
            self._follow()
            self.flush()
            self._me.tend_holds()
        if self._me.running:
            self._cluster.timeline.after(FLUSH_EVERY, self._tick)

    def _follow(self):
        old, self._streams = self._streams, {}
        for peer in self._me.node.membership.peers:
            source = self._cluster.at[peer.address]
            if source.node.author.me.boot == peer.boot:
                self._streams[peer.boot] = old.pop(peer.boot, None) or self._open(source, False)
        for stream in old.values():
            stream.closed = True
        recently = self._cluster.now - BROKEN_AFTER
        successor = next((s.source for s in self._streams.values() if s.heard > recently), None)
        if self._hearsay is not None and self._hearsay.source is not successor:
            self._hearsay.closed, self._hearsay = True, None
        if self._hearsay is None and successor is not None:
            self._hearsay = self._open(successor, True)

    def _open(self, source, hearsay):
        stream = Stream(self._me, source, hearsay, self._cluster.now)
        source.following._served.append(stream)
        return stream

    def flush(self):
        me, now = self._me, self._cluster.now
        self._served = [s for s in self._served if s.follower.running and not s.closed]
        for stream in self._served:
            if not (me.sessions.tables and me.reaches(stream.follower)):
                continue
            journal = me.sessions.all if stream.hearsay else me.sessions.own
            if stream.cursor is None:
                batches = None if stream.hearsay else journal.since(journal.start, me.now)
            else:
                batches = (
                    [] if stream.cursor == journal.end else journal.since(stream.cursor, me.now)
                )
            if whole := batches is None:
                batches = list(me.sessions.dump(lambda: me.now))
            stream.cursor, stream.heard = journal.end, now
            if batches or whole:
                stream.drained = max(stream.drained, now + self._cluster.network.segment())
                follower = stream.follower
                follower.later(stream.drained - now, follower.following._take, batches, whole)

    def _take(self, batches, whole):
        self._had_table |= whole
        for holds in batches:
            self._me.sessions.merge(holds, self._me.now)

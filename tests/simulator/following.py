"""A model of the TCP streams over which balancers follow each other's journals of holds."""

import math
from dataclasses import dataclass

FLUSH_EVERY = 0.05
BROKEN_AFTER = 2.0  # of silence


@dataclass
class Stream:
    follower: object
    source: object
    hearsay: bool
    cursor: int | None = None  # as far as the source has written; None before it starts
    table: bool = False  # the whole table is still to be written
    heard: float = -math.inf
    drained: float = 0.0  # when all that was written will have arrived


class Following:
    def __init__(self, balancer):
        self._me, self._cluster = balancer, balancer.cluster
        self._started = None
        self._had_table = False
        self._streams = {}  # by the boot of each live peer
        self._met = set()
        self._hearsay = None
        self.served = []

    @property
    def filled(self):
        if self._started is None or self._had_table or not self._me.node.membership.peers:
            return True
        return self._cluster.now - self._started > 5

    def start(self):
        if self._started is None:
            self._started = self._cluster.now
            self._tick()

    def _tick(self):
        if self._me.awake:
            self._follow()
            self.flush()
            self._me.sessions.sweep(self._me.now)
        if self._me.running:
            self._cluster.timeline.after(FLUSH_EVERY, self._tick)

    def _follow(self):
        now, streams = self._cluster.now, {}
        for peer in self._me.node.membership.peers:
            source = self._cluster.at[peer.address]
            stream = self._streams.get(peer.boot)
            if stream is None and source.node.author.me.boot == peer.boot:
                stream = self._open(source, hearsay=False)
                stream.table = peer.boot in self._met or not self._had_table
                stream.heard = now
                self._met.add(peer.boot)
            streams[peer.boot] = stream
        self._streams = streams
        working = [s for s in streams.values() if s and now - s.heard < BROKEN_AFTER]
        if len(working) == len(streams) or not working:
            self._hearsay = None
        elif self._hearsay is None or now - self._hearsay.heard >= BROKEN_AFTER:
            self._hearsay = self._open(self._cluster.rng.choice(working).source, hearsay=True)
            self._hearsay.heard = now

    def _open(self, source, hearsay):
        stream = Stream(self._me, source, hearsay)
        source.following.served.append(stream)
        return stream

    def _wants(self, stream):
        return self._me.running and any(
            stream is each for each in (self._hearsay, *self._streams.values())
        )

    def flush(self):
        me, now = self._me, self._cluster.now
        self.served = [each for each in self.served if each.follower.following._wants(each)]
        for stream in self.served:
            if not (me.sessions.tables and me.reaches(stream.follower)):
                continue
            stream.heard = now
            journal = me.sessions.all if stream.hearsay else me.sessions.own
            cursor = journal.start if stream.cursor is None else stream.cursor
            batches = None if stream.table else journal.since(cursor, me.now)
            whole = batches is None
            if whole:
                batches = list(me.sessions.dump(lambda: me.now))
            stream.cursor, stream.table = journal.end, False
            if batches or whole:
                stream.drained = max(stream.drained, now + self._cluster.network.segment())
                follower = stream.follower
                follower.later(stream.drained - now, follower.following._take, batches, whole)

    def _take(self, batches, whole):
        self._had_table |= whole
        for holds in batches:
            self._me.sessions.merge(holds, self._me.now)

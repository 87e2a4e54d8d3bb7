"""TCP in virtual time, under the product's own replication of holds."""

from collections import deque

import msgspec

from stickylb.cluster import wire
from stickylb.cluster.messages import Frame
from stickylb.holds.following import Peer
from stickylb.holds.replication import Close, Open, Replication, Send
from stickylb.holds.rounds import Done
from tests.simulator.network import RESEND_AFTER

_decode = msgspec.msgpack.Decoder(Frame).decode


class Pipe:
    """One direction of a connection. It delivers in order, and waits out a cut."""

    def __init__(self, cluster, source, target):
        self._cluster, self._source, self._target = cluster, source, target
        self._queue = deque()
        self._drained = 0.0

    def send(self, action, *arguments, delay=0.0):
        cluster = self._cluster
        self._drained = max(self._drained, cluster.now + delay + cluster.network.segment())
        self._queue.append((self._drained, action, arguments))
        if len(self._queue) == 1:
            cluster.timeline.after(self._drained - cluster.now, self._deliver)

    def _deliver(self):
        cluster = self._cluster
        if not cluster.network.connects(self._source.address, self._target.address):
            if self._source.running and self._target.running:
                cluster.timeline.after(RESEND_AFTER, self._deliver)
            return
        _, action, arguments = self._queue[0]
        self._target.handle(action, *arguments)
        self._queue.popleft()
        if self._queue:
            cluster.timeline.after(max(0, self._queue[0][0] - cluster.now), self._deliver)


class End:
    """One balancer's end of a connection."""

    def __init__(self, streams, pipe, link=None):
        self.streams, self.pipe, self.link = streams, pipe, link
        self.other = None


class Streams:
    """What control/hold_streams.py is to a real balancer."""

    def __init__(self, balancer):
        self._me, self._cluster = balancer, balancer.cluster
        self.replication = Replication(balancer.hold_store, balancer.node.author.me.boot)
        self._ends = {}  # by link
        self._waiting = {}  # what to call, by ticket
        self._tickets = 0

    @property
    def peers(self):
        members = self._me.node.membership.peers
        return [Peer(member.boot, member.address, member.since) for member in members]

    def wait(self, how, then):
        """`how` is the replication's `confirm` or `catch_up`, and `then` is given `by_all`."""
        self._tickets += 1
        self._waiting[self._tickets] = then
        how(self._tickets, self._me.now)

    def advance(self):
        while commands := self.replication.advance(self.peers, self._me.now):
            for command in commands:
                match command:
                    case Open():
                        self._open(command)
                    case Send():
                        self._send(command)
                    case Close():
                        self._close(command.link)
                    case Done():
                        self._waiting.pop(command.ticket)(command.by_all)

    def close_all(self):
        for link in list(self._ends):
            self._close(link)

    def _open(self, command):
        cluster, me = self._cluster, self._me
        peer = cluster.at[command.address]
        if not peer.running:
            me.later(cluster.network.handshake(), self._closed, command.link)
            return
        ours = End(self, Pipe(cluster, me, peer), command.link)
        theirs = End(peer.streams, Pipe(cluster, peer, me))
        ours.other, theirs.other, self._ends[command.link] = theirs, ours, ours
        follow = _decode(wire.encode(command.follow))
        ours.pipe.send(peer.streams._accept, theirs, follow, delay=cluster.network.handshake())

    def _accept(self, end, follow):
        end.link = self.replication.accepted(follow)
        self._ends[end.link] = end

    def _send(self, command):
        if end := self._ends.get(command.link):
            frames = [wire.encode(frame) for frame in command.frames]
            end.pipe.send(end.other.streams._receive, end.other, frames)
        self.replication.sent(command.link)

    def _receive(self, end, frames):
        for frame in frames:
            self.replication.received(end.link, _decode(frame), self._me.now)

    def _close(self, link):
        if end := self._ends.pop(link, None):
            end.pipe.send(lambda other=end.other: other.streams._closed(other.link))

    def _closed(self, link):
        self._ends.pop(link, None)
        self.replication.closed(link, self._me.now)

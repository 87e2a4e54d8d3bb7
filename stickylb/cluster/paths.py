"""The backends that this balancer must relay to: it cannot connect to them, and a peer can."""

from collections.abc import Mapping

from stickylb.cluster.observer import Observer
from stickylb.cluster.outbox import Outbox
from stickylb.cluster.records import BackendId
from stickylb.cluster.verdict import Verdict

# A backend that has just died also seems unreachable only from here, until the other observers
# vote. So relaying is logged only after this many seconds.
LOGGED_AFTER = 2.5


class Paths:
    def __init__(self, me: str, observer: Observer, outbox: Outbox) -> None:
        self._me, self._observer, self._outbox = me, observer, outbox
        self.relayed: dict[BackendId, float] = {}  # since when
        self._logged: set[BackendId] = set()

    def update(self, verdicts: Mapping[BackendId, Verdict], now: float) -> bool:
        """Says whether the backends in `relayed` have changed."""
        relayed = {
            backend: self.relayed.get(backend, now)
            for backend in self._observer.unreachable
            if backend in verdicts and self._a_peer_reaches(verdicts[backend])
        }
        changed, self.relayed = relayed.keys() != self.relayed.keys(), relayed
        self._log(verdicts, now)
        return changed

    def _a_peer_reaches(self, verdict: Verdict) -> bool:
        by_peers = (
            vote.passing and not vote.conditions.busy
            for vote in verdict.votes
            if vote.node != self._me
        )
        return verdict.state == "up" and any(by_peers)

    def _log(self, verdicts: Mapping[BackendId, Verdict], now: float) -> None:
        lasting = {each for each, since in self.relayed.items() if now - since >= LOGGED_AFTER}
        for backend in sorted(lasting ^ self._logged):
            (pool, name), verdict = backend, verdicts.get(backend)
            if backend in lasting:
                message = "backend cannot be reached from here; dialling through a peer"
                self._outbox.notice("warning", message, pool=pool, backend=name)
            elif verdict and verdict.state == "up" and backend not in self._observer.unreachable:
                self._outbox.notice("info", "backend can be reached again", pool=pool, backend=name)
        self._logged = lasting

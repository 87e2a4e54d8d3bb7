"""Noticing, and logging, changes in the cluster that are no change of a view."""

from stickylb.cluster.node import Node
from stickylb.cluster.records import BackendId
from stickylb.control.history import Event, History
from stickylb.control.publisher import unreachable

# A backend that has just died also looks unreachable from here alone, until the others vote.
_LASTING = 2.5


class Watcher:
    def __init__(self, node: Node, history: History) -> None:
        self._node, self._history = node, history
        self._pools = node.derived.pools
        self._drift: list[str] = []
        self._excess: dict[str, list[str]] = {}
        self._unreachable: dict[BackendId, float] = {}  # since when
        self._reported: set[BackendId] = set()
        self._had_peers = False

    def pools_changed(self) -> bool:
        """Whether files, members or overrides have changed since the last call."""
        derived, note = self._node.derived, self._history.note
        if derived.pools is self._pools:
            return False
        if derived.drift and derived.drift != self._drift:
            reason = "; ".join(derived.drift)
            note(Event("warning", "the balancers' files have drifted apart", {"reason": reason}))
        elif self._drift and not derived.drift:
            note(Event("info", "the balancers' files agree again", {}))
        excess = {name: pool.excess for name, pool in derived.pools.items() if pool.excess}
        for name, left_out in excess.items():
            if left_out != self._excess.get(name):
                fields = {"pool": name, "left_out": len(left_out), "first": left_out[0]}
                note(Event("error", "a pool is too large for its ring; lower ring.vnodes", fields))
        self._pools, self._drift, self._excess = derived.pools, derived.drift, excess
        return True

    def paths_changed(self, now: float) -> bool:
        """Whether the ways in which workers can reach backends have changed."""
        cut_off, has_peers = unreachable(self._node), bool(self._node.membership.peers)
        failing = self._node.observer.unreachable
        changed = (cut_off, has_peers) != (set(self._unreachable), self._had_peers)
        self._unreachable = {backend: self._unreachable.get(backend, now) for backend in cut_off}
        self._had_peers = has_peers
        lasting = {b for b, since in self._unreachable.items() if now - since >= _LASTING}
        for pool, name in lasting ^ self._reported:
            fields: dict[str, object] = {"pool": pool, "backend": name}
            verdict = self._node.derived.verdicts.get((pool, name))
            if (pool, name) in lasting:
                message = "backend cannot be reached from here; dialling through a peer"
                self._history.note(Event("warning", message, fields))
            elif verdict and verdict.state == "up" and (pool, name) not in failing:
                self._history.note(Event("info", "backend can be reached again", fields))
        self._reported = lasting
        return changed

"""Noticing, and logging, changes in the cluster that are no change of a view."""

from stickylb.cluster.node import Node
from stickylb.cluster.records import BackendId
from stickylb.control.history import Event, History
from stickylb.control.publisher import unreachable


class Watcher:
    def __init__(self, node: Node, history: History) -> None:
        self._node, self._history = node, history
        self._pools = node.agreement.pools
        self._drift: list[str] = []
        self._excess: dict[str, list[str]] = {}
        self._unreachable: set[BackendId] = set()
        self._had_peers = False

    def pools_changed(self) -> bool:
        """Whether files, members or overrides have changed since the last call."""
        agreement, note = self._node.agreement, self._history.note
        if agreement.pools is self._pools:
            return False
        if agreement.drift and agreement.drift != self._drift:
            reason = "; ".join(agreement.drift)
            note(Event("warning", "the balancers' files have drifted apart", {"reason": reason}))
        elif self._drift and not agreement.drift:
            note(Event("info", "the balancers' files agree again", {}))
        excess = {name: pool.excess for name, pool in agreement.pools.items() if pool.excess}
        for name, left_out in excess.items():
            if left_out != self._excess.get(name):
                fields = {"pool": name, "left_out": len(left_out), "first": left_out[0]}
                note(Event("error", "a pool is too large for its ring; lower ring.vnodes", fields))
        self._pools, self._drift, self._excess = agreement.pools, agreement.drift, excess
        return True

    def paths_changed(self) -> bool:
        """Whether the ways in which workers can reach backends have changed."""
        now, has_peers = unreachable(self._node), bool(self._node.membership.peers)
        failing = self._node.observer.unreachable
        for pool, name in now ^ self._unreachable:
            fields: dict[str, object] = {"pool": pool, "backend": name}
            verdict = self._node.agreement.verdicts.get((pool, name))
            if (pool, name) in now:
                message = "backend cannot be reached from here; dialling through a peer"
                self._history.note(Event("warning", message, fields))
            elif verdict and verdict.state == "up" and (pool, name) not in failing:
                self._history.note(Event("info", "backend can be reached again", fields))
        changed = (now, has_peers) != (self._unreachable, self._had_peers)
        self._unreachable, self._had_peers = now, has_peers
        return changed

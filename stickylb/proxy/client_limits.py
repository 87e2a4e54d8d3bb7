"""Enforcing limits.client_connections and limits.client_rate on each client, over all workers."""

from time import monotonic

from stickylb import logs
from stickylb.ipc.client_tables import Connections, Rates
from stickylb.ipc.counters import Rows
from stickylb.ipc.snapshot import Policy, Setup
from stickylb.proxy.admission import Admission
from stickylb.proxy.refusal import Overload
from stickylb.routing.clients import Networks, format_ip, masked

# In each period, a worker logs at most this many refused clients, and each only once for each
# limit.
_MOST_NAMED = 10
_PERIOD = 10.0


class Claim:
    """One connection's count against its client's limits.client_connections."""

    __slots__ = ("_admission", "_client", "_table", "_to_release", "explains", "granted")

    def __init__(self, table: Connections, admission: Admission, client: bytes, most: int) -> None:
        self._table, self._admission, self._client = table, admission, client
        self.granted = table.add(client, most)
        # The connection is refused, but stays open to be told why.
        self.explains = not self.granted and admission.may_explain()
        self._to_release = True

    def release(self) -> None:
        if self._to_release and self.granted:
            self._table.remove(self._client)
        elif self._to_release:
            self._admission.being_refused -= self.explains
        self._to_release = False


class ClientLimits:
    def __init__(self, rows: Rows, admission: Admission) -> None:
        self._connections, self._rates, self._admission = Connections(rows), Rates(rows), admission

    def configure(self, setup: Setup, trusted: Networks) -> None:
        self._most, self._prefix = setup.client_connections, setup.client_prefix
        self._trusted = trusted
        self._named, self._period_ends, self._unnamed = set[tuple[str, bytes]](), 0.0, 0

    def client_of(self, address: bytes) -> bytes:
        return address if len(address) == 4 else masked(address, self._prefix)

    def claim(self, address: bytes) -> Claim | None:
        """Count a new connection against its client's limit. Return None if the client has no
        limit."""
        if self._most is None or address in self._trusted:
            return None
        claim = Claim(self._connections, self._admission, self.client_of(address), self._most)
        if not claim.granted:
            self._admission.count_refusal("client_connections")
            self._name(address, "client_connections", self._most)
        return claim

    def check_rate(self, address: bytes, policy: Policy, now: float) -> None:
        """Raise Overload if a request is over the policy's rate."""
        rate = policy.client_rate
        assert rate is not None
        client = address if len(address) == 4 else self.client_of(address)
        wait = self._rates.charge(client + policy.rate_scope, rate, now)
        if wait and address not in self._trusted:
            self._name(address, "client_rate", f"{rate[0]} in {rate[1]:g}s")
            raise Overload("client_rate", wait)

    def _name(self, address: bytes, key: str, limit: object) -> None:
        client, now = self.client_of(address), monotonic()
        if now >= self._period_ends:
            self._named, self._period_ends = set(), now + _PERIOD
        if (key, client) in self._named or len(self._named) >= _MOST_NAMED:
            self._unnamed += 1
            return
        self._named.add((key, client))
        name = format_ip(client) + ("" if len(client) == 4 else f"/{self._prefix}")
        skipped = {"repeats_not_logged": self._unnamed} if self._unnamed else {}
        logs.log(
            "warning", f"refusing a client past limits.{key}", client=name, limit=limit, **skipped
        )
        self._unnamed = 0

"""`stickylb backend`: each change, and how far it has spread."""

from stickylb.cli import text, waiting
from stickylb.cli.client import Client, Unknown, backend_target
from stickylb.cli.errors import Failure
from stickylb.cli.replies import Outcome, Pool
from stickylb.settings.spelling import closest


class Changes:
    def __init__(self, client: Client, pool: str, name: str) -> None:
        self._client, self._pool, self._name = client, pool, name
        self._target = backend_target(pool, name)

    def add(self, address: str, weight: float | None) -> None:
        outcome = self._ask("PUT", {"address": address, "weight": weight})
        self._report(f"is added at {address}", outcome)
        if outcome.backend and outcome.backend.state == "down":
            text.warn(f"{self._name} is down, {outcome.backend.reason}")

    def remove(self) -> None:
        self._report("is removed", self._ask("DELETE"))
        self._warn_if_none_usable()

    def weight(self, weight: float) -> None:
        self._report(f"has weight {weight:g}", self._ask("PATCH", {"weight": weight}))

    def reset(self) -> None:
        outcome = self._ask("DELETE", below="/overrides")
        if outcome.behind:  # The reply may describe the backend as it was before.
            self._report("has no overrides now", outcome)
        elif outcome.backend is None or outcome.backend.leaving:
            self._report("is out of the pool, as no file has it", outcome)
        else:
            self._report("is as the files have it", outcome)

    def drain(self, deadline: float | None, force: bool) -> None:
        """With no deadline it does not wait."""
        if force and deadline is None:
            self._force()
            self._warn_if_none_usable()
            return
        outcome = self._ask("PATCH", {"draining": True})
        self._report("is draining", outcome)
        pool = self._warn_if_none_usable()
        if deadline is None:
            if load := waiting.load(outcome):
                text.say(f"it still has {load}")
            return
        remaining = waiting.until_drained(self._poll, self._name, pool, deadline)
        if remaining is None:
            return
        late = f"after {text.duration(deadline)}: {remaining}"
        if not force:
            raise Failure(f"{self._name} is still draining {late}; --force would end the wait")
        text.note(f"{self._name} is not drained {late}")
        self._force()

    def enable(self, deadline: float | None) -> None:
        outcome = self._ask("PATCH", {"draining": False})
        if outcome.backend and outcome.backend.leaving:
            raise Failure(f"{self._name} is in no file, and is leaving; `backend add` keeps it")
        self._report("is enabled", outcome)
        if deadline is None:
            if outcome.backend and outcome.backend.state == "down":
                text.warn(f"{self._name} is down, {outcome.backend.reason}")
        elif remaining := waiting.until_up(self._poll, self._name, deadline):
            late = f"after {text.duration(deadline)}: {remaining}"
            raise Failure(f"{self._name} is enabled, but not up {late}")

    def _force(self) -> None:
        outcome = self._ask("PATCH", {"draining": True, "force": True})
        self._report("is drained by force, which ends its sessions and tunnels", outcome)
        if outcome.requests:
            text.warn(f"{self._name} is still answering {text.count(outcome.requests, 'request')}")

    def _ask(self, method: str, body: object = None, below: str = "") -> Outcome:
        try:
            return self._client.ask(Outcome, method, self._target + below, body)
        except Unknown as error:
            if (meant := self._meant()) not in (None, self._name):
                raise Unknown(f"{error.message}; did you mean {meant}?") from None
            raise

    def _meant(self) -> str | None:
        """The backend whose address was given for its name, or whose name is misspelt."""
        status = self._client.status()
        if (pool := status.pools.get(self._pool)) is None:
            overridden = status.absent_pools.get(self._pool, [])
            return closest(self._name, [each.name for each in overridden])
        backends = pool.backends
        at_address = next((each.name for each in backends if each.address == self._name), None)
        return at_address or closest(self._name, [each.name for each in backends])

    def _poll(self) -> Outcome:
        return self._client.ask(Outcome, "GET", self._target)

    def _report(self, what: str, outcome: Outcome) -> None:
        members = text.count(outcome.members, "balancer")
        text.say(f"{self._name} {what}; applied by {outcome.applied} of {members}")
        if names := ", ".join(outcome.unanswered):
            text.warn(f"no answer from {names}; the change follows once it is in touch again")
        if names := ", ".join(outcome.behind):
            text.warn(f"not yet applied by the workers of {names}; it follows when they catch up")
        if names := ", ".join(outcome.dead_and("frozen")):
            text.warn(f"control is frozen on {names}, whose workers may serve without the change")
        if names := ", ".join(outcome.dead_and("unreachable")):
            text.warn(f"could not ask {names}: dead and unreachable, but perhaps still serving")
        if names := ", ".join(outcome.dead_and("gone")):
            text.note(f"did not ask {names}: dead, and no longer running")

    def _warn_if_none_usable(self) -> Pool:
        pool = self._client.status().pools.get(self._pool)
        if pool is None:
            raise Failure(f"pool {self._pool} has gone")
        if not any(backend.usable for backend in pool.backends):
            fate = "go to those that are down or draining" if pool.backends else "are refused"
            text.warn(f"pool {self._pool} has no usable backend left, so new clients {fate}")
        return pool

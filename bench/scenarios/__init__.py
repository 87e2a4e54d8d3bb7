"""The scenarios. To add one, write a function from a `Rig` to a `Report`, and name it here."""

from collections.abc import Callable
from functools import partial
from importlib import import_module

from bench import gossip
from bench.report import Report
from bench.rig import Fault, Rig
from bench.scenarios import (
    backends,
    clients,
    learning,
    memory,
    overload,
    pipelining,
    restarts,
    resting,
    rivals,
    routes,
    sessions,
    soak,
    tcp,
    variants,
)

Scenario = Callable[[Rig], Report]


def _on_the_harness(name: str, rig: Rig) -> Report:
    try:  # it runs on the tests' harness, which the other scenarios can do without
        scenario: Scenario = getattr(import_module(f"bench.scenarios.{name}"), name)
    except ModuleNotFoundError as error:
        raise Fault(f"it needs {error.name}, from requirements-dev.txt") from None
    return scenario(rig)


DEFAULT: dict[str, Scenario] = {
    "small": rivals.small,
    "large": rivals.large,
    "websocket": rivals.websocket,
    "connect": rivals.connect,
    "tls": rivals.tls,
    "tls-connect": rivals.tls_connect,
    "clients": clients.clients,
    "backends": backends.backends,
    "hold": variants.hold,
    "routes": routes.routes,
    "stalled": memory.stalled,
    "pipelining": pipelining.pipelining,
    "idle": memory.idle,
}
ON_REQUEST: dict[str, Scenario] = {
    "tcp": tcp.tcp,
    "rekey": backends.rekey,
    "sessions": sessions.sessions,
    "learning": learning.learning,
    "resting": resting.resting,
    "soak": soak.soak,
    "restarts": restarts.restarts,
    "gossip": gossip.gossip,
    "cluster": partial(_on_the_harness, "cluster"),
    "burst": overload.burst,
    "flood": overload.flood,
    "growth": partial(_on_the_harness, "growth"),
    "guards": variants.guards,
    "apps": variants.apps,
}
SCENARIOS = DEFAULT | ON_REQUEST

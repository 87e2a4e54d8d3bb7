"""The scenarios. To add one, write a function from a `Rig` to a `Report`, and name it here."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module

from bench import gossip
from bench.report import Report
from bench.rig import Fault, Rig
from bench.scenarios import (
    backends,
    clients,
    latency,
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
    for proxy in rig.stickylbs:
        if proxy.worker:
            os.environ["STICKYLB_NATIVE"] = str(proxy.worker)  # the harness reads it on import
    try:  # it runs on the tests' harness, which the other scenarios can do without
        scenario: Scenario = getattr(import_module(f"bench.scenarios.{name}"), name)
    except ModuleNotFoundError as error:
        raise Fault(f"it needs {error.name}, from requirements-dev.txt") from None
    return scenario(rig)


# Together these judge every target of the native engine. `speed` names them all.
SPEED: dict[str, Scenario] = {
    "small": rivals.small,
    "clients": clients.clients,
    "tls": rivals.tls,
    "tls-clients": clients.tls_clients,
    "http2": rivals.http2,
    "http2-clients": clients.http2_clients,
    "connect": rivals.connect,
    "tls-full": rivals.tls_full,
    "tls-connect": rivals.tls_connect,
    "large": rivals.large,
    "websocket": rivals.websocket,
    "tcp": tcp.tcp,
    "latency": latency.latency,
    "logged": variants.logged,
    "idle": memory.idle,
}
DEFAULT: dict[str, Scenario] = SPEED | {
    "backends": backends.backends,
    "hold": variants.hold,
    "routes": routes.routes,
    "stalled": memory.stalled,
    "pipelining": pipelining.pipelining,
}
ON_REQUEST: dict[str, Scenario] = {
    "rekey": backends.rekey,
    "sessions": sessions.sessions,
    "learning": learning.learning,
    "resting": resting.resting,
    "soak": soak.soak,
    "soak-cluster": soak.soak_cluster,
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

"""The scenarios. To add one, write a function from a `Rig` to a `Report`, and name it here."""

from collections.abc import Callable

from bench import gossip
from bench.report import Report
from bench.rig import Rig
from bench.scenarios import memory, rivals, sessions, soak, variants

Scenario = Callable[[Rig], Report]

DEFAULT: dict[str, Scenario] = {
    "small": rivals.small,
    "large": rivals.large,
    "websocket": rivals.websocket,
    "connect": rivals.connect,
    "tls": rivals.tls,
    "tls-connect": rivals.tls_connect,
    "backends": variants.backends,
    "hold": variants.hold,
    "stalled": memory.stalled,
    "idle": memory.idle,
}
ON_REQUEST: dict[str, Scenario] = {
    "sessions": sessions.sessions,
    "soak": soak.soak,
    "gossip": gossip.gossip,
}
SCENARIOS = DEFAULT | ON_REQUEST

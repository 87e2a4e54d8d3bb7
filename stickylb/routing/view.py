"""What the cluster has agreed about a pool: everything that routing depends on."""

from hashlib import sha256
from typing import Literal

import msgspec

from stickylb.settings import Backend, Placement, Sticky, Value

State = Literal["up", "down", "unknown"]


class Avoidance(Value, frozen=True):
    """Why newcomers avoid a backend that is up, and which ring positions still reach it."""

    cause: Literal["failing", "busy", "full", "warming"]
    percent: int = 0
    offset: int = 0


class BackendView(Value, frozen=True):
    """One backend of a `View`, with the verdict on it and what operators have asked."""

    backend: Backend
    state: State = "up"
    leaving: bool = False  # no file has it any more: it is off the ring, and keeps its sessions
    evicted: bool = False  # a forced drain: its tunnels are closed
    released: bool = False  # holds and cookies no longer reach it
    frozen: bool = False  # it has been silent for `grace`, so nothing need wait for it any longer
    avoided: Avoidance | None = None
    abandoned: bool = False  # its tunnels are closed, for `health.on_down`

    @property
    def draining(self) -> bool:
        return self.backend.draining or self.leaving

    @property
    def usable(self) -> bool:
        """Whether a new client may be sent here, though other backends may come first."""
        return self.state == "up" and not self.draining


class View(Value, frozen=True):
    ring: Placement
    sticky: Sticky
    backends: dict[str, BackendView]
    # Holds outlast their settings, so these two can be set when `sticky` has no `hold` or `learn`.
    holding: bool = False  # some balancer has holds
    learned_by: str | None = None  # the `sticky.by` under which keys were learned

    @property
    def holds(self) -> float | None:
        """How long an idle session is held, if this pool keeps a table of them."""
        return None if self.sticky.by in ("cookie", "none") else self.sticky.hold

    @property
    def pins(self) -> bool:
        """Whether sessions are tied to backends, by holds or by our cookie."""
        return bool(self.holds) or self.sticky.by == "cookie"

    @property
    def on_ring(self) -> list[Backend]:
        return [each.backend for each in self.backends.values() if not each.leaving]


def _as_routed(backend: Backend) -> Backend:
    """The backend without the fields that do not affect routing and that the first release
    lacks."""
    if backend.send_proxy or backend.authorities or backend.http2:
        return msgspec.structs.replace(backend, send_proxy=False, authorities=None, http2=False)
    return backend


def routing_digest(views: dict[str, View]) -> str:
    """Equal on balancers that send every client without a hold to the same backend."""
    facts = {
        name: (
            view.ring,
            view.sticky,
            {
                b: (
                    _as_routed(each.backend),
                    each.state,
                    each.leaving,
                    *filter(None, [each.avoided]),
                )
                for b, each in view.backends.items()
            },
        )
        for name, view in views.items()
    }
    return sha256(msgspec.msgpack.encode(facts, order="sorted")).hexdigest()[:16]

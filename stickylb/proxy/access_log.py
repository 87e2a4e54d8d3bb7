"""The lines of the access log, for requests and for tunnels. See docs/reference/metrics.md."""

from collections.abc import Callable
from hashlib import sha256
from time import monotonic

from stickylb import logs
from stickylb.http1.request import Request
from stickylb.proxy.pool import LivePool
from stickylb.proxy.refusal import Forbidden, Refusal
from stickylb.proxy.sticky.session import Session
from stickylb.routing.ring import owner_at

Fields = dict[str, object]
_DIGEST_LENGTH = 12  # hex digits
_REPEATED = {"client", "host", "path", "pool", "backend", "session", "request_id"}
_CLOSE_FRAME = 0x88  # the first byte of a WebSocket Close frame (RFC 6455 5.2)


def request(
    asked: Request,
    trace: Fields,
    refusal: Refusal | None,
    *,
    status: int,
    size: int,
    seconds: float,
    queued: float,
    first_byte: float | None,
    request_id: str,
) -> Fields:
    """Log a request, and return the line's fields. Any text whose length a client chooses is
    truncated."""
    line = {
        "client": trace["client"],
        "method": asked.method[:64],
        "host": asked.host[:255],
        "path": asked.path[:1000],  # the query is left out, as it often holds a secret
        "status": status,
        "bytes": size,
        "seconds": round(seconds, 4),
        **trace,
        "queue_seconds": round(queued, 4),
    }
    if first_byte is not None:
        line["first_byte_seconds"] = round(first_byte, 4)
    if request_id:
        line["request_id"] = request_id
    if refusal is not None:
        line["reason"] = refusal.reason
    if isinstance(refusal, Forbidden):
        line["guard"] = refusal.guard
    line["protocol"] = "HTTP/1.1" if asked.modern else "HTTP/1.0"
    line["user_agent"] = (asked.header("User-Agent") or "")[:256]
    logs.access("request", **line)
    return line


def digest(key: str) -> str:
    """A short hash of a session's key, by which to follow the session through the log. It does not
    reveal a key that cannot be guessed."""
    return key and sha256(key.encode("utf-8", "surrogateescape")).hexdigest()[:_DIGEST_LENGTH]


def chosen_by(pool: LivePool, position: int, session: Session | None, backend: str) -> str:
    """Why `backend` was the first to be tried."""
    if session is not None and session.pin is not None and session.pin > 0:
        if session.pinned != backend or session.had_lost_its_backend:
            return "failover"
        return "hold" if session.cookie is None else "cookie"
    if session is not None and session.unbound and pool.spec.placement not in (None, "ip"):
        return str(pool.spec.placement)
    owner = pool.backends.get(owner_at(pool.tiers.ring, position)) if pool.tiers.eligible else None
    return "failover" if owner and owner.name != backend and owner.spec.down else "ring"


class TunnelRecord:
    """What is logged of a tunnel when it closes."""

    __slots__ = ("_began", "_closer", "_ending", "_fields", "_is_websocket", "_sent")

    def __init__(self, opened: Fields, head: int = 0, is_websocket: bool = False) -> None:
        """`opened` is the line that was logged for the request or the connection. `head` is the
        size of the response that opened the tunnel, which is not counted."""
        self._fields = {name: value for name, value in opened.items() if name in _REPEATED}
        self._is_websocket, self._began = is_websocket, monotonic()
        self._sent = {"client": 0, "backend": -head}
        self._closer: str | None = None
        self._ending: tuple[str, str] | None = None

    def counting(self, side: str, write: Callable[[bytes], None]) -> Callable[[bytes], None]:
        """Wrap `write` so that it counts the bytes that `side`, the client or the backend,
        sends."""

        def forward(data: bytes) -> None:
            self._sent[side] += len(data)
            # The server closes a WebSocket's connection whichever side asked, so remember which
            # side sent the first Close frame.
            if self._is_websocket and self._closer in (None, side):
                self._closer = side if _is_close_frame(data) else None
            write(data)

        return forward

    def ended(self, by: str, reason: str) -> None:
        """Record who ended the tunnel, and why. Only the first call counts, as later events are its
        consequences."""
        self._ending = self._ending or ((self._closer, "closed") if self._closer else (by, reason))

    def write(self) -> None:
        assert self._ending is not None
        logs.access(
            "tunnel closed",
            **self._fields,
            bytes_from_client=self._sent["client"],
            bytes_from_backend=max(0, self._sent["backend"]),
            seconds=round(monotonic() - self._began, 4),
            ended_by=self._ending[0],
            reason=self._ending[1],
        )


def _is_close_frame(data: bytes) -> bool:
    """Whether one read is exactly a WebSocket Close frame. Frames are not parsed, so a Close frame
    that shares a read with others is missed."""
    if len(data) < 2 or data[0] != _CLOSE_FRAME:
        return False
    is_masked, length = divmod(data[1], 128)
    return len(data) == 2 + 4 * is_masked + length

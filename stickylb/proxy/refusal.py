"""Why the balancer will not serve a request or a connection."""

from math import ceil


class Refusal(Exception):
    def __init__(self, status: int, reason: str, location: str | None = None) -> None:
        """`reason` is our own text, and never a client's or a backend's."""
        super().__init__(reason)
        self.status, self.reason, self.location = status, reason, location


class Forbidden(Refusal):
    def __init__(self, guard: str) -> None:
        """`guard` names the route whose `allow` refused the client. It is only for the log."""
        super().__init__(403, "this client's address is not allowed here")
        self.guard = guard


_FOR_NOW = {
    "queue_full": (503, "the queue for the backend is full"),
    "queue_timeout": (503, "the backend had no free slot in time"),
    "backend_backlog": (503, "too many requests are waiting for the backend"),
    "client_connections": (429, "this client has too many connections"),
    "client_rate": (429, "this client has sent too many requests"),
    "connections": (503, "the balancer has too many connections"),
    "shortage": (503, "the balancer is overloaded"),
    "no_backend": (503, "there is no backend"),
    "maintenance": (503, "the service is down for maintenance"),
}


class Overload(Refusal):
    """A refusal of a good request, which may be sent again later."""

    def __init__(self, cause: str, retry_after: float = 1) -> None:
        """`cause` is the label under which the refusal is counted."""
        super().__init__(*_FOR_NOW[cause])
        self.cause, self.retry_after = cause, max(1, ceil(retry_after))

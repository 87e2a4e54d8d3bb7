"""Why the balancer will not serve a request or a connection."""


class Refusal(Exception):
    def __init__(self, status: int, reason: str, location: str | None = None) -> None:
        """`reason` is ours, never a client's or a backend's."""
        super().__init__(reason)
        self.status, self.reason, self.location = status, reason, location

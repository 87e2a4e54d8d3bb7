"""What a worker knows of one request's session."""

from stickylb.ipc.counters import PLACED, Row


class Session:
    # What few requests need stays on the class, where it costs nothing to set up.
    text: str | None = None  # the key as the client sent it, where a backend may issue another
    unknown = False  # it is a learned key that has no hold
    issued = False  # its response has issued a key, which has yet to count as having come back
    issued_key: str | None = None  # that key, for the log
    had_lost_its_backend = False  # its pin reached none, until that key gave it another
    reported = False  # control has been told of this request
    refresh_at = 0.0  # its hold needs no look before this
    cookie: str | None = None  # the name under which ours may be set
    has_second_cookie = False  # the request has ours under its second name
    unbound = False  # nothing binds the request yet, so it may go to any backend
    _placed_on: Row | None = None

    def __init__(self, key: int = 0, pin: int | None = None, pinned: str | None = None) -> None:
        self.key = key  # what its hold is filed under; zero if it can have none
        self.pin = pin  # the token in its hold or its cookie
        self.pinned = pinned  # the backend, if that token still reaches it

    @property
    def in_doubt(self) -> bool:
        """Whether it may be only this worker that does not know where the session belongs."""
        if self.pinned is not None or self.pin is None or self.pin < 0:
            return self.unknown
        return bool(self.key or self.cookie)

    def place_on(self, row: Row) -> None:
        """Count it for a backend until its hold is counted, or else a burst would all go there."""
        self._placed_on = row
        row.words[PLACED] += 1

    def move_placement(self, row: Row) -> None:
        if self._placed_on is not None:
            self.end_placement()
            self.place_on(row)

    def end_placement(self) -> None:
        if self._placed_on is not None:
            self._placed_on.words[PLACED] -= 1
            self._placed_on = None

    def unpinnable(self, backend: str) -> "Session":
        """For a pinned request that leaves a `backend` which only this balancer cannot reach.

        The others would not send its client where it now goes, so it must pin nothing there. A key
        that the next backend issues is still learned. This is not for a session that is pinned
        nowhere: that one begins wherever it is served, and must be held there.
        """
        session = Session(pinned=backend)
        session.text, session.has_second_cookie = self.text, self.has_second_cookie
        return session

    def stays(self, backend: str, tunnel: bool) -> bool:
        """Whether its pin holds good after `backend` has served it.

        A session that is pinned elsewhere stays so, as that backend may be merely busy. But a
        tunnel stays where it opens, so its session must follow it.
        """
        return self.pinned == backend or (self.pinned is not None and not tunnel)

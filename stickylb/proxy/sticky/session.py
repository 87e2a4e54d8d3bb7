"""What a worker knows of one request's session."""

from stickylb.ipc.counters import PLACED, Row


class Session:
    # Attributes that few requests set have class defaults, which cost nothing for each instance.
    # The key as the client sent it, to compare with any that the backend issues.
    text: str | None = None
    unknown = False  # the pool learns keys, and this key has no hold
    # The response has issued a key, and its client does not yet count as having come back.
    issued = False
    issued_key: str | None = None  # the key that the response issued, for the log
    # The session was not pinned to the backend that issued its new key, for the log.
    had_lost_its_backend = False
    reported = False  # control has been told of this request
    refresh_at = 0.0  # the session's hold need not be checked before this time
    # The name under which our cookie may be set, or None if it must not be.
    cookie: str | None = None
    has_second_cookie = False  # the request has our cookie under its second name
    unbound = False  # nothing ties the request to a backend yet, so it may go to any
    _placed_on: Row | None = None

    def __init__(self, key: int = 0, pin: int | None = None, pinned: str | None = None) -> None:
        self.key = key  # the key of its hold in the table, or zero if it can have no hold
        self.pin = pin  # the token in its hold or its cookie
        self.pinned = pinned  # the backend that the token names, if it keeps sessions

    @property
    def in_doubt(self) -> bool:
        """Whether a peer may know where the session belongs, though this worker does not."""
        if self.pinned is not None or self.pin is None or self.pin < 0:
            return self.unknown
        return bool(self.key or self.cookie)

    def place_on(self, row: Row) -> None:
        """Count the session in a backend's load until its hold is counted. Otherwise a burst of new
        sessions would all go to that backend."""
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
        """The session to use when a pinned request fails over from a `backend` that only this
        balancer cannot reach.

        The peers still send the client to that backend, so no hold or cookie may move. A key that
        the next backend issues is still learned. This is not for a session that is pinned nowhere,
        which begins wherever it is served, and must be held there.
        """
        session = Session(pinned=backend)
        session.text, session.has_second_cookie = self.text, self.has_second_cookie
        return session

    def stays(self, backend: str, tunnel: bool) -> bool:
        """Whether the session keeps its current pin after `backend` has served it.

        A session that is pinned to another backend stays there, as that backend may be merely busy.
        But a tunnel stays where it opens, so its session must move with it.
        """
        return self.pinned == backend or (self.pinned is not None and not tunnel)

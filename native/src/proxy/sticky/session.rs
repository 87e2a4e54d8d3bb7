//! What a worker knows of one request's session.

use crate::ipc::counters::Gauge;

/// The backend's token, as a session's hold or cookie gives it.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Pin {
    #[default]
    None,
    /// The cookie's value is not a token.
    Mangled,
    Token(u64),
}

impl Pin {
    pub fn token(self) -> Option<u64> {
        if let Self::Token(token) = self { Some(token) } else { None }
    }
}

/// One of the two names of our cookie.
#[derive(Clone, Copy, PartialEq)]
pub enum Name {
    First,
    Second,
}

#[derive(Default)]
pub struct Session {
    /// The key of its hold in the table, or zero if it can have no hold.
    pub key: u64,
    pub pin: Pin,
    /// The token in `pin`, if its backend keeps sessions.
    pub pinned: Option<u64>,
    /// The key as the client sent it, to compare with any that the backend issues.
    pub text: Option<Box<[u8]>>,
    /// The pool learns keys, and this key has no hold.
    pub unknown: bool,
    /// The response has issued a key, and its client does not yet count as having come back.
    pub issued: bool,
    /// The key that the response issued, for the log.
    pub issued_key: Option<Box<[u8]>>,
    /// The session was not pinned to the backend that issued its new key, for the log.
    pub had_lost_its_backend: bool,
    /// Control has been told of this request.
    pub reported: bool,
    /// The session's hold need not be checked before this time.
    pub refresh_at: f64,
    /// The name under which our cookie may be set, or None if it must not be.
    pub cookie: Option<Name>,
    pub has_second_cookie: bool,
    /// Nothing ties the request to a backend yet, so it may go to any.
    pub unbound: bool,
    /// Counts the session in a backend's load until its hold is counted. Otherwise a burst of new
    /// sessions would all go to that backend.
    pub placed: Option<Gauge>,
}

impl Session {
    /// Whether a peer may know where the session belongs, though this worker does not.
    pub fn is_in_doubt(&self) -> bool {
        match (self.pin, self.pinned) {
            (Pin::Token(_), None) => self.key != 0 || self.cookie.is_some(),
            _ => self.unknown,
        }
    }

    /// Call this when a pinned request fails over from a backend that only this balancer cannot
    /// reach.
    ///
    /// The peers still send the client to that backend, so no hold or cookie may move. A key that
    /// the next backend issues is still learned.
    pub fn make_unpinnable(&mut self, token: u64) {
        let (text, has_second_cookie) = (self.text.take(), self.has_second_cookie);
        *self = Self { pinned: Some(token), text, has_second_cookie, ..Self::default() };
    }

    /// Whether the session keeps its current pin after the backend with this token has served it.
    ///
    /// A session that is pinned to another backend stays there, as that backend may be merely busy.
    /// But a tunnel stays where it opens, so its session must move with it.
    pub fn stays(&self, token: u64, tunnel: bool) -> bool {
        self.pinned.is_some_and(|pinned| pinned == token || !tunnel)
    }
}

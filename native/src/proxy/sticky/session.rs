//! What a worker knows of one request's session.

use crate::ipc::counters::Gauge;

/// What its hold or its cookie says.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Pin {
    #[default]
    None,
    /// The cookie's value is no token.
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
    /// What its hold is filed under, or zero if it can have none.
    pub key: u64,
    pub pin: Pin,
    /// The token, if that still reaches its backend.
    pub pinned: Option<u64>,
    /// The key as the client sent it, where a backend may issue another.
    pub text: Option<Box<[u8]>>,
    /// It is a learned key that has no hold.
    pub unknown: bool,
    /// Its response has issued a key, which has yet to count as having come back.
    pub issued: bool,
    /// That key, for the log.
    pub issued_key: Option<Box<[u8]>>,
    /// Its pin reached no backend, until that key gave it another.
    pub had_lost_its_backend: bool,
    /// Control has been told of this request.
    pub reported: bool,
    /// Its hold needs no look before this.
    pub refresh_at: f64,
    /// The name under which ours may be set.
    pub cookie: Option<Name>,
    pub has_second_cookie: bool,
    /// Nothing binds the request yet, so it may go to any backend.
    pub unbound: bool,
    /// It counts for a backend until its hold does, or else a burst would all go there.
    pub placed: Option<Gauge>,
}

impl Session {
    /// Whether it may be only this worker that does not know where the session belongs.
    pub fn is_in_doubt(&self) -> bool {
        match (self.pin, self.pinned) {
            (Pin::Token(_), None) => self.key != 0 || self.cookie.is_some(),
            _ => self.unknown,
        }
    }

    /// For a request that leaves a backend which only this balancer cannot reach.
    ///
    /// The others would not send its client where it now goes, so it must pin nothing there. A key
    /// that the next backend issues is still learned.
    pub fn make_unpinnable(&mut self, token: u64) {
        let (text, has_second_cookie) = (self.text.take(), self.has_second_cookie);
        *self = Self { pinned: Some(token), text, has_second_cookie, ..Self::default() };
    }

    /// Whether its pin holds good after the backend with this token has served it.
    ///
    /// A session that is pinned elsewhere stays so, as that backend may be merely busy. But a
    /// tunnel stays where it opens, so its session must follow it.
    pub fn stays(&self, token: u64, tunnel: bool) -> bool {
        self.pinned.is_some_and(|pinned| pinned == token || !tunnel)
    }
}

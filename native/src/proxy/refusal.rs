//! Why the balancer will not serve a request or a connection.

use crate::http1::syntax::Malformed;

/// Why a good request is refused for now. The order is that of the refusals' counters.
#[derive(Clone, Copy)]
pub enum Overload {
    QueueFull,
    QueueTimeout,
    BackendBacklog,
    ClientConnections,
    ClientRate,
    Connections,
    Shortage,
    NoBackend,
    Maintenance,
}

#[derive(Clone)]
pub enum Detail {
    None,
    /// The cause, and the seconds for Retry-After.
    Overload(Overload, u32),
    Location(Box<[u8]>),
    /// The name of the route whose `allow` refused the client. It is only for the log.
    Guard(Box<str>),
}

#[derive(Clone)]
pub struct Refusal {
    pub status: u16,
    /// Our own text, and never a client's or a backend's.
    pub reason: &'static str,
    pub detail: Detail,
}

impl Refusal {
    pub fn new(status: u16, reason: &'static str) -> Self {
        Self { status, reason, detail: Detail::None }
    }

    pub fn redirect(status: u16, reason: &'static str, location: &[&[u8]]) -> Self {
        Self { status, reason, detail: Detail::Location(location.concat().into()) }
    }

    pub fn forbidden(guard: &str) -> Self {
        let reason = "this client's address is not allowed here";
        Self { status: 403, reason, detail: Detail::Guard(guard.into()) }
    }
}

impl Overload {
    pub fn retry_after(self, seconds: f64) -> Refusal {
        let (status, reason) = match self {
            Self::QueueFull => (503, "the queue for the backend is full"),
            Self::QueueTimeout => (503, "the backend had no free slot in time"),
            Self::BackendBacklog => (503, "too many requests are waiting for the backend"),
            Self::ClientConnections => (429, "this client has too many connections"),
            Self::ClientRate => (429, "this client has sent too many requests"),
            Self::Connections => (503, "the balancer has too many connections"),
            Self::Shortage => (503, "the balancer is overloaded"),
            Self::NoBackend => (503, "there is no backend"),
            Self::Maintenance => (503, "the service is down for maintenance"),
        };
        Refusal { status, reason, detail: Detail::Overload(self, seconds.ceil().max(1.0) as u32) }
    }
}

impl From<Overload> for Refusal {
    fn from(cause: Overload) -> Self {
        cause.retry_after(1.0)
    }
}

impl From<Malformed> for Refusal {
    fn from(error: Malformed) -> Self {
        Self::new(error.status, error.reason)
    }
}

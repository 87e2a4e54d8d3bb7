//! What happens when a backend fails a request, and what is reported against the backend.
//!
//! - If nothing was sent, any request moves to the next backend on its preference list.
//! - An idempotent request is sent again if we still have its body, and its connection fails before
//!   any byte of a response. It goes to the same backend if the connection was a reused one, which
//!   may only have been closed for idleness. Otherwise it goes to the next backend.
//! - A request of any method is sent again if an HTTP/2 backend says that it has not acted on it.
//! - An idempotent request also moves to the next backend if its own is found to be frozen.
//! - Nothing is tried again after a timeout.

use std::io;
use std::rc::Rc;

use super::Exchange;
use crate::alarms::monotonic;
use crate::ipc::counters::ErrorKind;
use crate::ipc::messages::Failure;
use crate::proxy::backend::Backend;
use crate::proxy::client::Client;
use crate::proxy::client_limits::client_of;
use crate::proxy::http::orphan;
use crate::proxy::pool::Pool;
use crate::proxy::queueing::Queue;
use crate::proxy::refusal::Refusal;
use crate::proxy::upstream::{Fault, Upstream};
use crate::routing::clients::with_packed;
use crate::routing::ring::position;
use crate::shortages::is_shortage;

/// The most backends that one request is sent to, so that a request which crashes backends cannot
/// crash them all.
const MOST_SENT: u8 = 3;
/// How many times a backend may refuse a request's stream on a new connection before it is blamed.
const MOST_REFUSED: u8 = 2;
/// A client that hangs up after this long with no answer casts doubt on the backend.
const LONG_WAIT: f64 = 5.0;

impl<C: Client> Exchange<'_, C> {
    /// RFC 9110 9.2.2
    pub(super) fn is_idempotent(&self) -> bool {
        matches!(
            self.request.method(),
            b"GET" | b"HEAD" | b"OPTIONS" | b"TRACE" | b"PUT" | b"DELETE"
        )
    }

    pub(super) fn is_replayable(&self) -> bool {
        self.body.is_some() && self.is_idempotent()
    }

    /// Records a failed dial, and returns the next backend to try.
    pub(super) fn dial_failed(
        &mut self,
        pool: &Pool,
        backend: &Rc<Backend>,
        error: &io::Error,
    ) -> Result<Rc<Backend>, Refusal> {
        if is_shortage(error) {
            return self.dispatch.dial_failed(pool, backend, error);
        }
        self.note_failure(backend, true);
        self.dispatch.dial_failed(pool, backend, error).map_err(|unreachable| {
            if self.failed_after_sending == 0 {
                return unreachable;
            }
            self.dispatch.go_to(backend);
            Fault::closed().refusal()
        })
    }

    /// Records a failed request. Returns the next backend to try, or None if this one is to be
    /// dialled again.
    pub(super) fn backend_failed(
        &mut self,
        pool: &Pool,
        backend: &Backend,
        upstream: Upstream,
        fault: &Fault,
    ) -> Result<Option<Rc<Backend>>, Refusal> {
        let is_unanswered = !upstream.has_answered();
        let may_repeat = match fault {
            Fault::Unprocessed => is_unanswered && self.body.is_some(),
            Fault::Reset(_) | Fault::Frozen => is_unanswered && self.is_replayable(),
            _ => false,
        };
        let is_routine = match fault {
            Fault::Unprocessed => upstream.is_reused() || self.repeats < MOST_REFUSED,
            Fault::Reset(_) => upstream.is_reused(),
            _ => false,
        };
        if may_repeat && is_routine {
            (self.repeats, self.dispatch.retries) = (self.repeats + 1, self.dispatch.retries + 1);
            return Ok(None);
        }
        let silence = format!("silent for {}s", self.route.policy.response_timeout);
        let (kind, reason) = match fault {
            Fault::Reset(reason) => (ErrorKind::Reset, &**reason),
            // A backend may close a connection with GOAWAY at any time, so it is not blamed.
            Fault::Unprocessed if is_routine => return Err(fault.refusal()),
            Fault::Unprocessed => (ErrorKind::Reset, "it refused the stream"),
            Fault::Malformed(reason) => (ErrorKind::Malformed, *reason),
            Fault::Timeout => (ErrorKind::Timeout, &*silence),
            Fault::Frozen => (ErrorKind::Timeout, "it is frozen"),
            Fault::Cancelled => return Err(fault.refusal()),
        };
        self.shared.dialler.blame(backend, kind, "a backend failed a request", reason);
        if let Fault::Frozen = fault {
            // The frozen backend has lost its sessions, so this one now belongs to whichever
            // backend serves it.
            if let Some(session) = &mut self.dispatch.session {
                session.pinned.take_if(|token| *token == backend.token);
            }
        } else if kind != ErrorKind::Malformed {
            self.note_failure(backend, true);
        }
        if kind == ErrorKind::Reset && is_unanswered {
            self.shared.control.connection_failed(&backend.pool, &backend.name);
        }
        if kind == ErrorKind::Timeout
            || upstream.has_vanished(self.route.policy.acknowledgement_timeout)
        {
            upstream.distrust(backend, matches!(fault, Fault::Frozen));
        }
        (self.failed_after_sending, self.repeats) = (self.failed_after_sending + 1, 0);
        self.heard = monotonic();
        let next = (may_repeat && self.failed_after_sending < MOST_SENT)
            .then(|| self.dispatch.fail_over(pool, backend));
        next.flatten().map(Some).ok_or_else(|| fault.refusal())
    }

    /// Leaves a backend when the exchange ends for a reason on the client's side, or on ours.
    pub(super) fn abandon(&mut self, backend: &Backend, upstream: Upstream) {
        if upstream.has_answered() || self.client.is_uploading() {
            return;
        }
        // The backend has the whole request, and has yet to say anything.
        let silence = monotonic() - self.heard;
        if silence >= LONG_WAIT {
            self.note_failure(backend, false);
        }
        if let Upstream::Http1(connection) = upstream
            && let Some(slot) = self.slot.take_if(|_| backend.slots.borrow().is_some())
        {
            orphan::keep(connection.wire, slot, self.route.policy.response_timeout - silence);
        }
    }

    /// Reports a failure as evidence against a backend. It is no evidence if the request has
    /// already failed elsewhere, or went through a relay, as the request or the relay may be at
    /// fault.
    fn note_failure(&self, backend: &Backend, proven: bool) {
        if proven {
            Queue::served(backend, true, monotonic());
        }
        if self.dispatch.failed.is_empty() && !backend.spec().relayed {
            let held = self.dispatch.session.as_ref().filter(|session| session.pinned.is_some());
            let address =
                with_packed(client_of(self.dispatch.client.address, &self.routes.setup), position);
            let client =
                held.map_or(0, |session| session.key % (1 << 30)) << 32 | u64::from(address);
            backend.note_failure(Failure { client, sent: self.sent, proven });
        }
    }
}

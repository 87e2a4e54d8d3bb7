//! What goes on whenever an exchange waits: the upload, the watch for a hang-up, and the timeouts.

use std::future::poll_fn;
use std::task::{Context, Poll};

use super::{Exchange, MOST_REPLAYED, Setback};
use crate::alarms::{NEVER, monotonic};
use crate::proxy::backend::{Backend, LOOKS_APART};
use crate::proxy::client::{Client, Failure};
use crate::proxy::pool::Pool;
use crate::proxy::refusal::Refusal;
use crate::proxy::upstream::{Fault, Upstream};
use crate::proxy::wire::{Stall, with_buffer};

/// The most bytes of a body that are kept over HTTP/2. A backend that is closing a connection may
/// be sent a whole window before its GOAWAY reaches us.
const MOST_REPLAYED_OVER_HTTP2: u64 = 1 << 20;

impl<C: Client> Exchange<'_, C> {
    /// Waits for `step`, while the request has no connection to a backend.
    pub(super) async fn attend<T>(
        &mut self,
        mut step: impl FnMut(&mut Self, &mut Context) -> Poll<Result<T, Failure>>,
    ) -> Result<T, Failure> {
        poll_fn(|cx| {
            self.tend(cx, None)?;
            step(self, cx)
        })
        .await
    }

    /// Waits for `step`, and enforces the timeout of whichever end must act next.
    pub(super) async fn drive<T>(
        &mut self,
        pool: &Pool,
        backend: &Backend,
        upstream: &mut Upstream,
        mut step: impl FnMut(&mut Self, &mut Upstream, &mut Context) -> Poll<Result<T, Setback>>,
    ) -> Result<T, Setback> {
        poll_fn(|cx| {
            self.tend(cx, Some(upstream))?;
            let outcome = step(self, upstream, cx);
            if outcome.is_pending() {
                if let (Upstream::Http2(stream), Some(_)) = (&mut *upstream, &self.behind) {
                    stream.gather(cx);
                }
                if self.alarm.has_rung() {
                    self.look(pool, backend, upstream, monotonic())?;
                }
                self.alarm.set(self.deadline().min(self.next_look));
            }
            outcome
        })
        .await
    }

    // The upload.

    /// Passes on what the client sends, no faster than the backend takes it.
    pub(super) fn tend(
        &mut self,
        cx: &mut Context,
        mut upstream: Option<&mut Upstream>,
    ) -> Result<(), Failure> {
        if self.shared.is_cutting() {
            return Err(Failure::Dropped);
        }
        loop {
            let is_full = match &mut upstream {
                Some(upstream) => upstream.poll_flush(cx).is_pending(),
                None => self.uploaded > MOST_REPLAYED,
            };
            if std::mem::replace(&mut self.is_congested, is_full) && !is_full {
                self.heard = monotonic();
            }
            if is_full || !self.client.is_uploading() {
                return self.client.watch(cx);
            }
            let read = with_buffer(|buffer| match self.client.poll_body(cx, buffer)? {
                Poll::Ready(size) => {
                    self.body_received(cx, &buffer[..size], &mut upstream).map(Some)
                }
                Poll::Pending => Ok(None),
            });
            if read?.is_none() {
                return Ok(());
            }
        }
    }

    fn body_received(
        &mut self,
        cx: &mut Context,
        data: &[u8],
        upstream: &mut Option<&mut Upstream>,
    ) -> Result<(), Failure> {
        (self.uploaded, self.heard) = (self.uploaded + data.len() as u64, monotonic());
        self.check_size(self.uploaded)?;
        self.awaits_continue &= data.is_empty();
        if let Some(upstream) = upstream {
            upstream.send_body(cx, data, !self.client.is_uploading());
            self.forget_body_unless_needed(upstream);
        }
        if let Some(body) = &mut self.body {
            body.extend_from_slice(data);
        }
        Ok(())
    }

    /// Drops the kept body if the request cannot be sent again. Over HTTP/2 it is kept for any
    /// method, because the backend can say that it has not acted on the request.
    pub(super) fn forget_body_unless_needed(&mut self, upstream: &Upstream) {
        let is_needed = match upstream {
            Upstream::Http1(_) => self.is_idempotent() && self.uploaded <= MOST_REPLAYED,
            Upstream::Http2(_) => self.uploaded <= MOST_REPLAYED_OVER_HTTP2,
        };
        self.body.take_if(|_| !is_needed);
    }

    // The download.

    /// Whether the client has taken all that it was sent.
    pub(super) fn is_client_ready(&mut self, cx: &mut Context) -> Result<bool, Failure> {
        if self.client.poll_flush(cx)?.is_pending() {
            self.behind.get_or_insert_with(|| Stall::new(monotonic()));
        } else if self.behind.take().is_some() {
            self.heard = monotonic();
        }
        Ok(self.behind.is_none())
    }

    pub(super) fn backend_spoke(&mut self, backend: &Backend) {
        self.heard = monotonic();
        backend.heard.set(self.heard);
    }

    // Timeouts.

    /// Whether we are waiting for the client to send more of its body.
    fn is_owed(&self) -> bool {
        self.client.is_uploading() && !(self.is_congested || self.awaits_continue)
    }

    /// How long the end that we wait for may be silent. A gRPC stream may be idle for as long as a
    /// tunnel.
    fn patience(&self) -> f64 {
        let (policy, is_owed) = (&self.route.policy, self.is_owed());
        if (is_owed || self.status != 0) && self.request.is_grpc() {
            policy.tunnel_timeout
        } else if is_owed {
            self.routes.setup.idle_timeout
        } else {
            policy.response_timeout
        }
    }

    fn deadline(&self) -> f64 {
        self.behind.as_ref().map_or(self.heard + self.patience(), |stall| stall.next_look)
    }

    fn look(
        &mut self,
        pool: &Pool,
        backend: &Backend,
        upstream: &Upstream,
        now: f64,
    ) -> Result<(), Setback> {
        let (policy, idle) = (&self.route.policy, self.routes.setup.idle_timeout);
        if let Some(stall) = &mut self.behind {
            if stall.has_lasted(idle, self.client.backlog(), now) {
                return Err(Failure::Dropped.into());
            }
        } else if now >= self.deadline() {
            let stalled = Failure::from(Refusal::new(408, "the request's body stalled"));
            return Err(if self.is_owed() { stalled.into() } else { Fault::Timeout.into() });
        } else if self.is_frozen(backend, now) {
            return Err(Fault::Frozen.into());
        }

        // Until the response begins and the upload ends, the backend may have data that it has yet
        // to acknowledge.
        let is_in_doubt = self.status == 0 || self.client.is_uploading();
        let wait = policy.acknowledgement_timeout;
        if is_in_doubt && now >= self.heard + wait && upstream.has_vanished(wait) {
            return Err(Fault::Reset("connection timed out".into()).into());
        }
        let next_doubt =
            if is_in_doubt { (self.heard + wait).max(now + wait / 2.0) } else { NEVER };
        let next_freeze = if backend.spec().frozen_after.is_some() { now } else { NEVER };
        let next = self.keep_session(pool, backend, now).min(next_freeze).max(now + LOOKS_APART);
        self.next_look = next.min(next_doubt);
        Ok(())
    }

    /// Whether to give up on a frozen backend. Control knows only that the backend's probes time
    /// out, which also happens when it is merely busy. So while any of this worker's connections
    /// hears from the backend, all of them stay.
    fn is_frozen(&self, backend: &Backend, now: f64) -> bool {
        // A backend may rightly be silent during a long upload. If it were frozen, the upload would
        // stall.
        let is_taking =
            self.uploaded > MOST_REPLAYED && Some(now - self.heard) < backend.spec().frozen_after;
        // After a stall of our own, what the backend has sent meanwhile is still unread.
        backend.is_frozen(now) && !is_taking && !self.shared.control.was_stalled(now)
    }

    /// Keeps the session's hold alive during a long request, and returns when to look again. A
    /// backend that has answered nobody since the request was sent may never serve the session. So
    /// it keeps a hold that it already has, but gets no new one.
    fn keep_session(&mut self, pool: &Pool, backend: &Backend, now: f64) -> f64 {
        let Some(session) =
            self.dispatch.session.as_mut().filter(|_| pool.view().spec.hold.is_some())
        else {
            return NEVER;
        };
        let is_served =
            session.pinned == Some(backend.token) || backend.answered.get() >= self.sent;
        if !is_served || now - self.dispatch.started <= 0.25 {
            return now;
        }
        let next = pool.keep_alive(session, backend, now);
        // The response may yet issue a key, which would need a hold.
        next.unwrap_or(if self.status == 0 { now } else { NEVER })
    }
}

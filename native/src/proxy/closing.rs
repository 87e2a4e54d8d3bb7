//! Sending a client the last of its data, and closing its connection in good order.

use std::future::poll_fn;
use std::task::{Context, Poll};

use super::shared::Shared;
use super::wire::{Stall, Wire};
use crate::alarms::{Alarm, monotonic};

// Closing a socket that has unread bytes resets it, and the client may lose our answer. So we keep
// reading until the client closes or falls quiet (RFC 9112 9.6).
const LINGER_QUIET: f64 = 2.0;
const LINGER_LONGEST: f64 = 30.0;

/// Polls `send` until it finishes. `send` returns `Ok` with whether it succeeded, or `Err` with the
/// number of bytes that the client has yet to take.
///
/// Returns false if the client is gone, has taken nothing for `timeouts.idle`, or is cut by a stop.
pub async fn deliver(
    shared: &Shared,
    alarm: &Alarm,
    mut send: impl FnMut(&mut Context) -> Result<bool, usize>,
) -> bool {
    let mut stall = None;
    poll_fn(|cx| {
        let backlog = match send(cx) {
            Ok(is_whole) => return Poll::Ready(is_whole),
            Err(backlog) => backlog,
        };
        let (now, idle) = (monotonic(), shared.routes().setup.idle_timeout);
        let stall = stall.get_or_insert(Stall::new(now));
        if shared.is_cutting() || (alarm.has_rung() && stall.has_lasted(idle, backlog, now)) {
            return Poll::Ready(false);
        }
        alarm.set(stall.next_look);
        Poll::Pending
    })
    .await
}

fn progress(polled: Poll<std::io::Result<()>>, wire: &Wire) -> Result<bool, usize> {
    if let Poll::Ready(outcome) = polled { Ok(outcome.is_ok()) } else { Err(wire.backlog()) }
}

pub async fn flush(shared: &Shared, wire: &mut Wire, alarm: &Alarm) -> bool {
    deliver(shared, alarm, |cx| progress(wire.poll_flush(cx), wire)).await
}

/// Sends what is left, so that the connection can be closed. `resets` says that the socket is set
/// to reset on close, which is undone once everything is sent.
pub async fn hang_up(shared: &Shared, wire: &mut Wire, alarm: &Alarm, resets: bool) {
    let is_whole = deliver(shared, alarm, |cx| progress(wire.poll_goodbye(cx), wire)).await;
    if resets || !is_whole {
        wire.reset_on_close(!is_whole);
    }
}

/// Like `hang_up`, but first reads and discards whatever the client is still sending.
pub async fn linger(shared: &Shared, wire: &mut Wire, alarm: &Alarm, resets: bool) {
    let (began, mut is_open) = (monotonic(), true);
    let (mut heard, mut stall) = (began, Stall::new(began));
    wire.unread = Vec::new();
    let lingering = poll_fn(|cx| {
        let _ = wire.poll_shut(cx);
        while is_open && let Poll::Ready(has_more) = wire.poll_discard(cx) {
            (is_open, heard) = (has_more, monotonic());
        }
        let (now, idle) = (monotonic(), shared.routes().setup.idle_timeout);
        let deadline = (heard + LINGER_QUIET).min(began + LINGER_LONGEST);
        // A client that is still reading may send again, as an HTTP/2 client does to widen its
        // window.
        let mut is_reading = || wire.backlog() > 0 && !stall.has_lasted(idle, wire.backlog(), now);
        if !is_open || shared.is_cutting() || (alarm.has_rung() && now >= deadline && !is_reading())
        {
            return Poll::Ready(());
        }
        alarm.set(deadline.max(stall.next_look));
        Poll::Pending
    });
    lingering.await;
    hang_up(shared, wire, alarm, resets).await;
}

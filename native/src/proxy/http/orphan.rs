//! A request whose client has hung up, at a backend that has max_requests.

use std::future::poll_fn;

use crate::alarms::duration;
use crate::proxy::queueing::Slot;
use crate::proxy::wire::Wire;

/// Keeps the request's slot until the backend answers or closes, because many servers go on working
/// on such a request.
///
/// We close our sending side to tell the backend. One that can cancel a request then closes at
/// once.
pub fn keep(mut wire: Wire, slot: Slot, longest: f64) {
    tokio::task::spawn_local(async move {
        let ended = poll_fn(|cx| {
            let _ = wire.poll_shut(cx);
            wire.poll_discard(cx)
        });
        let _ = tokio::time::timeout(duration(longest), ended).await;
        drop(slot);
    });
}

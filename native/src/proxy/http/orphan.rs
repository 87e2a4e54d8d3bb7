//! A request whose client has hung up, at a backend that has max_requests.

use std::future::poll_fn;

use crate::alarms::duration;
use crate::proxy::queueing::Slot;
use crate::proxy::wire::Wire;

/// Many servers go on with such a request, so it keeps its slot until they answer or close.
///
/// They are told by the end of our side, and those that can cancel a request then close at once.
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

//! HTTP/2 (RFC 9113), with clients and with backends. The `h2` crate does the framing.

pub mod backend;
pub mod client;
mod flows;
mod heads;
mod link;
mod stream;

use crate::logs::{Level, Throttle};

/// Each stream's receive window, in bytes.
const WINDOW: u32 = 256 << 10;
/// The most bytes of each stream's outgoing frames that may wait for the socket.
const MOST_BUFFERED: usize = 64 << 10;

thread_local!(static COMPLAINTS: Throttle = Throttle::new(60.0));

/// A client that has only HTTP/2 cannot show an HTTP/1 refusal, so the cause must be in the log.
pub fn warn_that_it_is_off() {
    let message = "a client spoke HTTP/2, which needs the native engine and http2 on its listener";
    COMPLAINTS.with(|complaints| complaints.log(Level::Warning, message, |line| line));
}

//! HTTP/2 (RFC 9113), with clients and with backends. The `h2` crate does the framing.

pub mod backend;
pub mod client;
mod flows;
mod heads;
mod link;
mod stream;

use crate::logs::{Level, Throttle};

/// Of each stream, for what it sends us.
const WINDOW: u32 = 256 << 10;
/// Of each stream, in frames that wait for the socket.
const MOST_BUFFERED: usize = 64 << 10;

thread_local!(static COMPLAINTS: Throttle = Throttle::new(60.0));

/// A client that has only HTTP/2 cannot show a refusal, so the cause must be in the log.
pub fn warn_that_it_is_off() {
    let message = "a client spoke HTTP/2, which needs the native engine and http2 on its listener";
    COMPLAINTS.with(|complaints| complaints.log(Level::Warning, message, |line| line));
}

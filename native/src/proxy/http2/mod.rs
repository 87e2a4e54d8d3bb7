//! HTTP/2 (RFC 9113), with clients and with backends. The `h2` crate does the framing.

pub mod backend;
pub mod client;
mod flows;
mod heads;
mod link;
mod stream;

/// Of each stream, for what it sends us.
const WINDOW: u32 = 256 << 10;
/// Of each stream, in frames that wait for the socket.
const MOST_BUFFERED: usize = 64 << 10;

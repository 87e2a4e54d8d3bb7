//! TLS 1.2 and 1.3: rustls with clients, for its speed, and OpenSSL with backends.

pub mod connecting;
pub mod serving;
mod tickets;

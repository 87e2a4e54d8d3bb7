//! HTTP/1 framing, with no I/O: where a message ends, and what its head says (RFC 9112).
//!
//! A message that both HAProxy and nginx pass on is accepted, unless two parsers could disagree on
//! where it ends. A message that came over HTTP/2 is written as an HTTP/1 head, and parsed by the
//! same rules.

pub mod chunks;
pub mod request;
pub mod response;
pub mod syntax;

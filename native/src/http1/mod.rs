//! HTTP/1 framing, with no I/O: where a message ends, and what its head says (RFC 9112).
//!
//! What HAProxy and nginx both pass is read, unless two readers could disagree on where it ends.
//! A message that came over HTTP/2 is written as a head of this form, and read by the same rules.

pub mod chunks;
pub mod request;
pub mod response;
pub mod syntax;

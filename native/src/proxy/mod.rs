//! The request path. `exchange` has the life of a request, top to bottom.

mod acceptors;
mod access_log;
mod admission;
mod backend;
mod client;
mod client_limits;
mod closing;
mod control;
mod dialler;
mod dispatch;
mod exchange;
mod guards;
mod hosts;
mod http;
mod http2;
mod line;
mod listener;
mod pool;
mod queueing;
mod refusal;
mod relay;
mod routes;
mod screening;
mod server;
mod shared;
mod sticky;
mod tcp;
mod tls;
mod tunnel;
mod upstream;
mod waits;
mod wire;

pub use control::ControlLink;
pub use server::{Memories, Server};

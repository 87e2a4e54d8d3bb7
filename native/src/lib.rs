//! A stand-in for stickylb's worker process. docs/internals/workers.md is its contract. Most files
//! here have the same job as the file of the same name in the Python package, and
//! docs/internals/architecture.md lists the exceptions.
//!
//! One thread does everything but write the log, so state is shared by `Rc` and `Cell`. No borrow
//! of a `RefCell` is held over an await.

#[cfg(not(target_os = "linux"))]
compile_error!("the native engine needs Linux; stickylb runs without it on its aiohttp engine");

mod alarms;
mod dialling;
mod holds;
pub mod http1;
pub mod ipc;
mod logs;
mod proxy;
pub mod proxy_protocol;
pub mod routing;
mod shortages;
mod system;
mod text;
pub mod worker;

pub const RELEASE: &str = env!("CARGO_PKG_VERSION");

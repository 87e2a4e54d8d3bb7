//! Sessions, as a worker sees them: keys, holds and our cookie.

mod caching;
pub mod cookies;
pub mod holding;
pub mod keys;
pub mod placing;
pub mod session;
mod set_cookie;
pub mod withholding;

//! Reading the table of held sessions, which only control writes.

mod clock;
mod slots;

pub use clock::HoldClock;
pub use slots::{Hold, HoldReader};

//! The worker contract: its channel, messages, snapshot and counters.

pub mod channel;
pub mod client_tables;
pub mod counters;
pub mod memory;
pub mod messages;
pub mod sharing;
pub mod snapshot;
#[cfg(test)]
pub mod vectors;

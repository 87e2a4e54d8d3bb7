//! From a client or a key to a backend. No I/O.

pub mod clients;
pub mod layout;
pub mod readings;
pub mod ring;
pub mod sources;
pub mod tiers;

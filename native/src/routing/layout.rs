//! Where keys fall on the ring, by our formula or by nginx's, and the keys of their holds.

use std::net::IpAddr;

use aws_lc_rs::digest::{SHA256, digest};

use super::clients::{format_ip, masked};
use super::ring;
use crate::ipc::snapshot::{Layout, Pool};

/// The holds of learned keys have keys from here up, and all other holds have lower ones.
const FIRST_LEARNED_KEY: u64 = 1 << 32;

pub struct Key {
    pub position: u32,
    /// The key of the session's hold, which is the same in every layout.
    pub session: u64,
}

pub fn text_key(text: &[u8], layout: Layout) -> Key {
    let ours = ring::position(text);
    let position = if layout == Layout::Nginx { crc32fast::hash(text) } else { ours };
    Key { position, session: ours.max(1).into() } // zero marks an empty slot
}

/// The text that is hashed for a client: its address, masked to its prefix.
pub fn ip_key(address: IpAddr, pool: &Pool) -> Vec<u8> {
    format_ip(masked(address, pool.ipv4_prefix, pool.ipv6_prefix))
}

pub fn address_key(address: IpAddr, pool: &Pool) -> Key {
    match pool.layout {
        Layout::Nginx => text_key(&format_ip(address), pool.layout),
        Layout::Stickylb => text_key(&ip_key(address, pool), pool.layout),
    }
}

/// The first eight bytes of the text's SHA-256.
pub fn fingerprint(text: &[u8]) -> u64 {
    digest(&SHA256, text).as_ref().first_chunk().copied().map_or(0, u64::from_be_bytes)
}

/// The key in the table of holds for a key that a backend issued.
pub fn learned_key(text: &[u8]) -> u64 {
    fingerprint(text).max(FIRST_LEARNED_KEY)
}

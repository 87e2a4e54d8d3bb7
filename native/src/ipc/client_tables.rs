//! How much of its limits each client has used, in tables that all workers share.
//!
//! Some bits of a client's salted hash choose a bucket of eight words. Other bits are the client's
//! *tag*, which identifies it within the bucket.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::IpAddr;
use std::ops::Range;

use super::counters::{HAS_CLIENTS, Rows, SALT, TABLE_WORDS, Words};
use super::sharing::{Roster, fence};
use crate::routing::clients::with_packed;

const BUCKET: usize = 8;
const COUNT_BITS: u32 = 24;
const COUNT: u64 = (1 << COUNT_BITS) - 1;

/// A client's bucket, and the other half of its hash.
fn locate(rows: &Rows, client: IpAddr, scope: &[u8]) -> (Range<usize>, u64) {
    let mut hasher = mur3::Hasher128::with_seed(rows.control.get(SALT) as u32);
    with_packed(client, |packed| std::hash::Hasher::write(&mut hasher, packed));
    std::hash::Hasher::write(&mut hasher, scope);
    let (low, high) = hasher.finish128();
    let start = low as usize & (TABLE_WORDS - BUCKET);
    (start..start + BUCKET, high)
}

/// Counts each client's open connections. Each worker has its own table, so a dead worker's counts
/// can be cleared.
///
/// A word has a client's tag in its high bits and the count in its low bits. A client whose bucket
/// is full is counted only privately, where other workers cannot see it.
pub struct Connections {
    rows: &'static Rows,
    open: RefCell<HashMap<IpAddr, u64>>,
    others: Roster<Words>,
}

impl Connections {
    pub fn new(rows: &'static Rows) -> Self {
        Self { rows, open: RefCell::default(), others: Roster::new() }
    }

    /// Counts a new connection, unless the client already has `most` over all workers. Returns
    /// whether it was counted.
    pub fn add(&self, client: IpAddr, most: u64) -> bool {
        let (rows, mut count) = (self.rows, self.count(client) + 1);
        if count > most {
            return false;
        }
        if rows.own.get(HAS_CLIENTS) == 0 {
            rows.own.set(HAS_CLIENTS, 1);
            rows.change_roster();
        }
        let (bucket, tag) = self.set(client, count);
        fence();
        let others = self.others.get(rows, |region| {
            (region.words.get(HAS_CLIENTS) != 0).then(|| region.words.table_of_clients())
        });
        let words = others.iter().flat_map(|table| bucket.clone().map(|at| table.get(at)));
        count += words.filter(|word| word >> COUNT_BITS == tag).map(|w| w & COUNT).sum::<u64>();
        if count > most {
            self.remove(client);
        }
        count <= most
    }

    pub fn remove(&self, client: IpAddr) {
        self.set(client, self.count(client).saturating_sub(1));
    }

    fn count(&self, client: IpAddr) -> u64 {
        self.open.borrow().get(&client).copied().unwrap_or(0)
    }

    fn set(&self, client: IpAddr, count: u64) -> (Range<usize>, u64) {
        match count {
            0 => self.open.borrow_mut().remove(&client),
            _ => self.open.borrow_mut().insert(client, count),
        };
        let (bucket, high) = locate(self.rows, client, b"");
        let (table, tag) = (self.rows.own.table_of_clients(), (high >> COUNT_BITS).max(1));
        let with_tag = |wanted| bucket.clone().find(|at| table.get(*at) >> COUNT_BITS == wanted);
        if let Some(at) = with_tag(tag).or_else(|| with_tag(0)) {
            table.set(at, if count > 0 { tag << COUNT_BITS | count } else { 0 });
        }
        (bucket, tag)
    }
}

/// Counts a request by the generic cell rate algorithm, in one table that every worker writes. If
/// the request is over the rate, returns the seconds until one would be allowed.
///
/// A bucket has four entries. Each is a tag and the time, in nanoseconds, at which that client has
/// its whole burst again. In a full bucket the entry with the earliest time is replaced, so the
/// heaviest users stay counted.
pub fn charge(
    rows: &Rows,
    client: IpAddr,
    scope: &[u8],
    rate: (u64, f64),
    now: f64,
) -> Option<f64> {
    let (table, time, period) =
        (rows.control.table_of_clients(), (now * 1e9) as u64, (rate.1 * 1e9) as u64);
    let (bucket, tag) = locate(rows, client, scope);
    let pairs = bucket.clone().step_by(2);
    let at = pairs.clone().find(|at| table.get(*at) == tag).unwrap_or_else(|| {
        let at = pairs.min_by_key(|at| table.get(at + 1)).unwrap_or(bucket.start);
        table.set(at, tag);
        table.set(at + 1, 0);
        at
    });
    let mut debt = table.get(at + 1).saturating_sub(time);
    if debt > period {
        debt = period; // a reload has shortened the period
        table.set(at + 1, time + period);
    }
    debt += period / rate.0.max(1);
    if debt > period {
        return Some((debt - period) as f64 / 1e9);
    }
    table.set(at + 1, time + debt);
    None
}

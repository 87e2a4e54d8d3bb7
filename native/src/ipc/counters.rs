//! The workers' counters, in memory that the workers and control share.
//!
//! Control writes region 0, and each worker writes the region of its seat. A region is rows of
//! 64-bit words. docs/internals/workers.md has the layout.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::memory;
use crate::alarms::monotonic;

const DURATIONS: [f64; 15] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0];
/// The series for counts that belong to no pool.
pub const BALANCER: u64 = 1;
/// In place of a status code, for a TCP connection that has reached its backend.
pub const TCP: u16 = 1;

// The first row of a region.
const USED: usize = 0;
const PULSE: usize = 1;
const EDITION: usize = 2;
const REGIONS: usize = 3;
const LACK: usize = 4;
pub const PID: usize = 5;
pub const RAN: usize = 6;
pub const HAS_CLIENTS: usize = 7;
pub const ROSTER: usize = 8;
pub const SALT: usize = 9;

// The other rows.
const SERIES: usize = 0;
pub const IN_FLIGHT: usize = 1;
pub const TUNNELS: usize = 2;
pub const CONNECTIONS: usize = 3;
pub const PLACED: usize = 4;
pub const HELD: usize = 5;
pub const REFUSED: usize = 6;
pub const FAILOVERS: usize = 7;
pub const RELAYS: usize = 8;
pub const UNKNOWN: usize = 9;
pub const UNCONFIRMED: usize = 10;
const MICROSECONDS: usize = 11;
pub const ERRORS: usize = 12;
pub const MOVES: usize = 17;
pub const SHORTAGES: usize = 21;
const BUCKETS: usize = 24;
const CODES: usize = 40;
const ROW: usize = 103;
const COUNT_BITS: u32 = 48;
const MOST_ROWS: usize = 60_000;
const REGION: usize = 65536 * ROW;
pub const TABLE_WORDS: usize = 1 << 19;

/// The row of a series plus `QUEUE` is that series' queue row, whose first words follow.
pub const QUEUE: u64 = 1 << 32;
pub const SLOTS: usize = 1;
pub const QUEUED: usize = 2;
pub const TURN: usize = 3;
pub const IN_POOL: usize = 4;
pub const RESTS_UNTIL: usize = 5;
pub const REFUSALS: usize = ERRORS;

#[derive(Clone, Copy, PartialEq)]
pub enum ErrorKind {
    Connect,
    Tls,
    Timeout,
    Reset,
    Malformed,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Lack {
    Nothing,
    Room,
    Descriptors,
}

/// A row, a region or a table. `add` is not atomic, so it is only for words that no other process
/// writes.
#[derive(Clone, Copy)]
pub struct Words(&'static [AtomicU64]);

impl Words {
    pub fn get(&self, at: usize) -> u64 {
        self.0[at].load(Relaxed)
    }

    pub fn set(&self, at: usize, value: u64) {
        self.0[at].store(value, Relaxed);
    }

    pub fn add(&self, at: usize, amount: i64) {
        self.set(at, self.get(at).wrapping_add_signed(amount));
    }

    /// The table at the end of this region.
    pub fn table_of_clients(&self) -> Self {
        Self(&self.0[REGION - TABLE_WORDS..])
    }

    fn row(&self, index: usize) -> Self {
        Self(&self.0[index * ROW..][..ROW])
    }

    pub fn count_request(&self, code: u16, seconds: Option<f64>) {
        let code = u64::from(code);
        let is_its = |at: &usize| self.get(*at) == 0 || self.get(*at) >> COUNT_BITS == code;
        match (CODES..ROW - 1).find(is_its) {
            Some(at) => self.set(at, (self.get(at) | code << COUNT_BITS) + 1),
            None => self.add(ROW - 1, 1),
        }
        if let Some(seconds) = seconds {
            self.count_duration(seconds);
        }
    }

    pub fn count_duration(&self, seconds: f64) {
        self.add(BUCKETS + DURATIONS.iter().take_while(|bound| **bound < seconds).count(), 1);
        self.add(MICROSECONDS, (seconds * 1e6) as i64);
    }
}

/// One of this worker's rows, which is free again once it is dropped.
pub struct Row {
    words: Words,
    index: usize,
    rows: &'static Rows,
}

impl Deref for Row {
    type Target = Words;

    fn deref(&self) -> &Words {
        &self.words
    }
}

impl Drop for Row {
    fn drop(&mut self) {
        if self.index > 0 {
            (0..ROW).for_each(|at| self.set(at, 0));
            self.rows.free.borrow_mut().push(self.index);
            self.rows.change_roster();
        }
    }
}

/// Adds one to a gauge until it is dropped.
pub struct Gauge(Rc<Row>, usize);

impl Gauge {
    pub fn raise(row: &Rc<Row>, word: usize) -> Self {
        row.add(word, 1);
        Self(row.clone(), word)
    }
}

impl Drop for Gauge {
    fn drop(&mut self) {
        self.0.add(self.1, -1);
    }
}

pub struct Region {
    pub words: Words,
    /// The region's edition when we last looked, and the row that each series had then.
    index: RefCell<(u64, HashMap<u64, Words>)>,
}

impl Region {
    pub fn row_of(&self, series: u64) -> Option<Words> {
        let (edition, rows) = &mut *self.index.borrow_mut();
        if *edition != self.words.get(EDITION) {
            *edition = self.words.get(EDITION);
            let used =
                (1..=MOST_ROWS.min(self.words.get(USED) as usize)).map(|n| self.words.row(n));
            *rows = used.map(|row| (row.get(SERIES), row)).collect();
        }
        rows.get(&series).copied().filter(|row| row.get(SERIES) == series)
    }
}

pub struct Rows {
    pub own: Words,
    pub control: Words,
    seat: usize,
    descriptor: OwnedFd,
    regions: RefCell<Vec<Region>>,
    free: RefCell<Vec<usize>>,
    /// A private row, which absorbs the counts of any series that gets no row in shared memory.
    uncounted: Words,
}

impl Rows {
    pub fn map(descriptor: OwnedFd, seat: usize) -> io::Result<&'static Self> {
        let region = |seat| memory::map_words(&descriptor, seat * REGION, REGION).map(Words);
        let (own, control) = (region(seat)?, region(0)?);
        let uncounted = Words((0..ROW).map(|_| AtomicU64::new(0)).collect::<Vec<_>>().leak());
        let (regions, free) = Default::default();
        Ok(Box::leak(Box::new(Self { own, control, seat, descriptor, regions, free, uncounted })))
    }

    /// Maps the regions that control has added for new workers. Returns false if some could not be
    /// mapped.
    pub fn follow_seats(&self) -> bool {
        let mut regions = self.regions.borrow_mut();
        while regions.len() < (self.control.get(REGIONS) as usize).max(self.seat + 1) {
            match memory::map_words(&self.descriptor, regions.len() * REGION, REGION) {
                Ok(words) => {
                    regions.push(Region { words: Words(words), index: Default::default() })
                }
                Err(_) => return false,
            }
        }
        true
    }

    /// Applies `find` to each other worker's region, as of `follow_seats`, and collects what it
    /// finds.
    pub fn of_others<T>(&self, find: impl Fn(&Region) -> Option<T>) -> Vec<T> {
        let regions = self.regions.borrow();
        let others = regions.iter().enumerate().filter(|(at, _)| ![0, self.seat].contains(at));
        others.filter_map(|(_, region)| find(region)).collect()
    }

    /// The sum of these counts of a series, over every region.
    pub fn total(&self, series: u64, counts: [usize; 2]) -> u64 {
        let regions = self.regions.borrow();
        let rows = regions.iter().filter_map(|region| region.row_of(series));
        rows.map(|row| row.get(counts[0]) + row.get(counts[1])).sum()
    }

    pub fn take(&'static self, series: u64) -> Row {
        let (free, next) = (self.free.borrow_mut().pop(), self.own.get(USED) as usize + 1);
        if free.is_none() && next >= MOST_ROWS {
            return Row { words: self.uncounted, index: 0, rows: self };
        }
        self.own.add(USED, free.is_none().into());
        let index = free.unwrap_or(next);
        let row = Row { words: self.own.row(index), index, rows: self };
        row.set(SERIES, series);
        super::sharing::fence();
        self.own.add(EDITION, 1);
        if series >= QUEUE {
            self.change_roster();
        }
        row
    }

    /// Tells the workers to look for each other's rows again. The roster is a time and not a count,
    /// because two processes could raise a count to the same value.
    pub fn change_roster(&self) {
        super::sharing::fence();
        self.control.set(ROSTER, (monotonic() * 1e9) as u64);
    }

    pub fn beat(&self, lack: Lack, now: f64) {
        self.own.set(PID, std::process::id().into());
        self.own.set(RAN, (now * 1e6) as u64);
        self.own.set(LACK, lack as u64);
        self.own.add(PULSE, 1);
    }

    /// When control last ran, on the monotonic clock. Zero before its first pulse.
    pub fn control_ran(&self) -> f64 {
        self.control.get(PULSE) as f64 / 1e6
    }
}

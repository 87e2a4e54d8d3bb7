//! How workers enforce one limit with no lock, so that none can stall or die while holding one.
//!
//! Each worker raises its own count, passes a `fence`, and then adds the other workers' counts. If
//! the sum is over the limit, it lowers its count again. If two workers do this at once, at least
//! one sees the other's count.

use std::cell::{Cell, Ref, RefCell};
use std::ops::Deref;
use std::sync::atomic::{self, Ordering};

use rustix::process::{Pid, Signal, kill_process};

use super::counters::{PID, QUEUE, RAN, ROSTER, Region, Row, Rows, Words};

/// A worker that has not run for this many seconds is ignored, so that the requests in its queue
/// hold up no others.
const STALLED_AFTER: f64 = 0.5;

pub fn fence() {
    atomic::fence(Ordering::SeqCst);
}

/// Another worker's queue row.
#[derive(Clone, Copy)]
pub struct Other {
    pub words: Words,
    region: Words,
}

impl Other {
    pub fn is_running(&self, now: f64) -> bool {
        now - self.region.get(RAN) as f64 / 1e6 < STALLED_AFTER
    }

    pub fn pid(&self) -> u64 {
        self.region.get(PID)
    }

    pub fn wake(&self) {
        if let Some(pid) = i32::try_from(self.pid()).ok().and_then(Pid::from_raw) {
            let _ = kill_process(pid, Signal::URG); // the worker may have just died
        }
    }
}

/// A cache of things found in the other workers' regions, which is valid until the roster changes.
pub struct Roster<T> {
    as_of: Cell<Option<u64>>,
    known: RefCell<Vec<T>>,
}

impl<T> Roster<T> {
    pub fn new() -> Self {
        Self { as_of: Cell::new(None), known: RefCell::default() }
    }

    pub fn get(&self, rows: &Rows, find: impl Fn(&Region) -> Option<T>) -> Ref<'_, [T]> {
        let roster = Some(rows.control.get(ROSTER));
        // If a caller further up is still reading the cached list, leave the refresh to the next
        // call.
        if roster != self.as_of.get()
            && let Ok(mut known) = self.known.try_borrow_mut()
        {
            fence();
            self.as_of.set(roster.filter(|_| rows.follow_seats()));
            *known = rows.of_others(find);
        }
        Ref::map(self.known.borrow(), Vec::as_slice)
    }
}

impl<T> Default for Roster<T> {
    fn default() -> Self {
        Self::new()
    }
}

/// This worker's queue row for a series, and those of the other workers.
pub struct QueueRow {
    row: Row,
    rows: &'static Rows,
    series: u64,
    roster: Roster<Other>,
}

impl QueueRow {
    pub fn take(rows: &'static Rows, series: u64) -> Self {
        let series = QUEUE + series;
        Self { row: rows.take(series), rows, series, roster: Roster::new() }
    }

    pub fn others(&self) -> Ref<'_, [Other]> {
        self.roster.get(self.rows, |region| {
            Some(Other { words: region.row_of(self.series)?, region: region.words })
        })
    }

    pub fn sum_of_others(&self, word: usize) -> u64 {
        self.others().iter().map(|other| other.words.get(word)).sum()
    }
}

impl Deref for QueueRow {
    type Target = Words;

    fn deref(&self) -> &Words {
        &self.row
    }
}

//! Time, and timeouts. A timeout is a deadline in a table that one periodic sweep checks, so a
//! request costs no timer.
//!
//! An alarm may ring before its deadline, as all do when the worker begins to stop, or when a
//! snapshot could affect open connections. The woken task checks the time and what has changed, and
//! sets its alarm again.

use std::cell::RefCell;
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

pub const NEVER: f64 = f64::INFINITY;
const RUNG: f64 = f64::NEG_INFINITY;

/// Seconds, on the clock that control and the other workers use.
pub fn monotonic() -> f64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

pub fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or_default()
}

pub async fn sleep(seconds: f64) {
    tokio::time::sleep(duration(seconds)).await;
}

#[derive(Default)]
struct Table {
    deadlines: Vec<f64>,
    wakers: Vec<Option<Waker>>,
    free: Vec<usize>,
}

thread_local!(static TABLE: RefCell<Table> = RefCell::default());

/// A deadline that wakes the task which made it.
pub struct Alarm(usize, Waker);

impl Alarm {
    pub async fn new() -> Self {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        TABLE.with_borrow_mut(|table| {
            let at = table.free.pop().unwrap_or_else(|| {
                table.deadlines.push(NEVER);
                table.wakers.push(None);
                table.wakers.len() - 1
            });
            (table.deadlines[at], table.wakers[at]) = (NEVER, Some(waker.clone()));
            Self(at, waker)
        })
    }

    pub fn waker(&self) -> &Waker {
        &self.1
    }

    /// Sets the deadline, unless the alarm has rung and `has_rung` has yet to report that.
    pub fn set(&self, deadline: f64) {
        TABLE.with_borrow_mut(|table| {
            if table.deadlines[self.0] != RUNG {
                table.deadlines[self.0] = deadline;
            }
        });
    }

    /// True once for each ring. The alarm then has no deadline until it is set again.
    pub fn has_rung(&self) -> bool {
        TABLE.with_borrow_mut(|table| {
            let has_rung = table.deadlines[self.0] == RUNG;
            if has_rung {
                table.deadlines[self.0] = NEVER;
            }
            has_rung
        })
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        TABLE.with_borrow_mut(|table| {
            (table.deadlines[self.0], table.wakers[self.0]) = (NEVER, None);
            table.free.push(self.0);
        });
    }
}

pub fn ring_due(now: f64) {
    TABLE.with_borrow_mut(|table| {
        for (deadline, waker) in table.deadlines.iter_mut().zip(&table.wakers) {
            if *deadline <= now
                && let Some(waker) = waker
            {
                *deadline = RUNG;
                waker.wake_by_ref();
            }
        }
    });
}

pub fn ring_all() {
    ring_due(NEVER);
}

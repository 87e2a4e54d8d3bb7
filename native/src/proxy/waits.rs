//! Requests that wait while control makes a round trip to the peers. Every wait is bounded.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use tokio::sync::oneshot;

use crate::alarms::{monotonic, sleep};

const MOST_WAITING: usize = 2048;
const GATHER_FOR: f64 = 0.002;
/// Extra seconds to allow after a restart, when control has a backlog of visits, and workers to
/// start.
const BUSY_AFTER_RESTART: f64 = 2.0;

/// Each waiter is told whether every peer took part.
type Waiters = Vec<oneshot::Sender<bool>>;

/// All the waits that begin in one turn of the event loop share one ticket. While an earlier ticket
/// is unanswered, they gather for a little longer, as a ticket costs control far more than a hold
/// does.
#[derive(Default)]
pub struct Waits {
    bound: f64,
    gathering: RefCell<Option<Waiters>>,
    asked: RefCell<BTreeMap<u64, Waiters>>,
    waiting: Cell<usize>,
    /// An overdue ticket. No request waits again until control has answered it.
    overdue: Cell<Option<u64>>,
    /// The latest ticket. Its answer also clears `overdue`, in case control has lost that ticket.
    latest: Cell<Option<u64>>,
    /// No answer is overdue before this time, because control is restarting.
    pub patient_until: Cell<f64>,
}

impl Waits {
    pub fn new(bound: f64) -> Self {
        Self { bound, ..Self::default() }
    }

    /// Waits for the next round trip. Returns None if control is overloaded, and the caller must go
    /// on without waiting. `ask` sends control a new ticket, and returns the ticket if it was sent.
    pub fn join(
        &'static self,
        ask: impl FnOnce() -> Option<u64> + 'static,
    ) -> Option<oneshot::Receiver<bool>> {
        let mut gathering = self.gathering.borrow_mut();
        let waiters = gathering.get_or_insert_with(|| {
            tokio::task::spawn_local(self.send(ask));
            Vec::new()
        });
        if self.overdue.get().is_some() || self.waiting.get() >= MOST_WAITING {
            return None;
        }
        let (waiter, answer) = oneshot::channel();
        waiters.push(waiter);
        self.waiting.set(self.waiting.get() + 1);
        Some(answer)
    }

    async fn send(&self, ask: impl FnOnce() -> Option<u64>) {
        if !self.asked.borrow().is_empty() {
            sleep(GATHER_FOR).await;
        }
        let waiters = self.gathering.take().unwrap_or_default();
        self.latest.set(ask());
        let Some(ticket) = self.latest.get().filter(|_| !waiters.is_empty()) else {
            return self.release(waiters, false);
        };
        self.asked.borrow_mut().insert(ticket, waiters);
        sleep(self.bound).await;
        while self.asked.borrow().contains_key(&ticket) && monotonic() < self.patient_until.get() {
            sleep(self.bound.min(self.patient_until.get() - monotonic())).await;
        }
        if let Some(waiters) = self.asked.borrow_mut().remove(&ticket) {
            self.overdue.set(Some(ticket));
            self.release(waiters, false);
        }
    }

    /// Control has restarted. Returns the tickets to send it again.
    pub fn resume(&self) -> Vec<u64> {
        self.patient_until.set(monotonic() + BUSY_AFTER_RESTART);
        self.overdue.set(None);
        self.asked.borrow().keys().copied().collect()
    }

    pub fn answered(&self, ticket: u64, by_all: bool) {
        if [self.overdue.get(), self.latest.get()].contains(&Some(ticket)) {
            self.overdue.set(None);
        }
        if let Some(waiters) = self.asked.borrow_mut().remove(&ticket) {
            self.release(waiters, by_all);
        }
    }

    fn release(&self, waiters: Waiters, by_all: bool) {
        self.waiting.set(self.waiting.get() - waiters.len());
        for waiter in waiters {
            let _ = waiter.send(by_all); // its client may have left
        }
    }
}

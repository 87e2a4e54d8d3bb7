//! Counting a worker's connections against its share of limits.connections, and its refusals.

use std::cell::{Cell, RefCell};
use std::collections::hash_map::{Entry, HashMap};
use std::net::IpAddr;
use std::rc::Rc;

use super::refusal::{Detail, Overload, Refusal};
use crate::ipc::counters::{CONNECTIONS, REFUSALS, REFUSED, Row};
use crate::ipc::snapshot::Setup;
use crate::logs::{Level, Throttle};

/// The most refused connections that may stay open to be told why. Any more are just closed.
const MOST_BEING_REFUSED: usize = 256;
// The requests that wait on one backend, or on one pool, may take this many times as many
// connections as remain free.
const FOR_A_BACKEND: usize = 3;
const FOR_A_POOL: usize = 7;

/// What is counted, beside the connections that are open.
#[derive(Clone, Copy)]
pub enum Count {
    /// Connections that have been accepted, and have a handshake to go through.
    Greeting,
    /// The open connections that stay only to be told why they are refused.
    BeingRefused,
    /// HTTP/2 streams beyond the first of their connection. They count as connections, because each
    /// may need its own connection to a backend.
    Streams,
    /// Requests and tunnels.
    Busy,
}

/// Adds one to a count until it is dropped.
pub struct Counted(&'static Cell<usize>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.set(self.0.get() - 1);
    }
}

/// Counts as one open connection until it is dropped.
pub struct Place {
    admission: &'static Admission,
    client: Option<IpAddr>,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.admission.row.add(CONNECTIONS, -1);
        let mut by_client = self.admission.by_client.borrow_mut();
        if let Some(Entry::Occupied(mut count)) = self.client.map(|it| by_client.entry(it)) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}

pub struct Admission {
    row: Rc<Row>,
    refusals: Row,
    most: Cell<usize>,
    /// The limit over all workers, for the log.
    limit: Cell<usize>,
    counts: [Cell<usize>; 4],
    /// Each client's open connections, so that the log can name the busiest client.
    by_client: RefCell<HashMap<IpAddr, usize>>,
    complaints: Throttle,
}

impl Admission {
    pub fn new(row: Rc<Row>, refusals: Row) -> Self {
        let (most, limit, counts, by_client) = Default::default();
        Self { row, refusals, most, limit, counts, by_client, complaints: Throttle::new(10.0) }
    }

    pub fn configure(&self, setup: &Setup) {
        self.most.set(setup.connections);
        self.limit.set(setup.total_connections);
        self.complaints.forget();
    }

    pub fn open(&self) -> usize {
        self.row.get(CONNECTIONS) as usize
    }

    pub fn count(&self, count: Count) -> usize {
        self.counts[count as usize].get()
    }

    pub fn add(&'static self, count: Count) -> Counted {
        let count = &self.counts[count as usize];
        count.set(count.get() + 1);
        Counted(count)
    }

    /// Counts a new connection. `client` is None for a peer or a trusted proxy.
    pub fn place(&'static self, client: Option<IpAddr>) -> Place {
        self.row.add(CONNECTIONS, 1);
        if let Some(client) = client {
            *self.by_client.borrow_mut().entry(client).or_default() += 1;
        }
        Place { admission: self, client }
    }

    fn taken(&self) -> usize {
        self.open() + self.count(Count::Streams)
    }

    fn free(&self) -> usize {
        (self.most.get() + self.count(Count::BeingRefused)).saturating_sub(self.taken())
    }

    pub fn has_room(&self, ahead: usize) -> bool {
        ahead < self.free()
    }

    /// Whether there is room for one more connection, after the `ahead` that have yet to open.
    ///
    /// If not, the refusal is counted and logged.
    pub fn admits(&self, ahead: usize) -> bool {
        if self.has_room(ahead) {
            return true;
        }
        self.row.add(REFUSED, 1);
        self.count_refusal(&Overload::Connections.into());
        self.complaints.log(
            Level::Warning,
            "refusing connections past limits.connections",
            |line| {
                line.number("limit", self.limit.get());
                match self.by_client.borrow().iter().max_by_key(|(_, count)| **count) {
                    Some((ip, count)) => {
                        line.ip("busiest_client", *ip).number("its_connections", *count)
                    }
                    None => line,
                }
            },
        );
        false
    }

    /// Counts a refused connection that stays to be told why. None if too many are staying already.
    pub fn may_explain(&'static self) -> Option<Counted> {
        (self.count(Count::BeingRefused) < MOST_BEING_REFUSED)
            .then(|| self.add(Count::BeingRefused))
    }

    /// So few connections are free that some backend may have more than its share.
    pub fn is_crowded(&self) -> bool {
        self.taken() > self.most.get() * FOR_A_BACKEND / (FOR_A_BACKEND + 1)
    }

    /// Whether the requests that wait on a backend, or on its pool, have taken their whole share of
    /// the connections.
    ///
    /// A backend with few requests is never refused, as it is not the reason that connections are
    /// scarce.
    pub fn is_backlog(&self, at_backend: usize, in_pool: usize) -> bool {
        at_backend >= (self.most.get() / 20).max(4)
            && (at_backend > FOR_A_BACKEND * self.free() || in_pool > FOR_A_POOL * self.free())
    }

    pub fn count_refusal(&self, refusal: &Refusal) {
        if let Detail::Overload(cause, _) = refusal.detail {
            self.refusals.add(REFUSALS + cause as usize, 1);
        }
    }
}

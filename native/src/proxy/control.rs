//! A worker's reports and questions to control, batched where possible, and whether the worker's
//! own state may be stale.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::Hash;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use tokio::sync::oneshot;

use super::waits::Waits;
use crate::alarms::{monotonic, sleep};
use crate::holds::HoldClock;
use crate::ipc::channel;
use crate::ipc::messages::{Seen, ToControl, Trouble};
use crate::shortages::Shortage;

const VISITS_WITHIN: f64 = 0.01;
/// The wait for a confirmation, chosen so that no response is delayed by more than 250 ms.
const CONFIRMED_WITHIN: f64 = 0.235;
/// The wait for a catch-up is longer, because going on without it may cost the client its session.
const CAUGHT_UP_WITHIN: f64 = 2.0;
const TROUBLES_APART: f64 = 10.0;
const FAILURES_APART: f64 = 0.05;
/// The most relays that may be opening at once.
const MOST_RELAYS: usize = 256;
/// A longer gap between ticks means that this process was not running.
const STALL: f64 = 1.0;
/// After a stall, the seconds to allow for the peers' news to arrive.
pub const CATCH_UP: f64 = 1.0;
/// How long requests wait for control after it has announced a restart.
const RESTARTED_WITHIN: f64 = 10.0;
/// The most visits to keep while control is stalled. Any more are sent to the channel regardless.
const MOST_VISITS_KEPT: usize = 200_000;
const VISITS_IN_ONE_MESSAGE: usize = 4096;

/// What has been reported lately, so that each thing is reported once in a period.
struct Reported<T>(RefCell<(f64, ByPool<T>)>);
type ByPool<T> = HashSet<(Rc<str>, T)>;

impl<T: Eq + Hash> Reported<T> {
    fn is_new(&self, period: f64, pool: &Rc<str>, thing: T) -> bool {
        let (since, things) = &mut *self.0.borrow_mut();
        if monotonic() - *since > period {
            (*since, *things) = (monotonic(), HashSet::new());
        }
        things.insert((pool.clone(), thing))
    }
}

/// For each hold's key and event: the sequence number of the latest such visit, and the backend's
/// token.
type Visits = HashMap<(u64, Seen), (u64, u64)>;

struct Relay {
    pool: Rc<str>,
    backend: String,
    answer: oneshot::Sender<io::Result<OwnedFd>>,
}

pub struct ControlLink {
    pub channel: channel::Sender,
    pub hold_clock: HoldClock,
    pub has_peers: Cell<bool>,
    /// When control came back from a restart or, during one, the latest time at which it is due.
    pub away_until: Cell<f64>,
    visits: RefCell<BTreeMap<Rc<str>, Visits>>,
    /// The source of ticket numbers, and of the visits' sequence numbers.
    count: Cell<u64>,
    relays: RefCell<BTreeMap<u64, Relay>>,
    confirmation: Waits,
    catching_up: Waits,
    troubles: Reported<Trouble>,
    failures: Reported<String>,
    ticked: Cell<f64>,
    caught_up: Cell<f64>,
}

impl ControlLink {
    pub fn new(channel: channel::Sender) -> Self {
        Self {
            channel,
            hold_clock: HoldClock::default(),
            has_peers: Cell::new(false),
            away_until: Cell::new(0.0),
            visits: RefCell::default(),
            count: Cell::new(0),
            relays: RefCell::default(),
            confirmation: Waits::new(CONFIRMED_WITHIN),
            catching_up: Waits::new(CAUGHT_UP_WITHIN),
            troubles: Reported(RefCell::default()),
            failures: Reported(RefCell::default()),
            ticked: Cell::new(f64::INFINITY),
            caught_up: Cell::new(0.0),
        }
    }

    /// After a reload, troubles and failures that were already reported may be reported again.
    pub fn reconfigure(&self) {
        self.troubles.0.take();
        self.failures.0.take();
    }

    fn next_number(&self) -> u64 {
        self.count.replace(self.count.get() + 1)
    }

    // Time.

    /// To be called several times a second, for as long as the event loop turns.
    pub fn tick(&self, now: f64, control_ran: f64) {
        self.hold_clock.observe(now, control_ran);
        if now - self.ticked.replace(now) > STALL {
            self.caught_up.set(now + CATCH_UP);
        }
    }

    /// Whether this process has recently been stalled, so that it may have missed news.
    pub fn was_stalled(&self, now: f64) -> bool {
        now - self.ticked.get() > STALL || now < self.caught_up.get()
    }

    pub fn pause(&self) {
        self.away_until.set(monotonic() + RESTARTED_WITHIN);
        self.confirmation.patient_until.set(self.away_until.get());
        self.catching_up.patient_until.set(self.away_until.get());
    }

    pub fn resume(&self) {
        self.away_until.set(self.away_until.get().min(monotonic()));
        self.flush();
        for ticket in self.confirmation.resume() {
            self.channel.send(&ToControl::Confirm { ticket });
        }
        for ticket in self.catching_up.resume() {
            self.channel.send(&ToControl::CatchUp { ticket });
        }
        for (&ticket, Relay { pool, backend, answer }) in self.relays.borrow().iter() {
            if !answer.is_closed() {
                self.channel.send(&ToControl::OpenRelay { ticket, pool, backend });
            }
        }
    }

    // Holds.

    pub fn visit(&'static self, pool: &Rc<str>, key: u64, token: u64, mut seen: Seen) {
        let mut pools = self.visits.borrow_mut();
        if pools.is_empty() {
            tokio::task::spawn_local(self.flush_once_heard());
        }
        let visits = pools.entry(pool.clone()).or_default();
        if seen == Seen::Request && visits.contains_key(&(key, seen)) {
            seen = Seen::Requests;
        }
        visits.insert((key, seen), (self.next_number(), token));
    }

    /// Sends the visits, unless control is stalled. No hold is refreshed during a stall, so every
    /// request makes a visit. Kept here, they take one entry for each session, whereas they would
    /// overflow the channel.
    async fn flush_once_heard(&self) {
        let kept = || self.visits.borrow().values().map(HashMap::len).sum::<usize>();
        sleep(VISITS_WITHIN).await;
        while self.hold_clock.control_is_stalled.get() && (1..MOST_VISITS_KEPT).contains(&kept()) {
            sleep(VISITS_WITHIN).await;
        }
        self.flush();
    }

    pub fn flush(&self) {
        for (pool, visits) in self.visits.take() {
            let mut visits: Vec<_> = visits.into_iter().collect();
            visits.sort_unstable_by_key(|(_, (number, _))| *number);
            for batch in visits.chunks(VISITS_IN_ONE_MESSAGE) {
                let listed =
                    batch.iter().map(|((key, seen), (_, token))| (*key, *token, *seen as u8));
                self.channel
                    .send(&ToControl::Visits { pool: &pool, visits: &Vec::from_iter(listed) });
            }
        }
    }

    /// The answer comes once the table and every peer have the holds of all visits so far.
    pub fn confirm(&'static self) -> Option<oneshot::Receiver<bool>> {
        let answer = self.confirmation.join(|| self.ask(|ticket| ToControl::Confirm { ticket }));
        if answer.is_none() {
            // The client is about to get its key. A catch-up finds it only if control has been sent
            // it.
            self.flush();
            self.channel.write_now();
        }
        answer
    }

    /// The answer comes once the table has every hold that a peer has now.
    pub fn catch_up(&'static self) -> Option<oneshot::Receiver<bool>> {
        self.catching_up.join(|| self.ask(|ticket| ToControl::CatchUp { ticket }))
    }

    fn ask<'a>(&self, question: impl FnOnce(u64) -> ToControl<'a>) -> Option<u64> {
        self.flush();
        Some(self.next_number()).filter(|ticket| self.channel.send(&question(*ticket)))
    }

    pub fn waited(&self, ticket: u64, by_all: bool) {
        self.confirmation.answered(ticket, by_all);
        self.catching_up.answered(ticket, by_all);
    }

    pub fn warn(&self, pool: &Rc<str>, trouble: Trouble) {
        if self.troubles.is_new(TROUBLES_APART, pool, trouble) {
            self.channel.send(&ToControl::Troubled { pool, trouble });
        }
    }

    // Backends.

    pub fn connection_failed(&self, pool: &Rc<str>, backend: &str) {
        if self.failures.is_new(FAILURES_APART, pool, backend.into()) {
            self.channel.send(&ToControl::Failed { pool, backend });
        }
    }

    /// Asks control for a socket to a peer, which has been asked to relay it to the backend.
    pub async fn open_relay(&self, pool: &Rc<str>, backend: &str) -> io::Result<OwnedFd> {
        let (ticket, (answer, socket)) = (self.next_number(), oneshot::channel());
        self.relays.borrow_mut().retain(|_, relay| !relay.answer.is_closed());
        if self.relays.borrow().len() >= MOST_RELAYS
            || !self.channel.send(&ToControl::OpenRelay { ticket, pool, backend })
        {
            return Err(io::Error::other("too many connections are waiting for a peer"));
        }
        let relay = Relay { pool: pool.clone(), backend: backend.into(), answer };
        self.relays.borrow_mut().insert(ticket, relay);
        socket.await.map_err(io::Error::other)?
    }

    pub fn relay_opened(&self, ticket: u64, socket: Option<OwnedFd>, shortage: bool) {
        if let Some(relay) = self.relays.borrow_mut().remove(&ticket) {
            let _ = relay.answer.send(match socket {
                _ if shortage => Err(io::Error::other(Shortage::InControl)),
                Some(socket) => Ok(socket),
                // Control may have sent a socket that we had no free descriptor for.
                None => crate::shortages::require_descriptor()
                    .and(Err(io::Error::other("no peer can reach it"))),
            });
        }
    }
}

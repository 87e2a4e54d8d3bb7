//! A pool's queue: where requests wait for a slot at a backend that has max_requests.
//!
//! Each such backend has a line, for the requests that must go there. The pool has one more line,
//! for those that could go anywhere. A free slot goes to whichever request, in either line and in
//! any worker, has waited longest for its turn. If that request is in another worker, this worker
//! wakes that one.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::rc::Rc;
use std::task::Waker;

use indexmap::IndexMap;

use super::backend::Backend;
use super::line::Line;
use super::refusal::{Overload, Refusal};
use crate::alarms::monotonic;
use crate::ipc::counters::{IN_POOL, QUEUED, RESTS_UNTIL, Rows, SLOTS, TURN};
use crate::ipc::sharing::{Other, QueueRow, fence};

/// The most bytes of heads and bodies in one worker's part of one pool's queue.
const MOST_BYTES: usize = 128 << 20;
const FIRST_REST: f64 = 0.2;
const LONGEST_REST: f64 = 5.0;
/// In place of a backend's series, for the pool's own line.
const ANY: u64 = 0;

/// Counts one request in a backend's `working_on`. When it is dropped, the slot goes to the next
/// waiting request.
pub struct Slot {
    pub backend: Rc<Backend>,
    queue: Rc<Queue>,
}

impl Drop for Slot {
    fn drop(&mut self) {
        let Self { backend, queue } = self;
        backend.working_on.set(backend.working_on.get() - 1);
        if backend.slots.borrow().is_some() {
            backend.publish_slots();
            if queue.waiting() > 0 || queue.shared.sum_of_others(IN_POOL) > 0 {
                queue.fill_slots(backend, monotonic());
            }
        }
    }
}

pub struct Waiter {
    /// None if any backend will do.
    pub awaited: Option<Rc<Backend>>,
    pub client: IpAddr,
    /// When the request began to wait, moved back by any time that it spent in other lines.
    pub since: f64,
    /// In bytes.
    pub size: Cell<usize>,
    pub waker: Waker,
}

struct Entry {
    waiter: Waiter,
    number: u64,
    /// The slot or the refusal, with the time at which that was decided.
    verdict: Cell<Option<(Result<Slot, Refusal>, f64)>>,
}

/// A place in the queue, which is given up when this is dropped.
pub struct Ticket(Rc<Queue>, Rc<Entry>);

impl Ticket {
    /// The slot or the refusal, once that is decided, with the seconds that the request has waited.
    pub fn take_verdict(&self) -> Option<(Result<Slot, Refusal>, f64)> {
        self.1.verdict.take().map(|(verdict, when)| (verdict, when - self.1.waiter.since))
    }

    /// Counts `size` more bytes of a waiting request's body.
    pub fn grow(&self, size: usize) {
        let Self(queue, entry) = self;
        if size > 0 && queue.entries.borrow().contains_key(&entry.number) {
            entry.waiter.size.set(entry.waiter.size.get() + size);
            queue.bytes.set(queue.bytes.get() + size);
            queue.shed(monotonic());
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.leave(&self.1);
    }
}

/// A line, with the backend that it waits for, or None if any will do.
type LineFor = (Option<Rc<Backend>>, Line<Rc<Entry>>);

pub struct Queue {
    rows: &'static Rows,
    pub shared: QueueRow,
    size: Cell<u64>,
    /// In the order in which they came.
    entries: RefCell<BTreeMap<u64, Rc<Entry>>>,
    /// The lines that are not empty, by their backends' series.
    lines: RefCell<IndexMap<u64, LineFor>>,
    /// The backends that serve the pool's own line, by their series.
    for_any: RefCell<IndexMap<u64, Rc<Backend>>>,
    entered: Cell<u64>,
    bytes: Cell<usize>,
    last_wait: Cell<f64>,
}

fn line_of(backend: Option<&Backend>) -> u64 {
    backend.map_or(ANY, |backend| backend.series)
}

impl Queue {
    pub fn new(rows: &'static Rows, series: u64) -> Self {
        let (size, entries, lines, for_any, entered, bytes, last_wait) = Default::default();
        let shared = QueueRow::take(rows, series);
        Self { rows, shared, size, entries, lines, for_any, entered, bytes, last_wait }
    }

    /// Applies a snapshot's settings. Every waiting request is woken, as it may now belong at
    /// another backend.
    pub fn configure(&self, size: u64, backends: &[Rc<Backend>], for_any: &[usize]) {
        self.size.set(size);
        let serving = for_any.iter().map(|at| (backends[*at].series, backends[*at].clone()));
        self.for_any.replace(serving.collect());
        for backend in backends {
            let slots = backend.spec().max_requests.map(|_| {
                backend.slots.take().unwrap_or_else(|| QueueRow::take(self.rows, backend.series))
            });
            backend.slots.replace(slots);
            backend.publish_slots();
        }
        self.entries.borrow().values().for_each(|entry| entry.waiter.waker.wake_by_ref());
    }

    // Coming and going.

    /// A slot, if one is free and nobody waits in the pool.
    pub fn take_at_once(self: &Rc<Self>, backend: &Rc<Backend>) -> Option<Slot> {
        let is_capped = backend.slots.borrow().is_some();
        if is_capped && (self.waiting() > 0 || self.shared.sum_of_others(IN_POOL) > 0) {
            return None;
        }
        self.take_slot(backend)
    }

    /// Queues a request. Before this returns, it may be given a slot at one of its `choices`, or
    /// refused.
    pub fn enter(
        self: &Rc<Self>,
        waiter: Waiter,
        choices: impl FnOnce() -> Vec<Rc<Backend>>,
        now: f64,
    ) -> Ticket {
        let number = self.entered.replace(self.entered.get() + 1);
        let entry = Rc::new(Entry { waiter, number, verdict: Cell::new(None) });
        let Waiter { awaited, client, size, .. } = &entry.waiter;
        let mut lines = self.lines.borrow_mut();
        let new = || (awaited.clone(), Line::new());
        lines.entry(line_of(awaited.as_deref())).or_insert_with(new).1.add(
            *client,
            number,
            entry.clone(),
            now,
        );
        drop(lines);
        self.entries.borrow_mut().insert(number, entry.clone());
        self.bytes.set(self.bytes.get() + size.get());
        self.publish(awaited.as_deref());
        fence();
        // If other requests are ahead of this one, they have already found every slot taken.
        if self.waiting_for(awaited.as_deref()) == 1 {
            let is_waiting = |_: &Rc<Backend>| self.entries.borrow().contains_key(&number);
            choices()
                .into_iter()
                .take_while(is_waiting)
                .for_each(|each| self.fill_slots(&each, now));
        }
        self.shed(now);
        Ticket(self.clone(), entry)
    }

    fn leave(&self, entry: &Entry) {
        let Waiter { awaited, client, size, .. } = &entry.waiter;
        if self.entries.borrow_mut().remove(&entry.number).is_none() {
            return;
        }
        let (mut lines, key) = (self.lines.borrow_mut(), line_of(awaited.as_deref()));
        if let Some((_, line)) = lines.get_mut(&key) {
            line.remove(*client, entry.number);
            if line.length == 0 {
                lines.shift_remove(&key);
            }
        }
        drop(lines);
        self.bytes.set(self.bytes.get() - size.get());
        self.publish(awaited.as_deref());
    }

    fn decide(&self, entry: &Entry, verdict: Result<Slot, Refusal>, now: f64) {
        self.leave(entry);
        entry.verdict.set(Some((verdict, now)));
        entry.waiter.waker.wake_by_ref();
    }

    pub fn refusal(&self, cause: Overload) -> Refusal {
        cause.retry_after(self.last_wait.get())
    }

    pub fn waiting(&self) -> usize {
        self.entries.borrow().len()
    }

    pub fn waiting_for(&self, backend: Option<&Backend>) -> usize {
        self.lines.borrow().get(&line_of(backend)).map_or(0, |(_, line)| line.length)
    }

    pub fn serves_any(&self, backend: &Backend) -> bool {
        self.for_any.borrow().contains_key(&backend.series)
    }

    fn turn(&self, line: u64) -> Option<u64> {
        self.lines.borrow().get(&line)?.1.turn()
    }

    fn publish(&self, backend: Option<&Backend>) {
        self.shared.set(IN_POOL, self.waiting() as u64);
        let slots = backend.map(|backend| backend.slots.borrow());
        if let Some(row) = slots.as_ref().map_or(Some(&self.shared), |slots| slots.as_ref()) {
            row.set(QUEUED, self.waiting_for(backend) as u64);
            row.set(TURN, self.turn(line_of(backend)).unwrap_or(0));
        }
    }

    // Handing out slots.

    /// Fills any free slots, and refuses any excess requests. This catches up with what other
    /// workers have freed or taken, and with the slots of workers that have died.
    pub fn look(self: &Rc<Self>, now: f64) {
        let mut backends: Vec<_> =
            self.lines.borrow().values().filter_map(|x| x.0.clone()).collect();
        if self.waiting_for(None) > 0 {
            backends.extend(self.for_any.borrow().values().cloned());
        }
        backends.iter().for_each(|backend| self.fill_slots(backend, now));
        self.shed(now);
    }

    fn fill_slots(self: &Rc<Self>, backend: &Rc<Backend>, now: f64) {
        let takes_any = self.serves_any(backend) && !self.must_rest(backend, now);
        let lines = &[backend.series, ANY][..1 + usize::from(takes_any)];
        while has_room(backend, backend.working_on.get() + 1) {
            let first =
                lines.iter().filter_map(|line| Some((self.turn(*line)?, line))).min_by_key(|x| x.0);
            if let Some(other) = self.ahead_of(first.map(|(turn, _)| turn), backend, takes_any, now)
            {
                return other.wake();
            }
            let Some((_, line)) = first else { return };
            let Some(slot) = self.take_slot(backend) else { continue };
            let next =
                self.lines.borrow_mut().get_mut(line).and_then(|(_, line)| line.take_turn(now));
            let Some(entry) = next else { return };
            if now > entry.waiter.since {
                self.last_wait.set(now - entry.waiter.since);
            }
            self.decide(&entry, Ok(slot), now);
        }
    }

    /// The other worker whose turn it is at a backend. None if it is this worker's turn, or nobody
    /// waits.
    fn ahead_of(
        &self,
        turn: Option<u64>,
        backend: &Backend,
        takes_any: bool,
        now: f64,
    ) -> Option<Other> {
        let slots = backend.slots.borrow();
        let (at_backend, in_pool) = (slots.as_ref()?.others(), self.shared.others());
        let rivals = at_backend.iter().chain(in_pool.iter().filter(|_| takes_any));
        let turns = rivals.map(|other| ((other.words.get(TURN), other.pid()), *other));
        let ours = (turn.unwrap_or(u64::MAX), std::process::id().into());
        let ahead = turns.filter(|(its, other)| its.0 > 0 && *its < ours && other.is_running(now));
        ahead.min_by_key(|(its, _)| *its).map(|(_, other)| other)
    }

    fn take_slot(self: &Rc<Self>, backend: &Rc<Backend>) -> Option<Slot> {
        let taken = backend.working_on.get() + 1;
        if let Some(slots) = &*backend.slots.borrow() {
            slots.set(SLOTS, taken);
            fence();
            if !has_room(backend, taken) {
                backend.publish_slots();
                return None;
            }
        }
        backend.working_on.set(taken);
        Some(Slot { backend: backend.clone(), queue: self.clone() })
    }

    /// Records whether a backend failed a request. A backend that fails quickly frees its slots
    /// first, and so would take the pool's whole line. After two faults in a row, it takes none of
    /// that line for a time, which doubles with each fault.
    pub fn served(backend: &Backend, is_fault: bool, now: f64) {
        if let Some(slots) = &*backend.slots.borrow() {
            let faults = if is_fault { backend.faults_in_a_row.get().saturating_add(1) } else { 0 };
            backend.faults_in_a_row.set(faults);
            let rest = LONGEST_REST.min(FIRST_REST * 2f64.powi((faults - 2).min(8)));
            slots.set(RESTS_UNTIL, if faults > 1 { ((now + rest) * 1e6) as u64 } else { 0 });
        }
    }

    fn must_rest(&self, backend: &Backend, now: f64) -> bool {
        let is_resting = |backend: &Backend| {
            backend.slots.borrow().as_ref().is_some_and(|slots| {
                let theirs = slots.others().iter().map(|other| other.words.get(RESTS_UNTIL)).max();
                slots.get(RESTS_UNTIL).max(theirs.unwrap_or(0)) > (now * 1e6) as u64
            })
        };
        is_resting(backend) && !self.for_any.borrow().values().all(|each| is_resting(each))
    }

    // Refusing.

    /// Refuses every waiting request, as the worker is about to stop. None has been sent, so their
    /// clients may try again.
    pub fn refuse_all(&self, now: f64) {
        let entries: Vec<_> = self.entries.borrow().values().cloned().collect();
        entries
            .iter()
            .for_each(|each| self.decide(each, Err(self.refusal(Overload::QueueTimeout)), now));
    }

    /// Refuses requests until the queue is within its limits.
    ///
    /// The worker with the most waiting requests refuses one. It picks its longest line, and there
    /// the client with the most requests. So neither one client nor one backend can keep the others
    /// out of the queue.
    fn shed(&self, now: f64) {
        while let own @ 1.. = self.waiting() as u64 {
            if own <= self.size.get() && self.bytes.get() <= MOST_BYTES {
                let others = self.shared.others();
                let running = others.iter().filter(|other| other.is_running(now));
                let counts: Vec<_> =
                    running.map(|x| ((x.words.get(IN_POOL), x.pid()), x)).collect();
                if own + counts.iter().map(|((count, _), _)| count).sum::<u64>() <= self.size.get()
                {
                    return;
                }
                if let Some((theirs, fullest)) = counts.iter().max_by_key(|(count, _)| *count)
                    && *theirs > (own, std::process::id().into())
                {
                    return fullest.wake();
                }
            }
            let lines = self.lines.borrow();
            let longest = lines.values().rev().map(|(_, line)| line).max_by_key(|line| line.length);
            let Some(entry) = longest.and_then(Line::last_of_the_greediest) else { return };
            drop(lines);
            self.decide(&entry, Err(self.refusal(Overload::QueueFull)), now);
        }
    }
}

/// Whether the backend's max_requests lets this worker have `ours` of its slots.
fn has_room(backend: &Backend, ours: u64) -> bool {
    let fits =
        |slots: &QueueRow| Some(ours + slots.sum_of_others(SLOTS)) <= backend.spec().max_requests;
    backend.slots.borrow().as_ref().is_none_or(fits)
}

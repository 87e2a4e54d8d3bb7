//! The step between choosing a backend and dialling it: a request may have to wait for a slot.
//!
//! The request is refused instead if waiting requests would take the connections that other
//! backends need.

use std::cell::Cell;
use std::rc::Rc;
use std::task::Poll;

use super::Exchange;
use crate::alarms::monotonic;
use crate::ipc::snapshot::Placement;
use crate::proxy::backend::{Backend, LOOKS_APART};
use crate::proxy::client::{Client, Failure};
use crate::proxy::client_limits::client_of;
use crate::proxy::dispatch::Choice;
use crate::proxy::pool::{Pool, View};
use crate::proxy::queueing::{Slot, Waiter};
use crate::proxy::refusal::Overload;

impl<C: Client> Exchange<'_, C> {
    /// Takes a slot at the backend that a failover has `chosen`, or else places the request first.
    /// Returns the backend.
    pub(super) async fn take_slot(
        &mut self,
        pool: &Pool,
        mut chosen: Option<Rc<Backend>>,
    ) -> Result<Rc<Backend>, Failure> {
        self.slot = None;
        loop {
            let backend = match chosen.take() {
                Some(backend) => backend,
                None => match self.dispatch.place(pool, Some(self.request), self.heard)? {
                    Choice::Backend(backend) => self.following_login(pool).unwrap_or(backend),
                    Choice::Wait(mut wait) => {
                        self.attend(|_, cx| wait.as_mut().poll(cx).map(Ok)).await?;
                        self.heard = monotonic();
                        continue;
                    }
                },
            };
            if self.shared.admission.is_crowded() && self.is_backlog(pool, &backend) {
                return Err(Overload::BackendBacklog.into());
            }
            let slot = match pool.queue.take_at_once(&backend) {
                Some(slot) => Some(slot),
                None => Box::pin(self.wait(pool, backend)).await?,
            };
            let Some(slot) = slot else {
                self.dispatch.session = None;
                self.dispatch.failed.clear();
                continue;
            };
            self.dispatch.go_to(&slot.backend);
            return Ok(self.slot.insert(slot).backend.clone());
        }
    }

    fn is_unbound(&self) -> bool {
        self.dispatch.session.as_ref().is_some_and(|session| session.unbound)
    }

    /// Prefers a backend to which this client has a logged-in connection. Such a login takes
    /// several requests, which must all use that connection.
    fn following_login(&mut self, pool: &Pool) -> Option<Rc<Backend>> {
        let (is_unbound, address) = (self.is_unbound(), self.dispatch.client.address);
        let kept = self.client.private().filter(|kept| is_unbound && kept.has_been_used)?;
        let view = pool.view();
        let mut eligible = view.tiers.eligible.iter().map(|at| &view.backends[*at]);
        eligible.find(|backend| kept.has(address, backend)).cloned()
    }

    /// Whether the request may go to any backend. A client with a login that belongs to a
    /// connection must stay with that connection.
    fn is_free(&mut self, view: &View) -> bool {
        let has_no_login = self.client.private().is_none_or(|kept| !kept.has_been_used);
        self.is_unbound() && view.spec.placement != Some(Placement::Ip) && has_no_login
    }

    fn is_backlog(&mut self, pool: &Pool, backend: &Backend) -> bool {
        let (view, queue, has_others) = (pool.view(), &pool.queue, self.shared.pools.get() > 1);
        if self.waited > 0.0 || (!has_others && view.backends.len() == 1) {
            return false;
        }
        let for_any = if self.is_free(&view) { queue.waiting_for(None) } else { 0 };
        let at_backend =
            backend.working_on.get() as usize + queue.waiting_for(Some(backend)) + for_any;
        let in_pool = queue.waiting()
            + view.backends.iter().map(|x| x.working_on.get() as usize).sum::<usize>();
        self.shared.admission.is_backlog(at_backend, if has_others { in_pool } else { 0 })
    }

    /// Waits in the queue for a slot. Returns None if the pool has changed so that the request must
    /// be placed again.
    async fn wait(&mut self, pool: &Pool, backend: Rc<Backend>) -> Result<Option<Slot>, Failure> {
        let (mut view, queue, now) = (pool.view(), &pool.queue, monotonic());
        // After a failover, the request waits only for the next backend on its preference list, so
        // that it cannot return to the one that failed.
        let is_free =
            self.dispatch.failed.is_empty() && self.is_free(&view) && queue.serves_any(&backend);
        let (awaited, since) = ((!is_free).then(|| backend.clone()), now - self.waited);
        let waiter = Waiter {
            awaited: awaited.clone(),
            client: client_of(self.dispatch.client.address, &self.routes.setup),
            since,
            size: Cell::new(self.request.size() + self.head.len() + self.uploaded as usize),
            waker: self.alarm.waker().clone(),
        };
        let choices = || {
            let mut others =
                if is_free { view.tiers.for_any.clone() } else { return vec![backend] };
            view.tiers.sort(self.dispatch.position, &mut others);
            [backend]
                .into_iter()
                .chain(others.into_iter().map(|at| view.backends[at].clone()))
                .collect()
        };
        let (ticket, mut counted) = (queue.enter(waiter, choices, now), self.uploaded);

        let outcome = self.attend(|this, _| {
            let now = monotonic();
            ticket.grow((this.uploaded - std::mem::replace(&mut counted, this.uploaded)) as usize);
            let has_changed = !Rc::ptr_eq(&std::mem::replace(&mut view, pool.view()), &view);
            if has_changed && !this.still_belongs_at(pool, awaited.as_ref(), now) {
                return Poll::Ready(Ok(None));
            }
            if let Some((verdict, waited)) = ticket.take_verdict() {
                return Poll::Ready(Ok(Some((verdict, waited))));
            }
            let timeout = since + view.spec.queue_timeout;
            if now >= timeout {
                return Poll::Ready(Err(queue.refusal(Overload::QueueTimeout).into()));
            }
            if this.alarm.has_rung() {
                this.look_while_queued(pool, &view, now)?;
                this.next_look = now + LOOKS_APART;
            }
            this.alarm.set(timeout.min(this.next_look));
            Poll::Pending
        });
        let outcome = outcome.await;

        self.heard = monotonic();
        self.waited = if let Ok(Some((_, waited))) = outcome { waited } else { self.heard - since };
        let is_over = matches!(outcome, Err(_) | Ok(Some((Ok(_), _))));
        if is_over && self.waited > 0.0 {
            queue.shared.count_duration(self.waited);
        }
        let Some((verdict, _)) = outcome? else { return Ok(None) };
        let slot = verdict?;
        if self.client.has_hung_up() {
            return Err(Failure::Gone);
        }
        self.dispatch.move_placement(&slot.backend);
        Ok(Some(slot))
    }

    /// Keeps the session's hold alive, and checks for a hang-up, which may be hidden behind a body
    /// that we are not reading.
    fn look_while_queued(&mut self, pool: &Pool, view: &View, now: f64) -> Result<(), Failure> {
        if let Some(session) = &mut self.dispatch.session
            && let Some(backend) = session.pinned.and_then(|token| view.with_token(token))
        {
            pool.keep_alive(session, backend, now);
        }
        if self.client.has_hung_up() { Err(Failure::Gone) } else { Ok(()) }
    }

    fn still_belongs_at(&self, pool: &Pool, awaited: Option<&Rc<Backend>>, now: f64) -> bool {
        let view = pool.view();
        let Some(awaited) = awaited else { return !view.backends.is_empty() };
        let Some(at) = view.place_of(awaited) else { return false };
        if !self.dispatch.failed.is_empty() {
            // The request has failed over, so placing it again would pick the backend that failed.
            return awaited.spec().keeps_sessions;
        }
        if self.is_unbound() {
            return view.tiers.is_in_first_tier(at, self.dispatch.position);
        }
        let placed = pool.place(Some(self.request), self.dispatch.client, now);
        placed.backend.is_some_and(|backend| Rc::ptr_eq(&backend, awaited))
    }
}

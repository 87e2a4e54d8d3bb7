//! One client's HTTP/2 connection: it opens streams, and ends with GOAWAY.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use h2::Reason;
use h2::server::{Builder, Connection};
use tokio::task::spawn_local;

use super::link::{Allowance, Link};
use super::stream::{self, Opened};
use super::{MOST_BUFFERED, WINDOW};
use crate::alarms::{Alarm, NEVER, monotonic};
use crate::proxy::admission::{Count, Counted};
use crate::proxy::client_limits::{self, Claim};
use crate::proxy::closing;
use crate::proxy::http::forwarding::Sender;
use crate::proxy::listener::Accepted;
use crate::proxy::refusal::{Overload, Refusal};
use crate::proxy::shared::Shared;
use crate::proxy::wire::{Stall, Wire};

const MOST_STREAMS: u32 = 128;
/// Seconds that a client with no open stream has to answer the ping that follows a GOAWAY.
const ANSWERED_WITHIN: f64 = 2.0;

/// What a connection's streams have in common.
struct Streams {
    sender: Sender,
    allowance: Rc<Allowance>,
    open: Cell<usize>,
    /// What each open stream after the first counts against the limits on connections.
    counted: RefCell<Vec<(Counted, Option<Claim>)>>,
    idle_since: Cell<f64>,
    alarm: Alarm,
}

/// Counts as one open stream until it is dropped.
struct Open {
    streams: Rc<Streams>,
    is_refused: bool,
}

impl Drop for Open {
    fn drop(&mut self) {
        let streams = &self.streams;
        streams.open.set(streams.open.get() - 1);
        // A refused stream made no claim, so it must not give back another stream's.
        let mut counted = streams.counted.borrow_mut();
        let unclaimed = || counted.iter().position(|(_, claim)| claim.is_none());
        match self.is_refused.then(unclaimed).flatten() {
            Some(at) => drop(counted.swap_remove(at)),
            None => drop(counted.pop()),
        }
        if streams.open.get() == 0 {
            streams.idle_since.set(monotonic());
            // Wake the connection at the next sweep, to work out its idle deadline.
            streams.alarm.set(0.0);
        }
    }
}

struct ClientConnection {
    shared: &'static Shared,
    wire: Rc<RefCell<Wire>>,
    streams: Rc<Streams>,
    /// Set if the connection is past a limit, and stays only to tell the client so.
    refusal: Option<Refusal>,
    /// When we sent GOAWAY.
    leaving_since: Option<f64>,
    /// Set while no stream is open, but the client has yet to take the last frames.
    stall: Option<Stall>,
}

pub fn spawn(shared: &'static Shared, accepted: Accepted, refused: Option<(Refusal, Counted)>) {
    let Accepted { wire, sender, seat, .. } = accepted;
    spawn_local(async move {
        let (allowance, open, counted) = Default::default();
        let streams = Streams {
            sender,
            allowance,
            open,
            counted,
            idle_since: monotonic().into(),
            alarm: Alarm::new().await,
        };
        let mut connection = ClientConnection {
            shared,
            wire: Rc::new(RefCell::new(wire)),
            streams: Rc::new(streams),
            refusal: refused.as_ref().map(|(refusal, _)| refusal.clone()),
            leaving_since: None,
            stall: None,
        };
        connection.serve().await;
        let ClientConnection { wire, streams, .. } = connection;
        if let Some(wire) = &mut Rc::into_inner(wire).map(RefCell::into_inner) {
            closing::linger(shared, wire, &streams.alarm, false).await;
        }
        drop((seat, refused));
    });
}

impl ClientConnection {
    async fn serve(&mut self) {
        let (routes, streams) = (self.shared.routes(), self.streams.clone());
        // Allow half of the client's limit on connections. A browser then waits for a free stream
        // rather than be refused, and still has room for WebSockets.
        let limit = client_limits::most_connections(streams.sender.identity.address, &routes.setup);
        let most_streams =
            limit.map_or(MOST_STREAMS, |most| (most / 2).clamp(1, MOST_STREAMS.into()) as u32);
        let mut handshake = Builder::new()
            .max_concurrent_streams(most_streams)
            .initial_window_size(WINDOW)
            // This is large enough that a stream which is not being read can never use up another's
            // window.
            .initial_connection_window_size(2 * WINDOW * MOST_STREAMS)
            // The crate's own refusal of a large head is neither logged nor counted, so its limit
            // is set above ours.
            .max_header_list_size(2 * routes.setup.head_limit as u32)
            .max_send_buffer_size(MOST_BUFFERED)
            // A browser that leaves a page resets all of its streams at once. `Allowance` still
            // bounds the resets.
            .max_pending_accept_reset_streams(2 * MOST_STREAMS as usize)
            .handshake::<_, Bytes>(Link::new(self.wire.clone(), Some(streams.allowance.clone())));
        let greeted = poll_fn(|cx| {
            let greeted = Pin::new(&mut handshake).poll(cx);
            let _ = self.wire.borrow_mut().poll_flush(cx);
            greeted
        });
        let patience =
            if self.refusal.is_some() { ANSWERED_WITHIN } else { routes.setup.head_timeout };
        drop(routes);
        if let Ok(Ok(mut h2)) =
            tokio::time::timeout(crate::alarms::duration(patience), greeted).await
        {
            streams.alarm.set(0.0);
            poll_fn(|cx| self.poll(cx, &mut h2)).await;
        }
    }

    fn poll(&mut self, cx: &mut Context, h2: &mut Connection<Link, Bytes>) -> Poll<()> {
        if self.streams.alarm.has_rung() && self.look(h2, monotonic()).is_ready() {
            let _ = h2.poll_closed(cx);
            return Poll::Ready(());
        }
        while let Poll::Ready(opened) = h2.poll_accept(cx) {
            let Some(Ok(opened)) = opened else { return Poll::Ready(()) };
            self.open(opened);
        }
        if self.streams.allowance.is_exceeded() {
            h2.abrupt_shutdown(Reason::ENHANCE_YOUR_CALM);
            let _ = h2.poll_closed(cx);
            return Poll::Ready(());
        }
        match self.wire.borrow_mut().poll_flush(cx) {
            Poll::Ready(Err(_)) => Poll::Ready(()),
            _ => Poll::Pending,
        }
    }

    fn open(&self, opened: Opened) {
        let (shared, streams, mut refusal) = (self.shared, &self.streams, self.refusal.clone());
        if streams.open.replace(streams.open.get() + 1) > 0 {
            let claim = if refusal.is_none() {
                self.admit_stream().map_err(|it| refusal = Some(it)).ok()
            } else {
                None
            };
            streams
                .counted
                .borrow_mut()
                .push((shared.admission.add(Count::Streams), claim.flatten()));
        }
        let open = Open { streams: streams.clone(), is_refused: refusal.is_some() };
        let wire = Rc::downgrade(&self.wire);
        let head_limit = shared.routes().setup.head_limit;
        let mut stream = stream::open(opened, streams.allowance.clone(), wire, head_limit);
        // Tokio copies a task's future as it starts and as it ends, unless that is boxed.
        spawn_local(Box::pin(async move {
            stream::serve(shared, &open.streams.sender, &mut stream, refusal).await;
            drop(open);
        }));
    }

    /// Admits a stream after the first, which counts against the limits as a connection would. A
    /// refusal is counted here.
    fn admit_stream(&self) -> Result<Option<Claim>, Refusal> {
        let Shared { admission, limits, .. } = self.shared;
        let claim = limits.claim(self.streams.sender.identity.address, &self.shared.routes().setup);
        let claim = claim.inspect_err(|refusal| admission.count_refusal(refusal))?;
        if admission.admits(0) { Ok(claim) } else { Err(Overload::Connections.into()) }
    }

    /// Checks the connection's deadlines, and sends GOAWAY if that is due. Ready if the connection
    /// must end now.
    fn look(&mut self, h2: &mut Connection<Link, Bytes>, now: f64) -> Poll<()> {
        let (shared, streams) = (self.shared, &self.streams);
        let (idle, is_busy) = (shared.routes().setup.idle_timeout, streams.open.get() > 0);
        let idle_until = if is_busy { NEVER } else { streams.idle_since.get() + idle };
        let is_unwanted = self.refusal.is_some() || shared.wants_rid_of(&streams.sender.listener);
        if self.leaving_since.is_none() && (is_unwanted || now >= idle_until) {
            // Streams that are on their way are still served (RFC 9113 6.8).
            h2.graceful_shutdown();
            self.leaving_since = Some(now);
        }
        let is_delivering = !is_busy && (h2.has_streams() || self.wire.borrow().backlog() > 0);
        if self.stall.take_if(|_| !is_delivering).is_some() {
            // The client has only now read as far as the GOAWAY, so its time to answer starts here.
            streams.idle_since.set(now);
        }
        let deadline = match self.leaving_since {
            _ if shared.is_cutting() => now,
            Some(_) if is_delivering => {
                let stall = self.stall.get_or_insert(Stall::new(now));
                if stall.has_lasted(idle, self.wire.borrow().backlog(), now) {
                    now
                } else {
                    stall.next_look
                }
            }
            Some(since) if !is_busy => since.max(streams.idle_since.get()) + ANSWERED_WITHIN,
            _ => idle_until,
        };
        if now >= deadline {
            h2.abrupt_shutdown(if is_busy { Reason::CANCEL } else { Reason::NO_ERROR });
            return Poll::Ready(());
        }
        streams.alarm.set(deadline);
        Poll::Pending
    }
}

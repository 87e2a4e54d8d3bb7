//! HTTP/2 connections to a backend, each of which carries the streams of many requests.

use std::cell::{Cell, Ref, RefCell};
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use h2::Reason;
use h2::client::{Builder, ResponseFuture, SendRequest};
use tokio::sync::{Mutex, MutexGuard};
use tokio::task::{AbortHandle, spawn_local};

use super::flows::{Inflow, Outflow};
use super::link::Link;
use super::{MOST_BUFFERED, WINDOW, heads};
use crate::alarms::{duration, monotonic, sleep};
use crate::http1::request::Request;
use crate::http1::response::{Response, ResponseParser};
use crate::http1::syntax::Length;
use crate::proxy::backend::Backend;
use crate::proxy::client::Piece;
use crate::proxy::http::backend::IDLE_FOR;
use crate::proxy::refusal::Refusal;
use crate::proxy::upstream::Fault;
use crate::proxy::wire::Wire;

/// The most streams on one connection, unless the backend allows fewer.
const MOST_STREAMS: usize = 100;
/// Seconds that a connection which is no longer wanted has to send its last frames.
const CLOSED_WITHIN: f64 = 1.0;

/// Seconds that a request waits for another request's dial, in the hope of sharing the connection.
const SHARED_WITHIN: f64 = 0.25;

struct Multiplexer {
    sender: RefCell<SendRequest<Bytes>>,
    wire: Rc<RefCell<Wire>>,
    streams: Cell<usize>,
    /// The connection's one stream needs it to itself.
    is_exclusive: Cell<bool>,
    idle_since: Cell<f64>,
    /// After this time, the connection takes no new stream.
    shared_until: f64,
    task: Task,
}

/// The task that drives a connection, which is aborted shortly after this is dropped. A connection
/// ends by itself once nothing refers to it, but not if its backend has stopped reading.
struct Task(AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        let task = self.0.clone();
        spawn_local(async move {
            sleep(CLOSED_WITHIN).await;
            task.abort();
        });
    }
}

impl Multiplexer {
    fn takes_streams(&self, now: f64) -> bool {
        let ready = self.sender.borrow_mut().poll_ready(&mut Context::from_waker(Waker::noop()));
        now < self.shared_until
            && !self.task.0.is_finished()
            && !matches!(ready, Poll::Ready(Err(_)))
    }

    fn has_room(&self, is_exclusive: bool) -> bool {
        let most = if is_exclusive || self.is_exclusive.get() { 1 } else { MOST_STREAMS };
        self.streams.get() < most.min(self.sender.borrow().current_max_send_streams())
    }
}

/// The conditions under which a new connection may be reused.
pub struct Terms {
    /// The backend's epoch when this connection was dialled.
    pub epoch: Option<u64>,
    pub shared_until: f64,
    pub is_exclusive: bool,
}

/// One backend's connections that may take further streams.
#[derive(Default)]
pub struct Multiplexers {
    open: RefCell<Vec<Rc<Multiplexer>>>,
    /// Locked while a connection is being dialled.
    dialling: Mutex<()>,
}

impl Multiplexers {
    /// Does the HTTP/2 handshake, and returns the first stream. It waits for the answer to a ping,
    /// because the backend's settings come before that, and they say how many streams it takes.
    pub async fn open(
        backend: &Backend,
        wire: Wire,
        Terms { epoch, shared_until, is_exclusive }: Terms,
        head_limit: usize,
    ) -> io::Result<Box<BackendStream>> {
        let not_http2 = || io::Error::other("it does not speak HTTP/2");
        let wire = Rc::new(RefCell::new(wire));
        let handshake = Builder::new()
            .enable_push(false)
            .initial_window_size(WINDOW)
            // This is large enough that a stream which is not being read can never use up another's
            // window.
            .initial_connection_window_size(2 * WINDOW * MOST_STREAMS as u32)
            .max_header_list_size(head_limit as u32)
            .max_send_buffer_size(MOST_BUFFERED)
            // The crate's limit on buffered small frames would end every stream of the connection.
            // It is not needed, because `Inflow` gathers frames as they come.
            .data_frame_budget(usize::MAX / 2)
            .handshake(Link::new(wire.clone(), None));
        let (sender, mut connection) = handshake.await.map_err(|_| not_http2())?;
        let (mut pings, its_wire) = (connection.ping_pong().ok_or_else(not_http2)?, wire.clone());
        let driving = spawn_local(poll_fn(move |cx| {
            let ended = Pin::new(&mut connection).poll(cx);
            let _ = its_wire.borrow_mut().poll_flush(cx); // if that fails, so does the next read
            ended.map(drop)
        }));
        let task = Task(driving.abort_handle());
        pings.ping(h2::Ping::opaque()).await.map_err(|_| not_http2())?;

        let multiplexer = Rc::new(Multiplexer {
            sender: RefCell::new(sender),
            wire,
            streams: Cell::new(0),
            is_exclusive: Cell::new(false),
            idle_since: Cell::new(0.0),
            shared_until,
            task,
        });
        if epoch.is_some() && epoch == backend.epoch.get() {
            backend.multiplexers.open.borrow_mut().push(multiplexer.clone());
        }
        Ok(BackendStream::on(multiplexer, false, is_exclusive))
    }

    /// Returns a stream on the connection that another request was dialling. Otherwise the caller
    /// must dial, and gets the lock if it is free.
    ///
    /// So a burst of requests makes one connection. No request waits long for another's dial, which
    /// may fail.
    pub async fn share_a_dial(&self) -> Result<Box<BackendStream>, Option<MutexGuard<'_, ()>>> {
        if let Ok(turn) = self.dialling.try_lock() {
            return Err(Some(turn));
        }
        let turn = tokio::time::timeout(duration(SHARED_WITHIN), self.dialling.lock()).await.ok();
        self.take(monotonic(), false).ok_or(turn)
    }

    /// A stream on the oldest connection that has room, so that the extra connections from a burst
    /// fall idle.
    pub fn take(&self, now: f64, is_exclusive: bool) -> Option<Box<BackendStream>> {
        let all = self.open.borrow();
        let found = all.iter().find(|it| it.has_room(is_exclusive) && it.takes_streams(now))?;
        Some(BackendStream::on(found.clone(), true, is_exclusive))
    }

    pub fn sweep(&self, now: f64) {
        let is_in_use =
            |it: &Multiplexer| it.streams.get() > 0 || now < it.idle_since.get() + IDLE_FOR;
        self.open.borrow_mut().retain(|it| is_in_use(it) && it.takes_streams(monotonic()));
    }

    pub fn has_idle(&self) -> bool {
        self.open.borrow().iter().any(|it| it.streams.get() == 0)
    }

    /// Closes the idle connections, and returns whether there were any. Their sockets are closed
    /// when their tasks next run. Only a reset frees a port at once.
    pub fn close_idle(&self, reset: bool) -> bool {
        let mut open = self.open.borrow_mut();
        let closing = open.extract_if(.., |it| it.streams.get() == 0).inspect(|it| {
            it.wire.borrow().reset_on_close(reset);
            it.task.0.abort();
        });
        closing.count() > 0
    }

    /// Gives no new stream to this stream's connection. The connection's other streams go on.
    pub fn remove(&self, stream: &BackendStream) {
        self.open.borrow_mut().retain(|each| !Rc::ptr_eq(each, &stream.multiplexer));
    }

    pub fn clear(&self) {
        self.open.take();
    }
}

/// One request's stream to a backend. Dropping it before it ends resets the stream.
pub struct BackendStream {
    pub is_reused: bool,
    pub has_answered: bool,
    /// None before the request is sent and after the final head, or if the connection would take no
    /// stream after all.
    response: Option<ResponseFuture>,
    outflow: Option<Outflow>,
    inflow: Option<Inflow>,
    /// The response can have no body, whatever the backend sends.
    has_no_body: bool,
    multiplexer: Rc<Multiplexer>,
}

impl Drop for BackendStream {
    fn drop(&mut self) {
        self.multiplexer.streams.set(self.multiplexer.streams.get() - 1);
        self.multiplexer.is_exclusive.set(false);
        self.multiplexer.idle_since.set(monotonic());
    }
}

fn fault(error: h2::Error) -> Fault {
    match error.reason() {
        None => Fault::closed(),
        // The crate gives this error only to streams past the GOAWAY's last stream id, which the
        // backend has not acted on.
        Some(_) if error.is_remote() && error.is_go_away() => Fault::Unprocessed,
        Some(Reason::REFUSED_STREAM) if error.is_remote() => Fault::Unprocessed,
        Some(_) if error.is_remote() => Fault::Cancelled,
        Some(_) => Fault::Malformed("it broke the rules of HTTP/2"),
    }
}

impl BackendStream {
    fn on(multiplexer: Rc<Multiplexer>, is_reused: bool, is_exclusive: bool) -> Box<Self> {
        multiplexer.is_exclusive.set(is_exclusive);
        multiplexer.streams.set(multiplexer.streams.get() + 1);
        let (response, outflow, inflow) = (None, None, None);
        Box::new(Self {
            is_reused,
            has_answered: false,
            response,
            outflow,
            inflow,
            has_no_body: false,
            multiplexer,
        })
    }

    pub fn wire(&self) -> Ref<'_, Wire> {
        self.multiplexer.wire.borrow()
    }

    pub fn send_request(
        &mut self,
        asked: &Request,
        head: &[u8],
        body: &[u8],
        is_all: bool,
    ) -> Result<(), Refusal> {
        let request = heads::request(asked, head, self.wire().is_secure());
        let request = request
            .ok_or(Refusal::new(400, "the request's target or host cannot be sent over HTTP/2"))?;
        // Each stream gets its own clone of the sender, so that a stream which must wait to open
        // does not hold up the next.
        let (mut sender, is_empty) =
            (self.multiplexer.sender.borrow().clone(), is_all && body.is_empty());
        if let Ok((response, stream)) = sender.send_request(request, is_empty) {
            self.response = Some(response);
            if !is_empty {
                self.outflow
                    .insert(Outflow::new(stream))
                    .queue(Piece { data: body, trailers: is_all.then_some(b"") });
            }
        }
        Ok(())
    }

    pub fn send_body(&mut self, _: &mut Context, data: &[u8], is_last: bool) {
        self.outflow
            .iter_mut()
            .for_each(|it| it.queue(Piece { data, trailers: is_last.then_some(b"") }));
    }

    pub fn poll_flush(&mut self, cx: &mut Context) -> Poll<()> {
        self.outflow.as_mut().map_or(Poll::Ready(()), |outflow| outflow.poll_flush(cx).map(drop))
    }

    pub fn poll_head(
        &mut self,
        cx: &mut Context,
        parser: &ResponseParser,
    ) -> Poll<Result<Response, Fault>> {
        let future = self.response.as_mut().ok_or(Fault::Unprocessed)?;
        let head = match ready!(future.poll_informational(cx)) {
            Some(informational) => informational.map_err(fault)?.into_parts().0,
            None => {
                let (head, body) = ready!(Pin::new(future).poll(cx)).map_err(fault)?.into_parts();
                (self.response, self.inflow) = (None, Some(Inflow::new(body)));
                head
            }
        };
        self.has_answered = true;
        let response = heads::read_response(&head, parser)?;
        self.has_no_body = response.length == Length::Known(0)
            && (parser.to_head || matches!(response.status, 204 | 304));
        Poll::Ready(Ok(response))
    }

    pub fn take_body(&mut self, cx: &mut Context, into: &mut [u8]) -> Result<usize, Fault> {
        Ok(self
            .inflow
            .as_mut()
            .filter(|_| !self.has_no_body)
            .map_or(0, |inflow| inflow.take(cx, into)))
    }

    pub fn poll_body(&mut self, cx: &mut Context, into: &mut [u8]) -> Poll<Result<usize, Fault>> {
        self.inflow.as_mut().ok_or_else(Fault::closed)?.poll_read(cx, into).map_err(fault)
    }

    /// Collects incoming frames while the body is not being read. See `Inflow::gather`.
    pub fn gather(&mut self, cx: &mut Context) {
        self.inflow.iter_mut().for_each(|inflow| inflow.gather(cx));
    }

    pub fn trailers(&self) -> Option<&[u8]> {
        if self.has_no_body { Some(b"") } else { self.inflow.as_ref()?.trailers() }
    }
}

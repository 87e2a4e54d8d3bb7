//! HTTP/1 connections to a backend: reading a response as it arrives, and waiting for the next use.

use std::cell::RefCell;
use std::net::IpAddr;
use std::task::{Context, Poll, Waker, ready};

use crate::http1::chunks::{self, BodyReader};
use crate::http1::request::Request;
use crate::http1::response::{Response, ResponseParser};
use crate::http1::syntax::Length;
use crate::proxy::backend::Backend;
use crate::proxy::upstream::Fault;
use crate::proxy::wire::Wire;

const MOST_IDLE: usize = 256;
pub const IDLE_FOR: f64 = 15.0;
/// Servers close idle connections after two seconds or more. A request that cannot be sent twice
/// must not race with that, so it takes only a connection that has been idle for less than this.
const SURELY_OPEN_FOR: f64 = 1.0;
/// The most logged-in backend connections that are kept for one client connection.
const MOST_PRIVATE: usize = 8;

pub struct BackendConnection {
    pub wire: Wire,
    /// The backend's epoch when this connection was dialled.
    epoch: Option<u64>,
    /// After this time, the connection is not kept for other clients to reuse.
    shared_until: f64,
    idle_since: f64,
    pub is_reused: bool,
    pub has_answered: bool,
    is_chunking: bool,
    /// How many of the unread bytes are known not to contain the end of a head.
    searched: usize,
    body: BodyReader,
    is_reusable: bool,
}

impl BackendConnection {
    pub fn new(wire: Wire, epoch: Option<u64>, shared_until: f64) -> Box<Self> {
        Box::new(Self {
            wire,
            epoch,
            shared_until,
            idle_since: 0.0,
            is_reused: false,
            has_answered: false,
            is_chunking: false,
            searched: 0,
            body: BodyReader::Left(0),
            is_reusable: false,
        })
    }

    pub fn send_request(
        &mut self,
        cx: &mut Context,
        request: &Request,
        head: &[u8],
        body: &[u8],
        is_all: bool,
    ) {
        (self.has_answered, self.is_chunking) = (false, request.length == Length::Chunked);
        let (before, after) = self.framing(body, is_all);
        self.wire.write(cx, &[head, b"\r\n", &before, body, &after]);
    }

    pub fn send_body(&mut self, cx: &mut Context, data: &[u8], is_last: bool) {
        let (before, after) = self.framing(data, is_last);
        self.wire.write(cx, &[&before, data, &after]);
    }

    fn framing(&self, data: &[u8], is_last: bool) -> (Vec<u8>, Vec<u8>) {
        if self.is_chunking {
            chunks::framing(data.len(), is_last.then_some(b""))
        } else {
            Default::default()
        }
    }

    pub fn poll_flush(&mut self, cx: &mut Context) -> Poll<()> {
        self.wire.poll_flush(cx).map(drop)
    }

    pub fn poll_head(
        &mut self,
        cx: &mut Context,
        parser: &ResponseParser,
    ) -> Poll<Result<Response, Fault>> {
        loop {
            if self.wire.unread.len() > self.searched {
                self.has_answered = true;
                if let Some(response) = parser.parse(&self.wire.unread, self.searched)? {
                    self.wire.unread.drain(..response.size);
                    (self.searched, self.is_reusable) = (0, response.reusable);
                    self.body = BodyReader::new(response.length, parser.limit, true);
                    return Poll::Ready(Ok(response));
                }
                self.searched = self.wire.unread.len();
            }
            if !ready!(self.wire.poll_more(cx))? {
                return Poll::Ready(Err(Fault::closed()));
            }
        }
    }

    pub fn take_body(&mut self, _: &mut Context, into: &mut [u8]) -> Result<usize, Fault> {
        let size = self.wire.take_unread(into);
        Ok(self.wire.unframe(&mut self.body, &mut into[..size])?)
    }

    pub fn poll_body(&mut self, cx: &mut Context, into: &mut [u8]) -> Poll<Result<usize, Fault>> {
        Poll::Ready(match (ready!(self.wire.poll_read(cx, into))?, &self.body) {
            (0, BodyReader::UntilClose) => {
                (self.body, self.is_reusable) = (BodyReader::Left(0), false);
                Ok(0)
            }
            (0, _) => Err(Fault::closed()),
            (size, _) => Ok(self.wire.unframe(&mut self.body, &mut into[..size])?),
        })
    }

    /// Splices more of the body straight to a client. Returns how much, or None if the caller must
    /// read it instead.
    pub fn poll_splice(
        &mut self,
        cx: &mut Context,
        to: &mut Wire,
    ) -> Poll<Result<Option<usize>, Fault>> {
        let BodyReader::Left(left) = &mut self.body else { return Poll::Ready(Ok(None)) };
        let size = ready!(self.wire.poll_splice(cx, to, *left)).transpose()?;
        *left -= size.unwrap_or(0) as u64;
        Poll::Ready(if size == Some(0) { Err(Fault::closed()) } else { Ok(size) })
    }

    pub fn trailers(&self) -> Option<&[u8]> {
        self.body.trailers()
    }

    /// Marks the connection idle, and returns whether it is reusable. For that, the whole request
    /// must have gone out, and nothing may have followed the response.
    fn rest(&mut self, now: f64) -> bool {
        (self.idle_since, self.is_reused) = (now, true);
        let flushed = self.wire.poll_flush(&mut Context::from_waker(Waker::noop()));
        self.is_reusable && self.wire.unread.is_empty() && matches!(flushed, Poll::Ready(Ok(())))
    }
}

/// One backend's idle connections, which any client's request may take. The most recently used is
/// the last.
///
/// Data that comes on an idle connection must not be taken for the next request's response. So each
/// connection is checked for data when it is taken, and at each sweep.
#[derive(Default)]
#[expect(clippy::vec_box, reason = "they go to and from exchanges, which keep them boxed")]
pub struct IdleConnections(RefCell<Vec<Box<BackendConnection>>>);

impl IdleConnections {
    pub fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    pub fn take(&self, now: f64, is_replayable: bool) -> Option<Box<BackendConnection>> {
        let mut idle = self.0.borrow_mut();
        loop {
            let mut last =
                idle.pop_if(|last| is_replayable || now - last.idle_since < SURELY_OPEN_FOR)?;
            if last.wire.is_quiet() {
                return Some(last);
            }
        }
    }

    pub fn keep(&self, mut connection: Box<BackendConnection>, epoch: Option<u64>, now: f64) {
        let mut idle = self.0.borrow_mut();
        let is_current =
            epoch.is_some() && connection.epoch == epoch && now < connection.shared_until;
        if is_current && idle.len() < MOST_IDLE && connection.rest(now) {
            idle.push(connection);
        }
    }

    pub fn sweep(&self, now: f64) {
        let mut idle = self.0.borrow_mut();
        idle.retain_mut(|it| {
            now < it.shared_until.min(it.idle_since + IDLE_FOR) && it.wire.is_quiet()
        });
    }

    /// Closes the idle connections, and returns whether there were any. Only a `reset` frees a port
    /// at once, with no TIME_WAIT.
    pub fn close(&self, reset: bool) -> bool {
        let idle = self.0.take();
        idle.iter().filter(|_| reset).for_each(|connection| connection.wire.reset_on_close(true));
        !idle.is_empty()
    }
}

/// The backend connections that have been logged in over one client connection.
///
/// A backend treats every request on such a connection as that user's. A proxy in front may carry
/// several clients on one connection, so each backend connection is also tied to the client's
/// address.
#[derive(Default)]
pub struct PrivateConnections {
    /// With the client's address and the backend's series, the most recently used last.
    kept: Vec<((IpAddr, u64), Box<BackendConnection>)>,
    pub has_been_used: bool,
}

impl PrivateConnections {
    pub fn has(&self, address: IpAddr, backend: &Backend) -> bool {
        self.kept.iter().any(|(key, _)| *key == (address, backend.series))
    }

    pub fn take(&mut self, address: IpAddr, backend: &Backend) -> Option<Box<BackendConnection>> {
        let at = self.kept.iter().position(|(key, _)| *key == (address, backend.series))?;
        let (_, mut connection) = self.kept.remove(at);
        (connection.epoch == backend.epoch.get() && connection.wire.is_quiet())
            .then_some(connection)
    }

    pub fn keep(
        &mut self,
        mut connection: Box<BackendConnection>,
        address: IpAddr,
        backend: &Backend,
        now: f64,
    ) {
        self.has_been_used = true;
        if self.kept.len() >= MOST_PRIVATE {
            self.kept.remove(0);
        }
        if connection.rest(now) {
            self.kept.push(((address, backend.series), connection));
        }
    }

    /// Drops the connections that their backends have closed. The task is woken when another
    /// closes.
    pub fn watch(&mut self, cx: &mut Context) {
        self.kept.retain_mut(|(_, connection)| connection.wire.poll_discard(cx).is_pending());
    }
}

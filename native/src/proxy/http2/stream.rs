//! One of a client's streams, which is routed and placed as a request of its own.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use h2::server::SendResponse;
use h2::{Reason, RecvStream};
use http::header::CONTENT_TYPE;

use super::flows::{Inflow, Outflow};
use super::heads;
use super::link::Allowance;
use crate::alarms::Alarm;
use crate::http1::request::{Request, is_grpc_type};
use crate::http1::response::Response;
use crate::http1::syntax::Malformed;
use crate::proxy::client::{Client, Failure, Piece};
use crate::proxy::closing;
use crate::proxy::exchange::{self, Ending};
use crate::proxy::http::backend::PrivateConnections;
use crate::proxy::http::forwarding::{Sender, logs_connection_in};
use crate::proxy::http::own_responses::{self, Asker};
use crate::proxy::refusal::Refusal;
use crate::proxy::shared::Shared;
use crate::proxy::wire::{Wire, with_buffer};

pub type Opened = (http::Request<RecvStream>, SendResponse<Bytes>);

pub struct ClientStream {
    inflow: Inflow,
    responder: SendResponse<Bytes>,
    /// Set once the response has begun, unless its head was the whole response.
    outflow: Option<Outflow>,
    allowance: Rc<Allowance>,
    /// The wire of the stream's connection.
    wire: Weak<RefCell<Wire>>,
}

/// A stream's request, with as much of its body as came with the head.
pub struct Asked {
    request: Result<Request, Malformed>,
    body: Vec<u8>,
    is_grpc: bool,
}

/// Parses a new stream's head. The crate's header list is converted at once, so that the stream's
/// task holds less memory.
pub fn open(
    (request, responder): Opened,
    allowance: Rc<Allowance>,
    wire: Weak<RefCell<Wire>>,
    head_limit: usize,
) -> (ClientStream, Asked) {
    let (head, body) = request.into_parts();
    let mut stream =
        ClientStream { inflow: Inflow::new(body), responder, outflow: None, allowance, wire };
    let body = with_buffer(|buffer| {
        let size = stream.inflow.take(&mut Context::from_waker(Waker::noop()), buffer);
        buffer[..size].to_vec()
    });
    let request = heads::read_request(&head, stream.is_uploading() || !body.is_empty(), head_limit);
    let is_grpc = head.headers.get(CONTENT_TYPE).is_some_and(|it| is_grpc_type(it.as_bytes()));
    (stream, Asked { request, body, is_grpc })
}

/// Serves one stream, or answers it with `refusal`, which the caller has already counted.
pub async fn serve(
    shared: &'static Shared,
    sender: &Sender,
    (stream, asked): &mut (ClientStream, Asked),
    refusal: Option<Refusal>,
) {
    let (alarm, is_grpc) = (Alarm::new().await, asked.is_grpc);
    let reject =
        |refusal, asker| Ending::Refused(own_responses::reject(shared, sender, &refusal, asker));
    let ending = match (&asked.request, refusal) {
        (Err(malformed), _) => reject((*malformed).into(), Asker { is_grpc, ..Asker::default() }),
        (Ok(request), Some(refusal)) => reject(refusal, Asker::of(request)),
        // A login that belongs to a connection needs HTTP/1.1. Nothing has been sent to a backend,
        // so the client may ask again (RFC 9113 7).
        (Ok(request), _) if logs_connection_in(request) => {
            return stream.responder.send_reset(Reason::HTTP_1_1_REQUIRED);
        }
        (Ok(request), _) => {
            let body = std::mem::take(&mut asked.body);
            exchange::serve(shared, (stream, sender), &alarm, request, body).await
        }
    };
    let is_whole = match ending {
        Ending::Finished => true,
        Ending::Refused(own) => {
            stream.begin(own.status, own.head, Piece { data: &own.body, trailers: Some(b"") });
            true
        }
        Ending::Cut(refusal) if is_grpc => {
            let status = own_responses::grpc_status(&refusal);
            stream
                .outflow
                .iter_mut()
                .for_each(|it| it.queue(Piece { data: b"", trailers: Some(&status) }));
            true
        }
        Ending::Cut(_) => false,
        Ending::Gone | Ending::Dropped | Ending::Switched(_) => {
            return stream.responder.send_reset(Reason::CANCEL);
        }
    };
    let is_delivered = closing::deliver(shared, &alarm, |cx| match stream.poll_flush(cx) {
        Poll::Ready(outcome) => Ok(outcome.is_ok()),
        Poll::Pending => Err(stream.backlog()),
    });
    if !is_delivered.await {
        stream.responder.send_reset(Reason::CANCEL);
    } else if !is_whole {
        // Let the queued frames be written first, as a reset would discard them.
        tokio::task::yield_now().await;
        stream.responder.send_reset(Reason::INTERNAL_ERROR);
    }
}

impl ClientStream {
    /// Begins the response. An error is ignored, because `watch` reports a stream that the client
    /// has reset.
    fn begin(&mut self, status: u16, head: Vec<u8>, first: Piece) {
        let is_all = first.data.is_empty() && first.trailers == Some(b"");
        if let Ok(stream) = self.responder.send_response(heads::response(status, head), is_all)
            && !is_all
        {
            self.outflow.insert(Outflow::new(stream)).queue(first);
        }
    }
}

impl Client for ClientStream {
    fn is_uploading(&self) -> bool {
        self.inflow.trailers().is_none()
    }

    fn poll_body(&mut self, cx: &mut Context, into: &mut [u8]) -> Poll<Result<usize, Failure>> {
        let size = ready!(self.inflow.poll_read(cx, into)).map_err(|_| Failure::Gone)?;
        self.allowance.credit();
        Poll::Ready(Ok(size))
    }

    fn watch(&mut self, cx: &mut Context) -> Result<(), Failure> {
        self.inflow.gather(cx);
        let reset = match &mut self.outflow {
            Some(outflow) => outflow.stream.poll_reset(cx),
            None => self.responder.poll_reset(cx),
        };
        if reset.is_ready() { Err(Failure::Gone) } else { Ok(()) }
    }

    fn has_hung_up(&self) -> bool {
        false // in HTTP/2 a reset is never hidden behind an unread body, so `watch` sees it
    }

    fn private(&mut self) -> Option<&mut PrivateConnections> {
        None
    }

    fn inform(&mut self, _: &mut Context, response: Response) {
        let _ = self.responder.send_informational(heads::response(response.status, response.head));
    }

    fn respond(&mut self, _: &mut Context, _: &Request, response: Response, first: Piece) {
        self.allowance.credit();
        self.begin(response.status, response.head, first);
    }

    fn send(&mut self, _: &mut Context, piece: Piece) {
        self.allowance.credit();
        self.outflow.iter_mut().for_each(|outflow| outflow.queue(piece));
    }

    fn bare_wire(&mut self) -> Option<&mut Wire> {
        None
    }

    fn poll_flush(&mut self, cx: &mut Context) -> Poll<Result<(), Failure>> {
        let flushed =
            self.outflow.as_mut().map_or(Poll::Ready(true), |outflow| outflow.poll_flush(cx));
        flushed.map(|is_open| if is_open { Ok(()) } else { Err(Failure::Gone) })
    }

    /// Includes the connection's backlog while the whole connection is behind, so that any progress
    /// by the client counts for every stream.
    fn backlog(&self) -> usize {
        let behind = self.wire.upgrade().filter(|wire| wire.borrow().queued() > 0);
        self.outflow.as_ref().map_or(0, Outflow::backlog)
            + behind.map_or(0, |wire| wire.borrow().backlog())
    }
}

//! What an exchange needs of its client, which is an HTTP/1 connection or an HTTP/2 stream.

use std::task::{Context, Poll};

use super::http::backend::PrivateConnections;
use super::refusal::Refusal;
use super::wire::Wire;
use crate::http1::request::Request;
use crate::http1::response::Response;

/// Why an exchange ends before its response does.
pub enum Failure {
    Refused(Refusal),
    /// The client has hung up.
    Gone,
    /// The client has stopped reading, or the worker is exiting.
    Dropped,
}

impl<T: Into<Refusal>> From<T> for Failure {
    fn from(refusal: T) -> Self {
        Self::Refused(refusal.into())
    }
}

/// A part of a body.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub data: &'a [u8],
    /// The trailer lines, which may be empty, if this piece ends the body.
    pub trailers: Option<&'a [u8]>,
}

pub trait Client {
    // The request.

    /// Whether the request's body has yet to end.
    fn is_uploading(&self) -> bool;
    /// Reads more of the body, and returns its size. That may be zero, as when only the body's end
    /// has come.
    fn poll_body(&mut self, cx: &mut Context, into: &mut [u8]) -> Poll<Result<usize, Failure>>;
    /// Watches for a hang-up while no body is being read. The task is woken if the client hangs up.
    fn watch(&mut self, cx: &mut Context) -> Result<(), Failure>;
    /// Whether the client has hung up, even if unread data hides that from `watch`.
    fn has_hung_up(&self) -> bool;
    /// The backend connections that this client has logged in. None for an HTTP/2 stream, where no
    /// login can belong to the connection.
    fn private(&mut self) -> Option<&mut PrivateConnections>;

    // The response.

    fn inform(&mut self, cx: &mut Context, response: Response);
    /// Begins the response, in framing that the client can read.
    fn respond(&mut self, cx: &mut Context, asked: &Request, response: Response, first: Piece);
    fn send(&mut self, cx: &mut Context, piece: Piece);
    /// The client's connection, if the body can be written to it with no framing.
    fn bare_wire(&mut self) -> Option<&mut Wire>;
    /// Pending for as long as the client has not taken all that was sent.
    fn poll_flush(&mut self, cx: &mut Context) -> Poll<Result<(), Failure>>;
    /// The bytes that the client has yet to take.
    fn backlog(&self) -> usize;
}
